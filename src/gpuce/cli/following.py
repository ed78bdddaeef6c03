"""`gpuce logs` and `gpuce wait`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpuce.api import calls
from gpuce.api.calls import job_filter
from gpuce.api.types import JobView
from gpuce.cli.listing import print_all_json
from gpuce.cli.output import note, tally
from gpuce.cli.parsing import Parser, selection
from gpuce.cli.showing import state_in_words
from gpuce.connections.base import Connection
from gpuce.connections.opening import open_connection
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.states import FINAL


def logs(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce logs 12", "gpuce logs -f 12")
    parser.add_argument("id", metavar="ID")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job has ended")
    parsed = parser.parse(arguments)
    connection = open_connection()
    job = connection.show(parsed.id)
    if job["cwd"] is None:
        raise Refused(f"job {job['id']} is another user's, and its logs are private")
    if job["stdout_path"] is None and job["stderr_path"] is None:
        note(f"job {job['id']} wrote to the terminal of `gpuce run`, so it has no logs")
    tail = Tail(connection, job)
    tail.copy()
    done = not parsed.follow
    while not done:
        done = connection.wait([str(job["id"])], timeout=0.2)["done"]
        tail.copy()
    if not tail.printed and job["reason"] and not parsed.follow and sys.stderr.isatty():
        note(f"no output; {state_in_words(job)}")
    return 0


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


def wait(parser: Parser, arguments: list[str]) -> int:
    parser.description = "Wait until jobs have ended. Exits 0 if all have succeeded, and otherwise 1."
    parser.examples("gpuce wait 12 13", "gpuce wait sweep:12 && python plot.py", "gpuce wait --all")
    parser.add_selection("all your jobs that are unfinished now")
    parser.add_json()
    parsed = parser.parse(arguments)
    chosen = selection(parsed)
    connection = open_connection()
    ids = chosen["ids"]
    if ids is None or chosen != job_filter(ids):
        ids = connection.call(calls.SELECT, {**chosen, "unfinished": parsed.all})
        if not ids and parsed.name is not None and not (parsed.all or parsed.state or parsed.older_than):
            raise Refused(f"no job is named {parsed.name!r}; `gpuce ls --all` lists those that there are")
    status = wait_for(connection, ids)
    if parsed.json:
        print_all_json(connection, job_filter(ids), strict=False)
    return status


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
