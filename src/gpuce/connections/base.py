"""What every connection to a queue offers."""

from __future__ import annotations

import io
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, BinaryIO, Self

from gpuce.api import calls
from gpuce.api.calls import Call, Given, JobFilter, ListParams, Params, Result, Stream, Verb
from gpuce.api.requests import JobRequest
from gpuce.api.types import Changed, JobHistory, JobView, WaitResult
from gpuce.model.errors import NotFound
from gpuce.model.ids import to_ranges

# A log is searched from its end, in pieces that grow between these sizes.
_FIRST_PIECE, _LARGEST_PIECE = 64 << 10, 16 << 20
_TAILS_AT_ONCE = 200


class Connection(ABC):
    """It carries one call at a time."""

    environ: dict[str, str]
    # The service's address, if the connection leaves this machine.
    url: str | None = None
    pretend = False
    # The daemon encodes a page in one turn of its loop, while other clients wait.
    page_size = 200

    @abstractmethod
    def call(self, call: Call[Params, Result], params: Given[Params]) -> Result: ...

    @abstractmethod
    def send_inputs(self, request: JobRequest) -> None:
        """Does the slow part of a submission ahead of it. Otherwise the submission does that itself."""

    @abstractmethod
    def copy_log(
        self, job: JobView, stream: Stream, offset: int, sink: BinaryIO, end: int | None = None
    ) -> int:
        """Copies a log from an offset, and returns the next. A file that both streams share counts as `stdout`.

        A negative offset counts from the log's end. Without an `end`, a log that has been begun anew is copied whole.
        """

    @abstractmethod
    def copy_output(self, job: int, name: str, file: BinaryIO) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def show(self, job: int | str) -> JobHistory:
        return self.call(calls.SHOW, {"job": str(job)})

    def latest_job(self) -> int | None:
        """The caller's own."""
        try:
            return self.call(calls.LATEST, {})["id"]
        except NotFound:  # A service of 0.1.1 can only list them all.
            own = self.call(calls.SELECT, {**calls.job_filter(), "unfinished": False})
            return int(own[-1].rpartition("-")[2]) if own else None

    def last_lines(self, job: JobView, stream: Stream, count: int) -> int:
        """The offset at which they begin. Little more than they are is read."""
        size, start = _FIRST_PIECE, None
        while start != 0:
            piece, end = io.BytesIO(), start
            stop = self.copy_log(job, stream, -size if end is None else max(end - size, 0), piece, end)
            if not count or not (data := piece.getvalue()):
                return max(stop, 0)
            start = stop - len(data)
            # The log's last byte ends its last line, whatever it is.
            place = len(data) - (end is None)
            while (place := data.rfind(b"\n", 0, place)) >= 0:
                if not (count := count - 1):
                    return start + place + 1
            size = min(size * 4, _LARGEST_PIECE)
        return 0

    def wait(self, ids: list[str], timeout: float, strict: bool = True) -> WaitResult:
        return self.call(calls.WAIT, {"ids": ids, "timeout": timeout, "strict": strict})

    def control(self, verb: Verb, wanted: JobFilter, options: dict[str, Any] | None = None) -> Changed:
        result = self.call(
            calls.CONTROL, {"verb": verb, "asked_at": time.time(), "options": options or {}, **wanted}
        )
        result.setdefault("warnings", [])  # A service of 0.1.1 has none.
        return result

    def with_tails(self, jobs: Iterable[JobView]) -> Iterator[JobView]:
        """The jobs of a listing, with the `log_tail` that it leaves out."""
        rest = iter(jobs)
        while some := list(islice(rest, _TAILS_AT_ONCE)):
            failed = {
                job["id"]: job for job in some if job["state"] in ("failed", "lost") and "log_tail" in job
            }
            for tail in self.call(calls.TAILS, {"ids": to_ranges(failed)}) if failed else ():
                failed[tail["id"]]["log_tail"] = tail["log_tail"]
            yield from some

    def every_job(self, wanted: JobFilter, strict: bool = True) -> Iterator[JobView]:
        """Fetched a page at a time. With `strict`, an id that has no job is an error."""
        # A URL cannot say that a list is empty.
        after = None if wanted["ids"] == [] else 0
        while after is not None:
            params: ListParams = {
                **wanted,
                "after": after,
                "limit": self.page_size,
                "strict": True,
            }
            try:
                page = self.call(calls.JOBS, params)
            except NotFound:
                if strict:
                    raise
                # Only if need be, since a service of 0.1.1 does not take this parameter.
                page = self.call(calls.JOBS, {**params, "strict": False})
            yield from page["jobs"]
            after = page["next"]
