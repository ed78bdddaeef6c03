"""Following jobs: copying their logs, and waiting for their end."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpuce.api import calls
from gpuce.api.types import JobView
from gpuce.cli.jobtext import state_in_words
from gpuce.cli.output import note, tally
from gpuce.connections.base import Connection
from gpuce.model.errors import GpuceError
from gpuce.model.states import FINAL


class Tail:
    """Copies a job's streams to ours, a piece at a time."""

    def __init__(self, connection: Connection, job: JobView) -> None:
        self._connection, self._job = connection, job
        self._offsets: dict[calls.Stream, int] = {"stdout": 0, "stderr": 0}

    @property
    def printed(self) -> bool:
        return any(self._offsets.values())

    def copy(self) -> None:
        for stream in self._offsets:
            sink = (sys.stdout if stream == "stdout" else sys.stderr).buffer
            self._offsets[stream] = self._connection.copy_log(self._job, stream, self._offsets[stream], sink)
            sink.flush()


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
        task = bar.add_task("")

        def show(counts: dict[str, int]) -> None:
            ended = sum(counts.get(state, 0) for state in FINAL)
            bar.update(task, total=sum(counts.values()), completed=ended, description=tally(counts))

        yield show
