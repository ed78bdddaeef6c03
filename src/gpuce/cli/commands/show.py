"""`gpuce show`."""

from __future__ import annotations

import json
import shlex
import sys
from typing import Any

from gpuce.api import calls
from gpuce.api.types import AttemptView, JobHistory, Resources
from gpuce.cli.jobtext import elapsed
from gpuce.cli.latest import named_or_latest
from gpuce.cli.output import epoch, local_time, print_json, print_table
from gpuce.cli.parsing import Parser, command
from gpuce.cli.receipts import use_rows
from gpuce.connections.opening import open_connection
from gpuce.model.errors import Refused
from gpuce.model.units import format_duration, format_size

_REQUEST_UNITS = {"gpu_mem": format_size, "mem": format_size, "time": format_duration}


# These have rows of their own.
_SHOWN_APART = {
    "on",
    "name",
    "cwd",
    "stdout",
    "stderr",
    "image",
    "queue",
    "snapshot",
    *Resources.__annotations__,
}
_MOST_LISTED = 20


@command("jobs", "show a job and its receipt", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce show 12", "gpuce show 12 --json", "gpuce show 12 --toml > again.toml")
    parser.add_argument("id", nargs="?", metavar="ID", help="default: your latest job")
    parser.add_json()
    parser.add_argument("--toml", action="store_true", help="print a job file for it, or for sweep:12")
    parsed = parser.parse(arguments)
    if parsed.toml and parsed.json:
        raise Refused("give either --toml or --json")
    connection = open_connection()
    word = parsed.id if parsed.id is not None else named_or_latest(connection, [])[0]
    if parsed.toml:
        # A job file is UTF-8 in any locale.
        sys.stdout.buffer.write(connection.call(calls.JOB_FILE, {"id": word})["text"].encode())
        return 0
    job = connection.show(word)
    if parsed.json:
        print_json(job)
    else:
        print_table(None, [row for row in _facts(job) if row[1]])
    return 0


def _asked(name: str, value: Any) -> str:
    flag = name.replace("_", "-")
    if value is True:
        return flag
    return f"{flag} {_REQUEST_UNITS[name](value) if name in _REQUEST_UNITS else value}"


def _option(value: Any) -> str:
    if not isinstance(value, list):
        return "yes" if value is True else str(value)
    more = len(value[_MOST_LISTED:])
    return shlex.join(value[:_MOST_LISTED]) + (f" and {more:,} more" if more else "")


def _attempt(attempt: AttemptView) -> str:
    started, ended = attempt["started_at"], attempt["ended_at"]
    cards = ",".join(str(gpu["index"]) for gpu in attempt["gpus"] if gpu["index"] is not None)
    parts = [
        attempt["state"] + (f": {attempt['reason']}" if attempt["reason"] else ""),
        started and f"started {local_time(started)}",
        started and ended and f"took {format_duration(max(epoch(ended) - epoch(started), 0))}",
        " ".join(filter(None, [attempt["node"] and f"on {attempt['node']}", cards and f"GPU {cards}"])),
    ]
    return "; ".join(filter(None, parts))


def _commit(job: JobHistory) -> str | None:
    git = job.get("git")
    return git["commit"] + ", with changes" * bool(git["dirty"]) if git else None


def _nodes(job: JobHistory) -> str:
    """The others are known only by their devices."""
    names = list(dict.fromkeys(filter(None, [job["node"], *(gpu.get("node") for gpu in job["gpus"])])))
    if len(names) > 1:
        return f"nodes {_option(names)}"
    return "first " * (job["request"].get("nodes", 1) > 1) + f"node {job['node']}"


def _facts(job: JobHistory) -> list[tuple[str, str | None]]:
    seconds = elapsed(job)
    request = [
        _asked(name, value)
        for name, value in job["request"].items()
        if name == "gpus" or (value and (name, value) != ("nodes", 1))
    ]
    native = job["native_id"] and f"as {job['native_id']}"
    where = [
        job["target"],
        job.get("host") and f"in the queue of {job['host']}",
        native,
        job["queue"] and f"queue {job['queue']}",
        job["node"] and _nodes(job),
    ]
    params = " ".join(f"{name}={value}" for name, value in job["params"].items())
    name = job["name"] and f" ({job['name']})"  # Another user's is private.
    attempts, options = job.get("attempt_history", []), job.get("options", {}).items()
    return [
        ("job", f"{job['id']}{name}, of {job['user']}"),
        ("state", job["state"] + " (stale)" * job["stale"] + (f": {job['reason']}" if job["reason"] else "")),
        *(("warning", warning) for warning in job["warnings"]),
        ("result", None if job.get("result") is None else json.dumps(job["result"], ensure_ascii=False)),
        ("command", shlex.join(job["command"])),
        ("image", job["image"]),
        ("sweep", f"sweep:{job['sweep']}  {params}" if job["sweep"] else None),
        ("folder", job["cwd"]),
        ("runs in", (there := job.get("folder_on_host")) and f"{job['target']}:{there}"),
        ("snapshot", job.get("snapshot")),
        ("commit", _commit(job)),
        ("on", ", ".join(part for part in where if part)),
        ("port", None if job["ended_at"] or not job.get("port") else str(job["port"])),
        *(
            ("device", "  ".join(str(value) for value in gpu.values() if value is not None))
            for gpu in job["gpus"]
            if gpu["index"] is not None or gpu["uuid"] or gpu["model"]
        ),
        ("attempts", str(job["attempts"]) if job["attempts"] > 1 else None),
        *((f"attempt {one['number']}", _attempt(one)) for one in attempts if len(attempts) > 1),
        ("submitted", local_time(job["submitted_at"])),
        ("started", job["started_at"] and local_time(job["started_at"])),
        ("ended", job["ended_at"] and local_time(job["ended_at"])),
        ("elapsed", None if seconds is None else format_duration(seconds)),
        ("request", ", ".join(request)),
        *((name.replace("_", "-"), _option(value)) for name, value in options if name not in _SHOWN_APART),
        *use_rows(job),
        ("stdout", job["stdout_path"]),
        ("stderr", job["stderr_path"]),
    ]
