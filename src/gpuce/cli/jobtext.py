"""Jobs as several commands print them."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterable
from typing import TypeVar

from gpuce.api.calls import JobFilter
from gpuce.api.types import JobView
from gpuce.cli.output import epoch
from gpuce.connections.base import Connection
from gpuce.model.ordering import Ordering

T = TypeVar("T")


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


def in_order(sort: str, pairs: Iterable[tuple[JobView, T]]) -> list[T]:
    """What goes with each job, in the order of `--sort`. The jobs themselves are not kept."""
    ordering = Ordering(sort)
    placed = [(ordering.place(job["id"], job["params"], job.get("result")), item) for job, item in pairs]
    ordering.check()
    placed.sort(key=lambda pair: pair[0], reverse=ordering.descending)
    return [item for _, item in placed]


def print_all_json(connection: Connection, chosen: JobFilter, strict: bool = True) -> None:
    print_json_lines(map(json.dumps, connection.with_tails(connection.every_job(chosen, strict))))


def print_json_lines(documents: Iterable[str]) -> None:
    """A list with one to a line, so that a million of them need no memory."""
    separator = "["
    for document in documents:
        sys.stdout.write(separator + document)
        separator = ",\n"
    print("[]" if separator == "[" else "]")
