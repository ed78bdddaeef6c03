"""A batch target's packed sweeps: giving them jobs, which allocations they lack, and why their jobs wait."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from itertools import groupby

from gpuce.model.allocation import Allocation
from gpuce.model.errors import Refused
from gpuce.model.job import StoredJob, Submission, Wait
from gpuce.model.life import NeverStarted, Phase, Queued
from gpuce.model.units import counted, format_duration
from gpuce.system.slices import in_slices
from gpuce.targets.batch import packfiles, packing, taskfiles
from gpuce.targets.batch.attempts import (
    BatchHandle,
    ScheduledAttempt,
    allowed_time,
    is_packed,
    pack_of,
    terms_of,
)
from gpuce.targets.batch.batches import MAX_ARRAY
from gpuce.targets.batch.cluster import Cluster
from gpuce.targets.batch.packedsweep import PackedSweep, WithFiles, is_with_scheduler
from gpuce.targets.target import Target


class Packs:
    def __init__(self, target: Target[BatchHandle], cluster: Cluster, with_files: WithFiles) -> None:
        self._target, self._queue, self._cluster, self._with_files = target, target.queue, cluster, with_files
        # By their owner's uid, and their submission's id.
        self._sweeps: dict[int, dict[int, PackedSweep]] = {}

    @property
    def owners(self) -> list[int]:
        return list(self._sweeps)

    def of(self, submission: Submission) -> PackedSweep:
        own = self._sweeps.setdefault(submission.owner.uid, {})
        if submission.id not in own:
            own[submission.id] = PackedSweep(submission.id, self._target, self._cluster, self._with_files)
        return own[submission.id]

    async def follow(self, uid: int) -> None:
        own = self._sweeps.get(uid, {})
        for first_id, sweep in list(own.items()):
            await sweep.follow()
            if sweep.is_over:
                del own[first_id]
        if not own:
            self._sweeps.pop(uid, None)

    def has_enough(self, submission: Submission) -> bool:
        """Whether so many of its jobs can be taken that the rest may wait with no attempt."""
        sweep = self._if_known(submission)
        return sweep is not None and len(sweep.waiting.get(pack_of(submission), ())) >= MAX_ARRAY

    def recover(self, attempt: ScheduledAttempt) -> None:
        """For an allocation too, whose sweep may have no attempt left."""
        sweep = self.of(attempt.job.submission)
        if is_packed(attempt):
            sweep.attempts.append(attempt)
            sweep.noted.add(attempt)

    def expect(self, attempts: Sequence[ScheduledAttempt]) -> None:
        """They have just been opened, and are about to be offered."""
        sweep = self.of(attempts[0].job.submission)
        sweep.attempts += attempts
        sweep.offering.update(attempts)

    async def offer(self, attempts: list[ScheduledAttempt]) -> None:
        jobs = [attempt.job for attempt in attempts]
        is_last = not self._queue.ready_from(jobs[-1], 1)
        batches = {one.handle["batch"] for one in self.of(jobs[0].submission).attempts if one.life}
        await self._cluster.call_for(jobs[0], packfiles.offer, self._cluster, jobs, is_last, batches)
        async for attempt in in_slices(attempts):
            attempt.report(Queued(f"waiting for an allocation on {self._cluster.name}"))

    def offered(self, attempts: Sequence[ScheduledAttempt]) -> None:
        """With or without success."""
        sweep = self.of(attempts[0].job.submission)
        sweep.offering.difference_update(attempts)
        sweep.noted.update(one for one in attempts if one.life and one.life.phase is Phase.OFFERED)
        sweep.recount()

    def withdraw(self, submission: Submission) -> None:
        """Its first allocations were refused, so none can have taken a job."""
        for attempt in (sweep := self.of(submission)).attempts:
            attempt.report(NeverStarted())
        sweep.recount()

    @staticmethod
    def allocation(submission: Submission, serial: int, pack: str = "") -> Allocation:
        return Allocation.after(serial, submission, terms_of(submission)["pack"]["time"], pack)

    def lacking(self, uid: int) -> Iterator[list[Allocation]]:
        """For each of the user's packs, the allocations that it could use. They have not been opened."""
        for sweep in list(self._sweeps.get(uid, {}).values()):
            for pack, waiting in sweep.waiting.items():
                job = waiting[0].job
                count = min(self._room(job.submission), len(waiting) - len(sweep.free(pack)))
                if count > 0 and sweep.may_ask_for(pack):
                    yield self._next(job, pack, count)

    def explain(self, job: StoredJob) -> Wait:
        name, sweep = self._cluster.name, self._if_known(job.submission)
        attempt = self._target.attempts.get(job.id)
        pack = attempt.handle.get("pack", "") if attempt else pack_of(job.submission)
        own = [one for one in self._at_scheduler(job.submission) if one.native_id is not None]
        if running := sum(self.of(one.submission).has_started(one) for one in own):
            return Wait("queued", f"waiting for its turn in {counted(running, 'allocation')} on {name}")
        if own:
            return Wait(
                "queued", f"its allocation {own[0].native_id} is {own[0].reason or f'queued on {name}'}"
            )
        if sweep and (left := sweep.setbacks[pack].pause_ends - time.monotonic()) > 0:
            why = (sweep.setbacks[pack].fault or {}).get(
                "message"
            ) or "its allocations ended before they took a job"
            return Wait(
                "backoff", f"{why}; gpuce asks {name} again in {format_duration(max(round(left), 1))}"
            )
        return self._queue.explain(self._next(job, pack, 1)[0]) or Wait(
            "starting", f"about to be handed to {name}"
        )

    async def take_back(self, attempts: Sequence[ScheduledAttempt]) -> list[ScheduledAttempt]:
        barred = []
        for _, group in groupby(attempts, lambda attempt: attempt.job.submission.id):
            some = list(group)
            barred += await self.of(some[0].job.submission).take_back(some)
        return barred

    async def change_time_limit(self, attempts: Sequence[ScheduledAttempt], seconds: float) -> None:
        for attempt in attempts:
            self._check_room(attempt, seconds)
        if attempts:
            await self._with_files(attempts[0].job, taskfiles.tell_limit, attempts, seconds)

    def _check_room(self, attempt: ScheduledAttempt, seconds: float) -> None:
        job = attempt.job
        allocation, started_at = self.of(job.submission).allocation_of(attempt), self._started_at(job)
        if job.spec.time is None or allocation is None:
            raise Refused(
                f"job {job.id} runs for as long as its allocation does, so it cannot be given a --time"
            )
        room = self._started_at(allocation) + (allowed_time(allocation) or 0) - started_at
        if seconds > max(room, job.spec.time):
            raise Refused(
                f"the allocation of job {job.id} has room for a --time of {format_duration(int(room))}"
            )

    def _started_at(self, job: StoredJob) -> float:
        return self._queue.receipt(job).get("started_at") or time.time()

    def _if_known(self, submission: Submission) -> PackedSweep | None:
        return self._sweeps.get(submission.owner.uid, {}).get(submission.id)

    def _room(self, submission: Submission) -> int:
        """Each target has its own `--pack`, and all share the sweep's `--max-running`."""
        every = filter(is_with_scheduler, self._queue.allocations.of(submission.id))
        elsewhere, spec = sum(one.spec.target != self._target.name for one in every), submission.spec
        return packing.most_at_once(spec, elsewhere) - len(self._at_scheduler(submission))

    def _at_scheduler(self, submission: Submission) -> list[Allocation]:
        """Those that count towards its `--pack`. Another queue hands a long sweep over as several submissions."""
        sweeps = self._sweeps.get(submission.owner.uid, {}).values()
        every = (one for sweep in sweeps for one in sweep.allocations if is_with_scheduler(one))
        return [one for one in every if _whole(one.submission) == _whole(submission)]

    def _next(self, job: StoredJob, pack: str, count: int) -> list[Allocation]:
        last = self._queue.allocations.last_serial(job.submission.id)
        return [self.allocation(job.submission, last + place, pack) for place in range(count)]


def _whole(submission: Submission) -> object:
    return (submission.origin.submission, submission.spec.cwd) if submission.origin else submission.id
