"""Following jobs: copying their logs, and waiting for their end."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import BinaryIO

from gpuce.api.calls import Stream
from gpuce.api.types import AttemptView, JobView
from gpuce.cli.jobtext import state_in_words
from gpuce.cli.output import note, printable, tally
from gpuce.connections.base import Connection
from gpuce.model.errors import GpuceError
from gpuce.model.states import FINAL


def own_streams() -> dict[Stream, BinaryIO]:
    return {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}


class Tail:
    """Copies a job's streams to ours, a piece at a time, from their last few `lines` or else from their start.

    `by_attempt`, each attempt has a heading, and all of its output comes before the next one's.
    """

    def __init__(
        self,
        connection: Connection,
        job: JobView,
        lines: int | None = None,
        by_attempt: bool = False,
        sinks: dict[Stream, BinaryIO] | None = None,
    ) -> None:
        self._connection, self._job, self._by_attempt = connection, job, by_attempt
        self._sinks = sinks or own_streams()
        self._offsets = {
            stream: 0 if lines is None else connection.last_lines(job, stream, lines)
            for stream in self._sinks
        }
        # The attempt whose output was copied last.
        self._attempt: int | None = None
        # The streams that have been copied from since the last heading, and so may have left a line open.
        self._unended: set[Stream] = set()

    @property
    def printed(self) -> bool:
        return any(self._offsets.values())

    def copy(self) -> None:
        if not self._by_attempt:
            self._copy_up_to(dict.fromkeys(self._sinks))
            return
        # The sizes come first, so that no output is copied of an attempt that is not known yet.
        sizes = {stream: self._connection.last_lines(self._job, stream, 0) for stream in self._sinks}
        if sizes == self._offsets:
            return
        self._offsets = {stream: at if at <= sizes[stream] else 0 for stream, at in self._offsets.items()}
        self._unended &= {stream for stream, at in self._offsets.items() if at}
        history = self._connection.show(self._job["id"]).get("attempt_history", [])
        attempts = [one for one in history if one["stdout_offset"] is not None]
        for attempt, following in pairwise([None, *attempts, None]):
            ends = sizes if following is None else _starts(following, sizes)
            is_new = attempt is not None and (self._attempt or 0) < attempt["number"]
            is_last = following is None
            if attempt and is_new and (is_last or any(ends[one] > self._offsets[one] for one in ends)):
                self._attempt = attempt["number"]
                if len(history) > 1:
                    self.mark(attempt_in_words(attempt))
            self._copy_up_to(ends)

    def copy_beyond(self, shown: int) -> None:
        """So much of its standard output has come another way. What can be read of the log may be less so far."""
        self._offsets["stdout"] = max(self._offsets["stdout"], shown)
        self._copy_up_to({"stdout": self._connection.last_lines(self._job, "stdout", 0), "stderr": None})

    def copy_errors(self, to_raw_terminal: bool) -> None:
        """Such a terminal does not end lines by itself."""
        errors, sink = io.BytesIO(), self._sinks["stderr"]
        self._offsets["stderr"] = self._connection.copy_log(
            self._job, "stderr", self._offsets["stderr"], errors
        )
        sink.write(errors.getvalue().replace(b"\n", b"\r\n" if to_raw_terminal else b"\n"))
        sink.flush()

    def mark(self, heading: str) -> None:
        for stream in self._unended:
            last, end = io.BytesIO(), self._offsets[stream]
            self._connection.copy_log(self._job, stream, end - 1, last, end)
            self._sinks[stream].write(b"" if last.getvalue() == b"\n" else b"\n")
            self._sinks[stream].flush()
        self._unended.clear()
        sink = self._sinks["stdout"]
        sink.write(f"--- {heading} ---\n".encode(sys.stdout.encoding, "backslashreplace"))
        sink.flush()

    def _copy_up_to(self, ends: Mapping[Stream, int | None]) -> None:
        for stream, sink in self._sinks.items():
            offset, end = self._offsets[stream], ends[stream]
            if end is None or end > offset:
                self._offsets[stream] = self._connection.copy_log(self._job, stream, offset, sink, end)
                self._unended |= {stream} if self._offsets[stream] > offset else set()
                sink.flush()


def attempt_in_words(attempt: AttemptView) -> str:
    ending = f": {attempt['reason'] or attempt['state']}" if attempt["ended_at"] else ""
    return printable(f"attempt {attempt['number']}{ending}")


def _starts(attempt: AttemptView, sizes: Mapping[Stream, int]) -> dict[Stream, int]:
    return {
        "stdout": min(attempt["stdout_offset"] or 0, sizes["stdout"]),
        "stderr": min(attempt["stderr_offset"] or 0, sizes["stderr"]),
    }


def wait_for(connection: Connection, ids: list[str]) -> int:
    progress = connection.wait(ids, timeout=0)
    with _progress_bar(shown=sys.stderr.isatty() and not progress["done"]) as show:
        while not progress["done"]:
            show(progress["counts"])
            progress = connection.wait(ids, timeout=0.5 if sys.stderr.isatty() else 30, strict=False)
    for job in progress["failures"]:
        note(state_in_words(job))
    total = sum(progress["counts"].values())
    if total > 1 and (progress["failures"] or sys.stderr.isatty()):
        note(tally(progress["counts"]))
    if progress["failures"] and sys.stderr.isatty() and len(ids) == 1:
        note(f"`gpuce why {ids[0]}` says more")
    if "hint" in progress:
        note(f"hint: {progress['hint']}")
    if ids and not total:
        raise GpuceError("the jobs were purged meanwhile, so how they ended is unknown")
    return 1 if progress["failures"] else 0


@contextmanager
def _progress_bar(shown: bool) -> Iterator[Callable[[dict[str, int]], None]]:
    if not shown:
        yield lambda counts: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("", visible=False)

        def show(counts: dict[str, int]) -> None:
            ended = sum(counts.get(state, 0) for state in FINAL)
            bar.update(
                task, total=sum(counts.values()), completed=ended, description=tally(counts), visible=True
            )

        yield show
