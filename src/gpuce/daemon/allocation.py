"""A daemon inside a batch job: its queue ends with that job, and accounting counts those hours once."""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from gpuce.home import OUTER_JOB, Home
from gpuce.model.job import Submission
from gpuce.model.states import UNFINISHED
from gpuce.queue.controls import Control
from gpuce.queue.queue import Queue
from gpuce.shepherd import inner
from gpuce.store.jobs import Criteria
from gpuce.store.selection import Selection

_ENDED = "the batch job that it ran inside has ended"
_GLANCE_SECONDS = 0.2


class OuterJob:
    """`stop` ends the daemon. Batch jobs that were submitted here go on, for another host to take over."""

    def __init__(self, queue: Queue, stop: Callable[[str], None]) -> None:
        self._queue, self._stop = queue, stop
        self._shepherd: asyncio.StreamWriter | None = None
        self._ending = False

    async def join(self) -> None:
        """Before any job starts. A batch job that gpuce did not submit has no shepherd to join."""
        if (address := inner.outer_address(os.environ)) is None:
            return
        try:
            reader, self._shepherd = await asyncio.open_unix_connection(address)
        except OSError:
            await self._close(_ENDED)
        else:
            self._queue.site.spawn(self._listen(reader))

    def end(self, reason: str = _ENDED) -> None:
        """Also for the scheduler's own SIGTERM."""
        if not self._ending:
            self._ending = True
            self._queue.site.spawn(self._cancel_and_stop(reason))

    def leave(self) -> None:
        if self._shepherd is not None and not self._local_submissions():
            self._shepherd.write(b"\n")

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(OSError):
            while line := await reader.readline():
                if reason := line.decode().strip():
                    self.end(reason)
                else:
                    self._queue.site.spawn(self._stop_once_empty())
        self.end()

    async def _cancel_and_stop(self, reason: str) -> None:
        await self._close(reason)
        await self._stop_once_empty()

    async def _close(self, reason: str) -> None:
        """Also for the jobs that come later, as from a program that submits itself again when it is told to stop."""

        async def cancel_latecomers() -> None:
            while True:
                await asyncio.sleep(_GLANCE_SECONDS)
                await self._cancel_all(reason)

        # It is not stored, since a batch job that is requeued may come back to the same instance.
        self._queue.site.drains["local"] = reason
        await self._cancel_all(reason)
        self._queue.site.spawn(cancel_latecomers())

    async def _cancel_all(self, reason: str) -> None:
        ranges = [submission.ids for submission in self._local_submissions()]
        selection = Selection(self._queue.store, ranges, Criteria(targets=["local"]))
        await Control(self._queue, "cancel", selection, time.time(), reason).carry_out()

    async def _stop_once_empty(self) -> None:
        while self._local_submissions():
            await asyncio.sleep(_GLANCE_SECONDS)
        self._stop("the batch job around it is over")

    def _local_submissions(self) -> list[Submission]:
        """Those that have unfinished jobs on this machine."""
        store = self._queue.store
        forms = (
            store.submissions.outline(first_id, revision)
            for first_id, revision, _, _ in store.tallies.by_submission(UNFINISHED)
        )
        return list({form.id: form for form in forms if form.spec.target == "local"}.values())


def note_outer_job(home: Home, environ: Mapping[str, str]) -> None:
    """The id of a Slurm array's task, or of an HTCondor job. Any other job's is in the instance's name."""
    with suppress(OSError):
        if job := _slurm_task(environ) or _htcondor_job(environ):
            os.symlink(job, f"{home.local}/{OUTER_JOB}")


def _slurm_task(environ: Mapping[str, str]) -> str | None:
    array, task = environ.get("SLURM_ARRAY_JOB_ID"), environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else None


def _htcondor_job(environ: Mapping[str, str]) -> str | None:
    if "_CONDOR_JOB_AD" not in environ:
        return None
    with open(environ["_CONDOR_JOB_AD"], errors="replace") as file:
        ad = file.read()
    cluster, job = (re.search(rf"^{name} *= *(\d+)", ad, re.M | re.I) for name in ("ClusterId", "ProcId"))
    return f"{cluster[1]}.{job[1]}" if cluster and job else None
