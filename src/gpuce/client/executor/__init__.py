"""Function calls as jobs. A call is the job's payload, and its outcome is the job's reply."""

from __future__ import annotations

import concurrent.futures
import hashlib
import os
import sys
import tempfile
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, BinaryIO, ParamSpec, TypeVar, Unpack, cast
from weakref import WeakSet

from gpuce.api import calls
from gpuce.api.calls import job_filter, listing_params
from gpuce.api.options import JobOptions, Options, Value
from gpuce.client import Client, Job, _canonical, _ids, _plain
from gpuce.client.executor.following import FutureFollower
from gpuce.client.executor.futures import JobFailed, JobFuture
from gpuce.client.executor.pickling import Chunk, write_payload
from gpuce.client.executor.zipapp import COMMAND
from gpuce.formats.options import parse_options
from gpuce.model.errors import Forbidden, Refused
from gpuce.model.payloads import CALL_PREFIX, HIDDEN_CALL, PYTHON
from gpuce.submitting import submission

__all__ = ["Executor", "JobFailed", "JobFuture"]

P = ParamSpec("P")
T = TypeVar("T")

_ONLY_FOR_SWEEPS = "pack", "pack_time", "max_running"


class Executor(concurrent.futures.Executor):
    """Makes each call in a job of its own, which has these job options. `client` chooses the queue.

    The jobs outlive this program, and `future` finds them again. What they send back is unpickled here, so the
    machines that run them are trusted.
    """

    def __init__(self, *, client: Client | None = None, **options: Unpack[JobOptions]) -> None:
        if "max_workers" in dict(options):
            raise Refused("there are no workers, since each call is a job; max_running limits a map's jobs")
        self._client, self._options = client or Client(), _canonical(options)
        parse_options(self._options)
        if "payload" in self._options:
            raise Refused("an Executor's payload is the call itself; pass that file's path as an argument")
        self._is_shut = False
        self._begin()
        _executors.add(self)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> JobFuture[T]:
        """Queues one job, which calls `fn(*args, **kwargs)`."""
        return self._queue(partial(_callable(fn), *args, **kwargs), [[()]], is_sweep=False)[0]

    def sweep(
        self,
        fn: Callable[..., T],
        /,
        *iterables: Iterable[Any],
        params: Iterable[Mapping[str, Value]] | None = None,
    ) -> list[JobFuture[T]]:
        """Queues one sweep as `map` does, and returns each call's future. `params` labels each job in listings."""
        rows = None if params is None else _plain(params)
        return self._queue(_callable(fn), _chunks(iterables, 1), rows=rows)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Queues one sweep, with a job for each `chunksize` calls, and yields the results in order.

        With `buffersize`, only so many jobs are queued ahead, and the later ones are submitted one by one.
        """
        for name, size in ("chunksize", chunksize), ("buffersize", buffersize):
            if size is not None and size < 1:
                raise ValueError(f"{name} must be >= 1.")
        deadline = None if timeout is None else time.monotonic() + timeout
        queue = partial(self._queue, _callable(fn), in_chunks=chunksize > 1)
        chunks = _chunks(iterables, chunksize)
        futures = deque(queue(islice(chunks, buffersize)))

        def results() -> Iterator[T]:
            try:
                while futures:
                    if buffersize and not self._is_shut:
                        futures.extend(queue(islice(chunks, 1)))
                    futures[0].exception(None if deadline is None else deadline - time.monotonic())
                    # Nothing here keeps a result that has been yielded.
                    values = deque(
                        futures.popleft().result() if chunksize > 1 else [futures.popleft().result()]
                    )
                    while values:
                        yield values.popleft()
            finally:
                if not sys.is_finalizing():
                    self._follower.cancel(futures)

        return results()

    def future(self, job: Job | int) -> JobFuture[Any]:
        """The future of a call that you have submitted before, from any program."""
        with self._submitting, self._client._connect() as connection:
            self._refuse_if_shut()
            shown = connection.show(*_ids([job]))
            own = listing_params(job_filter([str(shown["id"])]))
            if not connection.call(calls.LISTING, {**own, "mine": True})["rows"]:
                raise Forbidden(
                    f"job {shown['id']} is another user's, and loading its result would run their code"
                )
            if "payload" not in shown["options"] or not any(PYTHON in word for word in shown["command"]):
                raise Refused(f"job {shown['id']} is not a call that an Executor has submitted")
            return self._follower.follow(connection, range(shown["id"], shown["id"] + 1))[0]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._submitting:
            self._is_shut = True
        if cancel_futures:
            self._follower.cancel()
        if wait:
            self._follower.join()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # The standard's workers would have had the Ctrl-C too, but jobs may go on for days.
        self.shutdown(wait=kind is not KeyboardInterrupt)

    def _begin(self) -> None:
        """Also in a forked child, which has none of its parent's threads, and must leave that one's jobs alone."""
        self._follower = FutureFollower(self._client._connect)
        self._submitting = threading.RLock()

    def _refuse_if_shut(self) -> None:
        if self._is_shut:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _queue(
        self,
        function: Callable[..., Any],
        chunks: Iterable[Chunk],
        in_chunks: bool = False,
        is_sweep: bool = True,
        rows: list[dict[str, Value]] | None = None,
    ) -> list[JobFuture[Any]]:
        self._refuse_if_shut()
        cwd = os.path.expanduser(self._options.get("cwd", "."))
        with tempfile.NamedTemporaryFile(prefix=CALL_PREFIX) as temporary:
            payload = cast(BinaryIO, temporary.file)
            if not (count := write_payload(payload, function, chunks, in_chunks, cwd)):
                return []
            # This parameter tells a sweep's job which of the payload's calls is its own.
            call = HIDDEN_CALL if rows and any(rows) else "call"
            request = submission(
                {**self._client._environ(), PYTHON: sys.executable},
                command=[*COMMAND, f"{{{call}}}" if is_sweep else "0"],
                options={**self._options_for(function, payload, is_sweep), "payload": temporary.name},
                params={call: f"0..{count - 1}"} if is_sweep and rows is None else None,
                table=None if rows is None else _numbered(rows, count, call),
                spelling={"payload": "an Executor's call"},
            )
            with self._submitting, self._client._connect() as connection:
                self._refuse_if_shut()
                accepted = connection.call(calls.SUBMIT, request)
                futures = self._follower.follow(connection, range(accepted["id"], accepted["id"] + count))
        for warning in accepted["warnings"]:
            warnings.warn(warning, stacklevel=3)
        return futures

    def _options_for(self, function: Callable[..., Any], payload: BinaryIO, is_sweep: bool) -> Options:
        options: Options = {"name": _name_of(function), **self._options}
        if not is_sweep:
            options = {name: value for name, value in options.items() if name not in _ONLY_FOR_SWEEPS}
        if "key" in options:
            # Another call under the same key must not get this one's result.
            payload.seek(0)
            options["key"] = (
                f"{options['key']}.{hashlib.file_digest(cast(Any, payload), 'sha256').hexdigest()}"
            )
        return options


def _begin_all() -> None:
    for executor in _executors:
        executor._begin()


_executors = WeakSet[Executor]()
os.register_at_fork(after_in_child=_begin_all)


def _callable(function: Callable[..., T]) -> Callable[..., T]:
    if not callable(function):
        raise Refused(f"{function!r:.60} is not a function; give the function itself, and then its arguments")
    return function


def _name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _chunks(iterables: tuple[Iterable[Any], ...], size: int) -> Iterator[Chunk]:
    arguments = zip(*iterables, strict=False)
    while chunk := list(islice(arguments, size)):
        yield chunk


def _numbered(rows: list[dict[str, Value]], count: int, call: str) -> list[dict[str, Value]]:
    if len(rows) != count or not all(isinstance(row, dict) and call not in row for row in rows):
        raise Refused(f"params needs a dictionary for each of the {count:,} calls, without the key {call!r}")
    return [{call: number, **row} for number, row in enumerate(rows)]
