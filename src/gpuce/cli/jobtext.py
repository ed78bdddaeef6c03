"""Jobs as several commands print them."""

from __future__ import annotations

import json
import sys
import time

from gpuce.api.calls import JobFilter
from gpuce.api.types import JobView
from gpuce.cli.output import epoch
from gpuce.connections.base import Connection


def state_in_words(job: JobView) -> str:
    """Such as `job 12 has failed: exited with status 3`."""
    verb = {"succeeded": "has", "failed": "has", "cancelled": "was", "lost": "was"}.get(job["state"], "is")
    stale = " (when its target last answered)" if job["stale"] else ""
    words, reason = f"job {job['id']} {verb} {job['state']}{stale}", job["reason"]
    if reason == f"{job['state']} on request":
        return f"{words} on request"
    return f"{words}: {reason}" if reason else words


def elapsed(job: JobView) -> float | None:
    if job["started_at"] is None:
        return None
    return max((epoch(job["ended_at"]) if job["ended_at"] else time.time()) - epoch(job["started_at"]), 0)


def print_all_json(connection: Connection, chosen: JobFilter, strict: bool = True) -> None:
    """A job to a line, so that a million of them need no memory."""
    separator = "["
    for job in connection.every_job(chosen, strict):
        sys.stdout.write(separator + json.dumps(job))
        separator = ",\n"
    print("[]" if separator == "[" else "]")
