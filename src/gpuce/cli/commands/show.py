"""`gpuce show`."""

from __future__ import annotations

import shlex
from typing import Any

from gpuce.api.types import JobView
from gpuce.cli.jobtext import elapsed
from gpuce.cli.output import local_time, print_json, print_table
from gpuce.cli.parsing import Parser, command
from gpuce.cli.receipts import use_rows
from gpuce.connections.opening import open_connection
from gpuce.model.units import format_duration, format_size

_REQUEST_UNITS = {"gpu_mem": format_size, "mem": format_size, "time": format_duration}


@command("jobs", "show a job and its receipt", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce show 12", "gpuce show 12 --json")
    parser.add_argument("id", metavar="ID")
    parser.add_json()
    parsed = parser.parse(arguments)
    job = open_connection().show(parsed.id)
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


def _facts(job: JobView) -> list[tuple[str, str | None]]:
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
        job["node"] and f"node {job['node']}",
    ]
    params = " ".join(f"{name}={value}" for name, value in job["params"].items())
    name = job["name"] and f" ({job['name']})"  # Another user's is private.
    return [
        ("job", f"{job['id']}{name}, of {job['user']}"),
        ("state", job["state"] + " (stale)" * job["stale"] + (f": {job['reason']}" if job["reason"] else "")),
        *(("warning", warning) for warning in job["warnings"]),
        ("command", shlex.join(job["command"])),
        ("image", job["image"]),
        ("sweep", f"sweep:{job['sweep']}  {params}" if job["sweep"] else None),
        ("folder", job["cwd"]),
        ("on", ", ".join(part for part in where if part)),
        *(
            ("device", "  ".join(str(value) for value in gpu.values() if value is not None))
            for gpu in job["gpus"]
        ),
        ("attempts", str(job["attempts"]) if job["attempts"] > 1 else None),
        ("submitted", local_time(job["submitted_at"])),
        ("started", job["started_at"] and local_time(job["started_at"])),
        ("ended", job["ended_at"] and local_time(job["ended_at"])),
        ("elapsed", None if seconds is None else format_duration(seconds)),
        ("request", ", ".join(request)),
        *use_rows(job),
        ("stdout", job["stdout_path"]),
        ("stderr", job["stderr_path"]),
    ]
