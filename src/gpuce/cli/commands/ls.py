"""`gpuce ls`."""

from __future__ import annotations

import sys

from gpuce.api import calls
from gpuce.api.types import JobView
from gpuce.cli.jobtext import elapsed, print_all_json
from gpuce.cli.output import note, print_json, print_table, tally
from gpuce.cli.parsing import Parser, command, selection
from gpuce.connections.local import SocketConnection
from gpuce.connections.opening import open_connection
from gpuce.model.units import counted, format_duration

_HEADER = "ID", "NAME", "STATE", "ON", "GPUS", "TIME", "NOTE"
_LONGEST_NOTE = 2000


@command("jobs", "list jobs", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce ls", "gpuce ls --state failed", "gpuce ls sweep:12 --json")
    parser.add_selection("every stored job, not just 200 unfinished and recent ones")
    parser.add_json()
    parsed = parser.parse(arguments)
    chosen = selection(parsed, required=False)
    connection = open_connection()
    others: dict[str, int] = {}
    if parsed.all or any(chosen.values()) or parsed.user is not None:
        if parsed.json:
            print_all_json(connection, chosen)
            return 0
        rows = [_row(job) for job in connection.every_job(chosen)]
    else:
        recent = connection.call(calls.RECENT, {})
        if parsed.json:
            print_json(recent["jobs"])
        rows, others = [] if parsed.json else [_row(job) for job in recent["jobs"]], recent["others"]
    shared = isinstance(connection, SocketConnection) and connection.home.system
    if rows:
        _print_rows(rows, shared)
    if others:
        more = f"{'and' if rows else 'not shown:'} {tally(others)}; `gpuce ls --all` lists every job"
        note(more) if parsed.json else print(more)
    elif not rows and not parsed.json:
        print("no pretend jobs" if connection.pretend else "no jobs")
    for holder in connection.call(calls.USERS, {"disk": False}) if shared and not parsed.json else ():
        if holder["gpus_outside"]:
            note(f"{holder['user']} holds {counted(holder['gpus_outside'], 'GPU')} outside this queue")
    return 0


def _print_rows(rows: list[tuple[str, list[object]]], shared: bool) -> None:
    """Scripts count on the columns in a pipe, so only a terminal gets the users."""
    if sys.stdout.isatty() and (shared or len({user for user, _ in rows}) > 1):
        with_users = [[first, user, *rest] for user, (first, *rest) in rows]
        print_table([_HEADER[0], "USER", *_HEADER[1:]], with_users, state_column=3)
    else:
        print_table(_HEADER, [row for _, row in rows], state_column=2)


def _row(job: JobView) -> tuple[str, list[object]]:
    """With its user."""
    indices = [str(gpu["index"]) for gpu in job["gpus"] if gpu["index"] is not None]
    seconds = elapsed(job)
    params = " ".join(f"{name}={value}" for name, value in job["params"].items())
    warning = "has warnings" if job["warnings"] else ""
    remark = "; ".join(part for part in (params, job["reason"], warning) if part)
    return job["user"], [
        job["id"],
        job["name"][:60],
        job["state"] + (" (stale)" if job["stale"] else ""),
        f"local@{host}" if job["target"] == "local" and (host := job.get("host")) else job["target"],
        "#" + ",".join(indices) if indices else job["request"]["gpus"],
        None if seconds is None else format_duration(seconds),
        remark[:_LONGEST_NOTE] + "..." * (len(remark) > _LONGEST_NOTE),
    ]
