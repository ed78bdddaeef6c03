"""The logs of several jobs at once, each line marked with its job's id."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterable
from typing import BinaryIO, cast

from gpuce.api import calls
from gpuce.api.calls import Stream, job_filter
from gpuce.api.types import JobView
from gpuce.cli.following import Tail, own_streams
from gpuce.cli.output import printable
from gpuce.connections.base import Connection
from gpuce.model.ids import to_ranges
from gpuce.model.states import State

# So much of a line is held back, to keep it in one piece.
_LONGEST_LINE = 64 << 10
_STARTED = sorted(set(State) - {State.WAITING, State.HELD})


class _MarkedLines(io.RawIOBase):
    """It passes on whole lines only, so that those of different jobs do not run into each other."""

    def __init__(self, sink: BinaryIO, mark: bytes) -> None:
        self._sink, self._mark, self._rest = sink, mark, b""

    def isatty(self) -> bool:
        return self._sink.isatty()

    def write(self, data: bytes) -> int:  # type: ignore[override]
        whole, newline, self._rest = (self._rest + data).rpartition(b"\n")
        if newline:
            # A progress bar would write over the mark.
            starts = rb"\n|\r(?!\n|\Z)" if self.isatty() else rb"\n"
            self._sink.write(self._mark + re.sub(starts, lambda end: end[0] + self._mark, whole) + b"\n")
            self._sink.flush()
        if len(self._rest) > _LONGEST_LINE:
            self.end_line()
        return len(data)

    def end_line(self) -> None:
        if self._rest:
            self.write(b"\n")


class _MarkedJob:
    def __init__(self, connection: Connection, job: JobView, lines: int | None) -> None:
        mark = f"[{job['id']}] ".encode()
        self._sinks = {stream: _MarkedLines(sink, mark) for stream, sink in own_streams().items()}
        self.tail = Tail(
            connection, job, lines, sys.stdout.isatty(), cast(dict[Stream, BinaryIO], self._sinks)
        )
        if sys.stdout.isatty():
            about = " ".join([job["name"], *(f"{name}={value}" for name, value in job["params"].items())])
            self.tail.mark(printable(about))

    def finish(self) -> None:
        self.tail.copy()
        for sink in self._sinks.values():
            sink.end_line()


def copy_logs(connection: Connection, ids: list[str], lines: int | None, follow: bool) -> None:
    """`lines` is for what has been written already. All that follows is copied."""
    followed: dict[int, _MarkedJob] = {}
    finished: set[int] = set()

    def take_up(jobs: Iterable[JobView], lines: int | None) -> None:
        for job in jobs:
            if job["attempts"] and job["id"] not in finished:
                marked = followed.pop(job["id"], None) or _MarkedJob(connection, job, lines)
                if follow and not job["ended_at"]:
                    followed[job["id"]] = marked
                else:
                    marked.finish()
            if job["ended_at"]:
                finished.add(job["id"])

    take_up(connection.every_job(job_filter(ids)), lines)
    counts = None
    while follow:
        for marked in followed.values():
            marked.tail.copy()
        # Each log costs a remote user a request.
        progress = connection.wait(ids, timeout=2 if connection.url else 0.3, strict=False)
        if progress["done"]:
            take_up(connection.every_job(job_filter(ids), strict=False), None)
            return
        # As long as the counts stay the same, nothing has started or ended.
        if counts != (counts := progress["counts"]):
            take_up(_started(connection, ids, finished), None)


def _started(connection: Connection, ids: list[str], but: set[int]) -> Iterable[JobView]:
    """A long sweep is not listed whole each time that one of its jobs ends."""
    ranges = connection.call(calls.SELECT, {**job_filter(ids, states=_STARTED), "unfinished": False})
    bounds = (list(map(int, word.split("-"))) for word in ranges)
    wanted = {job_id for ends in bounds for job_id in range(ends[0], ends[-1] + 1)} - but
    return connection.every_job(job_filter(to_ranges(wanted)), strict=False)
