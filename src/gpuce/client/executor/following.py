"""The one thread that follows all of an executor's futures. It runs while any is unfinished."""

from __future__ import annotations

import atexit
import logging
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from math import inf
from typing import Any

from gpuce.api.calls import job_filter
from gpuce.api.types import JobView
from gpuce.client.executor.futures import (
    JobFailed,
    JobFuture,
    finish,
    finish_cancelled,
    has_replied,
    value_of,
)
from gpuce.client.watching import ids_in, look, next_change
from gpuce.connections.backoff import Backoff
from gpuce.connections.base import Connection
from gpuce.connections.replies import read_reply
from gpuce.model.errors import GpuceError, NotFound, Refused, TooLarge
from gpuce.model.ids import to_ranges

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 2
# A job cannot be held while it is being handed to its target.
_CANCEL_SECONDS = 10
_PURGED = "job {} was purged before its result had been fetched"


class FutureFollower:
    """Whichever thread takes a job's futures out of `_unfinished` finishes them, and runs their callbacks."""

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect
        # The collector may close a `map` at any moment, which cancels its jobs.
        self._lock = threading.RLock()
        self._unfinished: dict[int, list[JobFuture[Any]]] = {}
        # Those that `cancel` has taken, and has yet to finish.
        self._cancelled: dict[int, list[JobFuture[Any]]] = {}
        self._thread: threading.Thread | None = None
        self._is_following = self._has_callbacks = False

    def follow(self, connection: Connection, ids: range) -> list[JobFuture[Any]]:
        futures = [JobFuture[Any](job, self) for job in ids]
        with self._lock:
            for future in futures:
                self._unfinished.setdefault(future.job, []).append(future)
            was_following, self._is_following = self._is_following, True
            if not was_following:
                thread = threading.Thread(target=self._run, name="gpuce.Executor", daemon=True)
                thread.start()
                self._thread = thread
        if was_following:
            # The thread wakes for a change, and these may have had their last.
            try:
                self._update(connection, set(ids))
            except GpuceError as error:
                log.warning("gpuce cannot look at job %d yet: %s", ids[0], error)
        return futures

    def cancel(self, futures: Iterable[JobFuture[Any]] | None = None) -> None:
        """Those that have not started, of these or of all. A hold decides that, where a cancel would stop any."""
        with self._lock:
            jobs = list(self._unfinished) if futures is None else [future.job for future in futures]
        self._finish_cancelled(jobs)  # This may be a callback of one that was cancelled with them.
        if not self._unstarted(jobs):
            return
        backoff = Backoff(0.05, 1, _CANCEL_SECONDS)
        with self._connect() as connection:
            while ids := self._unstarted(jobs):
                # Without the lock, the thread might take them first, and finish them after this has returned.
                with self._lock:
                    cancelled = _cancel_unstarted(connection, ids)
                    self._cancelled |= {job: self._take([job]) for job in cancelled}
                self._finish_cancelled(sorted(cancelled))
                self._update(connection, ids - cancelled)
                if self._unstarted(jobs) and not backoff.pause():
                    return

    def join(self) -> None:
        """Returns once every future has finished, and has run its callbacks."""
        joined = None
        while (thread := self._thread) and thread is not joined:
            (joined := thread).join()

    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def stay_at_exit(self) -> None:
        """Jobs go on without their caller, but callbacks would be lost."""
        with self._lock:
            if self._is_following and not self._has_callbacks:
                self._has_callbacks = True
                atexit.register(self.join)

    def _run(self) -> None:
        complaint = None
        while True:
            try:
                with self._connect() as connection:
                    self._watch(connection)
                return
            except Exception as error:
                if isinstance(error, Refused) or not isinstance(error, GpuceError):
                    self._give_up(error)
                else:
                    # Not knowing is no ending.
                    if complaint != (complaint := str(error)):
                        log.warning("gpuce keeps trying to follow its jobs: %s", complaint)
                    time.sleep(_PAUSE_SECONDS)
                if self._has_finished():
                    return

    def _watch(self, connection: Connection) -> None:
        cursor, seen = None, set[int]()
        while not self._has_finished():
            if ids := self._ids():
                # A job that it has yet to see may have had its last change before the cursor.
                cursor = next_change(connection, ids, cursor if ids & seen else None, inf)
                self._update(connection, seen := self._ids())

    def _ids(self) -> set[int]:
        with self._lock:
            return set(self._unfinished)

    def _unstarted(self, jobs: Iterable[int]) -> set[int]:
        with self._lock:
            return {job for job in jobs if not all(one.running() for one in self._unfinished.get(job, ()))}

    def _finish_cancelled(self, jobs: Iterable[int]) -> None:
        for job in jobs:
            for future in self._cancelled.pop(job, ()):
                finish_cancelled(future)

    def _has_finished(self) -> bool:
        with self._lock:
            if not self._unfinished:
                self._is_following = self._has_callbacks = False
                atexit.unregister(self.join)
            return not self._unfinished

    def _update(self, connection: Connection, ids: set[int]) -> None:
        running, ended, purged = look(connection, ids)
        with self._lock:
            for future in (one for job in running for one in self._unfinished.get(job, ())):
                if not future.running():
                    future.set_running_or_notify_cancel()
        for job in ended:
            if job["state"] == "cancelled" and not job["started_at"]:
                for future in self._take([job["id"]]):
                    finish_cancelled(future)
            else:
                self._collect(connection, job)
        for job_id in purged:
            self._fail(job_id, _PURGED.format(job_id))

    def _collect(self, connection: Connection, job: JobView) -> None:
        try:
            reply = read_reply(connection, job["id"]) if has_replied(job) else b""
        except TooLarge as error:
            self._fail(job["id"], f"job {job['id']}: {error}")
        except Refused:
            # It has just been retried, and is followed on, unless the refusal was for another reason.
            if look(connection, {job["id"]}).ended:
                raise
        else:
            if has_replied(job) and not reply and look(connection, {job["id"]}).purged:
                self._fail(job["id"], _PURGED.format(job["id"]))
            for future in self._take([job["id"]]):
                finish(future, partial(value_of, job, reply, partial(_log_tail, connection, job["id"])))

    def _give_up(self, error: Exception) -> None:
        for job in self._ids():
            self._fail(job, f"job {job} goes on, but cannot be followed: {error}")

    def _fail(self, job: int, message: str) -> None:
        for future in self._take([job]):
            future.set_exception(JobFailed(message, job))

    def _take(self, jobs: Iterable[int]) -> list[JobFuture[Any]]:
        with self._lock:
            return [future for job in jobs for future in self._unfinished.pop(job, ())]


def _cancel_unstarted(connection: Connection, ids: set[int]) -> set[int]:
    words = to_ranges(sorted(ids))
    try:
        connection.control("hold", job_filter(words))
        return ids_in(connection.control("cancel", job_filter(words, states=["held"]))["changed"])
    except NotFound:
        return set()  # A look will find which has been purged.


def _log_tail(connection: Connection, job: int) -> str | None:
    try:
        return connection.show(job)["log_tail"]
    except GpuceError:
        return None
