"""`gpuce ls`."""

from __future__ import annotations

from gpuce.api import calls
from gpuce.api.types import JobView
from gpuce.cli.jobtext import elapsed, print_all_json
from gpuce.cli.output import note, print_json, print_table, tally
from gpuce.cli.parsing import Parser, command, selection
from gpuce.connections.opening import open_connection
from gpuce.model.units import format_duration


@command("jobs", "list jobs", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce ls", "gpuce ls --state failed", "gpuce ls sweep:12 --json")
    parser.add_selection("every stored job, not just 200 unfinished and recent ones")
    parser.add_json()
    parsed = parser.parse(arguments)
    chosen = selection(parsed, required=False)
    connection = open_connection()
    others: dict[str, int] = {}
    if parsed.all or any(chosen.values()):
        if parsed.json:
            print_all_json(connection, chosen)
            return 0
        rows = [_row(job) for job in connection.every_job(chosen)]
    else:
        recent = connection.call(calls.RECENT, {})
        if parsed.json:
            print_json(recent["jobs"])
        rows, others = [] if parsed.json else [_row(job) for job in recent["jobs"]], recent["others"]
    if rows:
        print_table(["ID", "NAME", "STATE", "ON", "GPUS", "TIME", "NOTE"], rows, state_column=2)
    if others:
        more = f"{'and' if rows else 'not shown:'} {tally(others)}; `gpuce ls --all` lists every job"
        note(more) if parsed.json else print(more)
    elif not rows and not parsed.json:
        print("no pretend jobs" if connection.pretend else "no jobs")
    return 0


def _row(job: JobView) -> list[object]:
    indices = [str(gpu["index"]) for gpu in job["gpus"] if gpu["index"] is not None]
    seconds = elapsed(job)
    params = " ".join(f"{name}={value}" for name, value in job["params"].items())
    warning = "has warnings" if job["warnings"] else ""
    return [
        job["id"],
        job["name"][:60],
        job["state"] + (" (stale)" if job["stale"] else ""),
        f"local@{host}" if job["target"] == "local" and (host := job.get("host")) else job["target"],
        "#" + ",".join(indices) if indices else job["request"]["gpus"],
        None if seconds is None else format_duration(seconds),
        "; ".join(part for part in (params, job["reason"], warning) if part),
    ]
