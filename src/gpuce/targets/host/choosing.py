"""Which jobs a host is to be handed next."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from itertools import islice

from gpuce.api.handover import MOST_IN_A_BATCH
from gpuce.model.job import Awaited, StoredJob, Submission
from gpuce.system.slices import in_slices
from gpuce.targets.host.attempts import HostHandle
from gpuce.targets.target import Target

# Not every change that lets a dependant be handed over is told to this target, so they are looked for this often.
# A long search is followed by a pause that is so many times longer.
_DEPENDANTS_SECONDS, _PAUSE_PER_SEARCH = 10, 20
_SHORTEST_PAUSE, _LONGEST_PAUSE = 30, 600
# A sweep goes on once this part of `max_queued` is free. Otherwise each job would be a batch of its own.
_REFILLED_PART = 10
_READ_AT_ONCE = 100


class BatchChooser:
    def __init__(self, target: Target[HostHandle]) -> None:
        self._target, self._queue = target, target.queue
        self._dependants_at = 0.0
        # By submission. The host would not keep its jobs waiting for others, so until this time they wait here.
        self._kept_waiting: dict[int, float] = {}

    def room(self, submission: Submission, is_awaited: bool = False) -> int:
        """For how many of its jobs, by the setting `max_queued`."""
        most: int = self._target.settings.max_queued
        room = max(most - len(self._target.attempts), 0)
        return room if is_awaited or room >= min(submission.count, most // _REFILLED_PART) else 0

    def look_again(self) -> None:
        """There may be new jobs that wait only for jobs which the host has."""
        self._dependants_at = 0

    def keep_waiting(self, submission: Submission) -> None:
        """The host would not have its jobs wait for others, and is asked ever more seldom."""
        now, pause = time.monotonic(), (time.time() - submission.submitted_at) / 10
        self._kept_waiting = {first: until for first, until in self._kept_waiting.items() if until > now}
        self._kept_waiting[submission.id] = now + min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self.look_again()

    async def next_jobs(self, awaited: Collection[int]) -> list[StoredJob]:
        """Of one revision of one submission. Those whose clients wait are `awaited`, and go first."""
        for head in sorted(
            self._queue.line(self._target, 1), key=lambda job: job.submission.id not in awaited
        ):
            room = self.room(head.submission, head.submission.id in awaited)
            if room := int(min(room, self._queue.room(head, self._target))):
                return [job async for job in in_slices(islice(self._ready_from(head), room))]
        if (began := time.monotonic()) < self._dependants_at:
            return []
        self._dependants_at = began + _DEPENDANTS_SECONDS
        async for blocked in in_slices(self._queue.blocked(self._target)):
            if jobs := await self._dependants(blocked, awaited):
                return jobs
        if self._dependants_at:
            self._dependants_at += (time.monotonic() - began) * _PAUSE_PER_SEARCH
        return []

    def awaited_there(self, job: StoredJob, own: bool, folder: str | None = None) -> list[Awaited] | None:
        """By the host's ids, what it alone waits for, or else its whole submission. None if the host lacks any.

        With a `folder`, only the queue that has that state folder counts.
        """
        found = []
        for one in islice(self._queue.awaited(job, own), MOST_IN_A_BATCH + 1) if job.blocked else ():
            if (attempt := self._target.attempts.get(one.id)) is None or attempt.life is None:
                return None
            other, is_elsewhere = attempt.job, folder not in (None, attempt.handle["queue"]["folder"])
            if (
                other.native_id is None
                or other.stale
                or other.cancelling
                or attempt.life.recall
                or is_elsewhere
            ):
                return None
            found.append(one._replace(id=int(other.native_id)))
        return found

    def _ready_from(self, job: StoredJob) -> Iterator[StoredJob]:
        yield job
        while page := [one for one in self._queue.ready_from(job, _READ_AT_ONCE) if one.id > job.id]:
            yield from page
            job = page[-1]

    async def _dependants(
        self, blocked: Iterator[StoredJob | None], awaited: Collection[int]
    ) -> list[StoredJob]:
        """Those of one submission that wait only for jobs which the host has."""
        jobs: list[StoredJob] = []
        first, room = None, 0.0
        async for job in in_slices(blocked):
            if job is None or not self._queue.is_free(job, self._target):
                continue
            if first is None:
                first = job.submission
                room = min(self.room(first, first.id in awaited), self._queue.room(job, self._target))
                is_kept = time.monotonic() < self._kept_waiting.get(first.id, 0)
                if is_kept or not room or self.awaited_there(job, own=False) is None:
                    break
            is_alike = not jobs or job.submission.revision == jobs[0].submission.revision
            if is_alike and self.awaited_there(job, own=True) is not None:
                jobs.append(job)
                if len(jobs) >= room:
                    break
        return jobs
