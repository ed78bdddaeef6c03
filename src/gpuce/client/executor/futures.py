"""A job's future, and what it makes of the job's ending."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from gpuce.api.types import JobView
from gpuce.client.executor.pickling import load_reply
from gpuce.model.errors import GpuceError

if TYPE_CHECKING:
    from gpuce.client.executor.following import FutureFollower

T = TypeVar("T")


class JobFailed(GpuceError):
    """A call's job ended without a result or an exception, as by a crash or its time limit. `job` is its id."""

    def __init__(self, message: str, job: int) -> None:
        super().__init__(message, job)
        self.job = job

    def __str__(self) -> str:
        return str(self.args[0])


class JobFuture(Future[T]):
    """The future of a call. `job` is the id of the job that makes it."""

    def __init__(self, job: int, follower: FutureFollower) -> None:
        super().__init__()
        self.job, self._follower = job, follower

    def cancel(self) -> bool:
        """As the standard has it, only a call that has not started. `Client.cancel` stops one that has."""
        self._follower.cancel([self])
        return self.cancelled()

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        if not self.done():
            self._follower.stay_at_exit()
        super().add_done_callback(partial(self._call_back, fn))

    @staticmethod
    def _call_back(callback: Callable[[Future[T]], object], future: Any) -> None:
        try:
            callback(future)
        except BaseException as error:
            if isinstance(error, Exception) or not future._follower.is_this_thread():
                raise
            # `Future` logs only an Exception. Any other would end the thread, and no future would finish.
            raise RuntimeError("a callback cannot end the executor's thread") from error

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]} job={self.job}>"


def has_replied(job: JobView) -> bool:
    """Whether its program ended by itself. What one that was stopped has left is not its call's outcome."""
    return job["state"] == "succeeded" or job["reason_code"] in ("exit_code", "signal")


def value_of(job: JobView, reply: bytes, log_tail: Callable[[], str | None]) -> Any:
    """What an ended job's call has returned. Otherwise it raises."""
    if job["state"] == "cancelled":
        raise CancelledError(f"job {job['id']} was cancelled: {job['reason']}")
    if reply:
        try:
            value, traceback = load_reply(reply, job["id"])
        except GpuceError as error:
            # Otherwise the job died while it wrote that.
            if job["state"] == "succeeded" or job["exit_code"] == 1:
                raise JobFailed(str(error), job["id"]) from error.__cause__
        else:
            if traceback:
                raise value from traceback
            if job["state"] == "succeeded":
                return value
    if job["state"] == "succeeded":
        raise JobFailed(f"job {job['id']} exited with status 0 before its call had returned", job["id"])
    ending = f"job {job['id']} {'was lost' if job['state'] == 'lost' else 'failed'}: {job['reason']}"
    raise JobFailed(f"{ending}. Its log ends:\n{tail}" if (tail := log_tail()) else ending, job["id"])


def finish(future: JobFuture[Any], outcome: Callable[[], Any]) -> None:
    """With what `outcome` returns or raises."""
    try:
        value = outcome()
    except BaseException as error:
        # These frames would keep the reply in memory.
        future.set_exception(error.with_traceback(None))
    else:
        future.set_result(value)


def finish_cancelled(future: JobFuture[Any]) -> None:
    if future.running():
        future.set_exception(CancelledError(f"job {future.job} was cancelled"))
        return
    try:
        Future.cancel(future)
    finally:
        future.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.
