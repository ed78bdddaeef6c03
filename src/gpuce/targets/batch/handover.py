"""Handing ready jobs to the scheduler, exactly once.

Attempts are committed first, under a name that is unique. If the outcome of the submit command is not
known, the name is looked for. Only when it is certainly absent are the attempts voided, so that a
latecomer could not run them, and the jobs handed over anew. A packed sweep's allocations go the same way.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from gpuce.model.allocation import ALLOCATION, Allocation
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import StoredJob, Submission, Wait
from gpuce.model.life import Acknowledged, Ended, NeverStarted, OutOfTouch
from gpuce.system.ownertasks import OwnerTasks
from gpuce.system.slices import in_slices
from gpuce.targets import keepers
from gpuce.targets.batch import batchfolder, taskfiles
from gpuce.targets.batch.attempts import BatchHandle, ScheduledAttempt, pack_of, scheduled
from gpuce.targets.batch.batches import MAX_ARRAY, array_limit, names_for
from gpuce.targets.batch.cluster import Cluster
from gpuce.targets.batch.pacing import Pacing
from gpuce.targets.batch.packs import Packs
from gpuce.targets.target import FoundAttempt, Target

# A scheduler may still act on a request whose sender has given up.
_SETTLE_SECONDS = 3.0
# A scheduler that would not take even one job is left alone for this many of its poll intervals.
_FULL_INTERVALS = 6
# On a shared site, each user may have this part of `max_queued` with the scheduler, whatever the others have.
_ASSURED_PART = 10


class Submitter:
    """Each user's jobs are handed over one batch at a time. `handed` is called when the scheduler has some."""

    def __init__(
        self,
        target: Target[BatchHandle],
        cluster: Cluster,
        packs: Packs,
        handed: Callable[[Submission], None],
    ) -> None:
        self.pacing = Pacing()
        self._target, self._queue = target, target.queue
        self._cluster, self._packs = cluster, packs
        self._handed = handed
        # For the first job of each submission whose client waits, the scheduler's first word: a refusal, or None.
        self._answers: dict[StoredJob, asyncio.Future[str | None]] = {}
        # The submissions that were refused so, and are about to be withdrawn.
        self._refused: set[int] = set()
        self._absent_since: dict[str, float] = {}
        # The first job of each batch that is being handed over, and what is set when that is done.
        self._offering: dict[StoredJob, asyncio.Event] = {}
        self._turns = OwnerTasks(target.site.spawn)
        # How many jobs each user had with the scheduler, when the turns were last dealt.
        self._owned: Counter[int] = Counter()

    async def first_answer(self, first: StoredJob) -> str | None:
        """Its first hand-over may have begun already, since a job can be dispatched as soon as it is stored."""
        if not (first.ready and first.serial == 0) and not (first in self._offering and first.serial == 1):
            return None
        self._answers.setdefault(first, asyncio.get_running_loop().create_future())
        self._queue.wake(self._target.name)
        return await asyncio.shield(self._answers[first])

    async def offers_made(self, uids: Collection[int]) -> None:
        """Returns once these users' hand-overs that are under way are done."""
        for first, done in list(self._offering.items()):
            if first.submission.owner.uid in uids:
                await done.wait()

    def obstacle(self, job: StoredJob) -> Wait | None:
        submission = job.submission
        if submission.id in self._refused:
            return Wait("refused", f"{self._cluster.name} has refused it")
        if job.spec.pack and self._packs.has_enough(submission):
            return self._packs.explain(job)
        return None if self.pacing.room(submission) else self.pacing.why(submission)

    def dispatch(self) -> None:
        heads = [*self._answers, *self._queue.line(self._target, 1)]
        handed = [attempt.job for attempt in scheduled(self._target)]
        self._owned = Counter(job.submission.owner.uid for job in handed)
        jobs = *heads, *(job for job in handed if job.native_id is None)
        for uid in dict.fromkeys([*(job.submission.owner.uid for job in jobs), *self._packs.owners]):
            self._turns.start(uid, self._take_turn, uid, heads)
        if not self._queue.has_unfinished():
            self.pacing = Pacing()

    async def _take_turn(self, uid: int, heads: list[StoredJob]) -> None:
        await self._look_for_unsure(uid)
        if jobs := self._next_allocations(uid) or self._next_batch(uid, heads):
            self._offering[jobs[0]] = asyncio.Event()
            await (self._pack(jobs) if jobs[0].spec.pack else self._hand_over(jobs))
            self._offering.pop(jobs[0]).set()
            self._queue.wake(self._target.name)
            return
        # The others wait in gpuce, so their clients need not.
        for first in list(self._answers):
            if first.submission.owner.uid == uid:
                self._answer(first.submission, None)

    async def find_lost(self, submission: Submission) -> list[FoundAttempt]:
        """A batch's orders are on the disk before it is submitted. If its first is known, so are the rest."""
        folder, found = self._cluster.site.home.submission_folder(submission.id), []
        async for tag, job_id, serial in in_slices(
            await self._cluster.call(batchfolder.first_orders, folder)
        ):
            first = self._owner_of(submission, job_id, serial)
            if first is None or first.serial < serial:
                tasks = await self._cluster.call(batchfolder.read_orders, f"{folder}/{tag}", MAX_ARRAY)
                name = names_for(first, serial)[0] if first else tag
                for task, (job_id, serial) in enumerate(tasks, 1):
                    if job := self._owner_of(submission, job_id, serial):
                        found.append(
                            FoundAttempt(
                                job, serial, BatchHandle(batch=tag, name=name, size=len(tasks), task=task)
                            )
                        )
        return sorted(found, key=lambda one: -one.serial)

    def _owner_of(self, submission: Submission, job_id: int, serial: int) -> StoredJob | None:
        """The job that an order is for. An allocation that the store has lost is in no pack, so it is soon stopped."""
        if job_id != ALLOCATION or not submission.spec.pack:
            return self._queue.job(job_id) if job_id in submission.ids else None
        is_known = serial <= self._queue.allocations.last_serial(submission.id)
        return self._packs.allocation(submission, serial if is_known else serial - 1)

    def room(self, uid: int) -> int:
        """How many more of a user's jobs may be with the scheduler."""
        most: int = self._cluster.settings.max_queued
        assured = math.ceil(most / _ASSURED_PART) if self._cluster.site.home.system else 0
        return max(most - self._owned.total(), assured - self._owned[uid])

    def _next_batch(self, uid: int, heads: list[StoredJob]) -> list[StoredJob]:
        # A client that waits goes before the rest of a long sweep.
        for head in [*self._answers, *heads]:
            if head.submission.owner.uid != uid:
                continue
            if (size := self._room_for(head)) > 0:
                # A command may be on its way to cancel or hold some of those that follow.
                following = self._queue.ready_from(head, size)[1:]
                return [head, *(job for job in following if self._queue.room(job, self._target))]
        return []

    def _next_allocations(self, uid: int) -> list[StoredJob]:
        for lacking in self._packs.lacking(uid):
            if (size := self._room_for(lacking[0])) > 0:
                return list(lacking[:size])
        return []

    def _room_for(self, job: StoredJob) -> int:
        """For how many like it in one batch. The scheduler never sees a packed job."""
        submission = job.submission
        at_scheduler = (
            () if job.spec.pack else (self.room(submission.owner.uid), self.pacing.room(submission))
        )
        return int(min(array_limit(job), self._queue.room(job, self._target), *at_scheduler))

    def _begin(self, jobs: list[StoredJob]) -> list[ScheduledAttempt]:
        name, tag = names_for(jobs[0], jobs[0].serial + 1)
        handle = BatchHandle(batch=tag, name=name, size=len(jobs), task=0)
        if jobs[0].spec.pack:
            handle["pack"] = pack_of(jobs[0].submission)
        return [
            self._queue.begin(job, self._target, handle | {"task": task}) for task, job in enumerate(jobs, 1)
        ]

    async def _pack(self, jobs: list[StoredJob]) -> None:
        """Their orders come before their allocations, which leave if they find none."""
        submission = jobs[0].submission
        self._packs.expect(attempts := self._begin(jobs))
        await self._queue.durable()
        try:
            await keepers.confirm(self._cluster.site.home, submission)
            await self._packs.offer(attempts)
        except GpuceError as error:
            self._in_trouble(attempts, error)
        self._packs.offered(attempts)
        while allocations := self._next_allocations(submission.owner.uid):
            await self._hand_over(allocations)
        self._answer(submission, None)

    async def _hand_over(self, jobs: list[StoredJob]) -> None:
        attempts = self._begin(jobs)
        self._owned[jobs[0].submission.owner.uid] += len(jobs)
        await self._queue.durable()
        remarks: list[str] = []
        try:
            await keepers.confirm(self._cluster.site.home, jobs[0].submission)
            ids = await self._cluster.call_for(jobs[0], batchfolder.submit, self._cluster, jobs, remarks)
            await self._record(attempts, ids, remarks)
        except Refused as error:
            if isinstance(error, batchfolder.Full) and self._wait_for_room(attempts, str(error)):
                return
            self._refuse(attempts, f"{self._cluster.name} refused the job: {error}")
        except GpuceError as error:
            self._in_trouble(attempts, error)
        self._answer(jobs[0].submission, None)

    async def _look_for_unsure(self, uid: int) -> None:
        """Settles a user's attempts that have no native id."""
        batches: dict[str, list[ScheduledAttempt]] = defaultdict(list)
        for attempt in scheduled(self._target):
            if attempt.job.native_id is None and attempt.job.submission.owner.uid == uid:
                batches[attempt.handle["batch"]].append(attempt)
        for tag, attempts in batches.items():
            first = attempts[0]
            if not self.pacing.room(first.job.submission):
                continue
            try:
                tried, ids = await self._cluster.call_for(first.job, self._find, first)
                now = time.monotonic()
                if ids:
                    await self._record(attempts, ids)
                elif not tried or now - self._absent_since.setdefault(tag, now) > _SETTLE_SECONDS:
                    self._absent_since.pop(tag, None)
                    await self._give_up_on(attempts)
            except GpuceError as error:
                self._in_trouble(attempts, error)

    def _find(self, attempt: ScheduledAttempt) -> tuple[bool, list[str] | None]:
        """Whether the scheduler may yet act on a submit command for its batch, and the batch's ids if any."""
        cluster = self._cluster
        folder, timeout = cluster.batch_folder(attempt), cluster.settings.command_timeout
        if cluster.site.home.system:
            # The owner can make the folder look as if nothing had been submitted.
            with suppress(OSError):
                batchfolder.await_submit_command(folder, timeout)
        elif not batchfolder.await_submit_command(folder, timeout):
            return False, None
        return True, cluster.find(attempt)

    async def _give_up_on(self, attempts: list[ScheduledAttempt]) -> None:
        first = attempts[0].job
        await keepers.confirm(self._cluster.site.home, first.submission)
        voided = set(await self._cluster.call_for(first, taskfiles.void, self._cluster, attempts))
        for attempt in attempts:
            if attempt in voided:
                attempt.report(NeverStarted())
            else:
                # It ran, and the scheduler has forgotten it since. Its files will tell how it ended.
                await self._record([attempt], [""] * attempt.handle["size"])

    async def _record(
        self, attempts: list[ScheduledAttempt], ids: list[str], remarks: Sequence[str] = ()
    ) -> None:
        """What the scheduler remarked about a batch is kept with its first job."""
        name = self._cluster.name
        warnings = tuple(f"{name} says: {remark}" for remark in remarks)
        self.pacing.accepted(attempts[0].job.submission, len(attempts))
        async for attempt in in_slices(attempts):
            native_id = ids[attempt.handle["task"] - 1]
            if self._cluster.site.home.system:
                attempt.keep({**attempt.handle, "handed_at": time.time()})
            attempt.report(
                Acknowledged(native_id, f"queued on {name}", warnings=warnings * (attempt is attempts[0]))
            )
        self._handed(attempts[0].job.submission)

    def _wait_for_room(self, attempts: list[ScheduledAttempt], said: str) -> bool:
        """Takes the jobs back, to offer fewer or later. Returns False if their client had better be refused."""
        submission, cluster = attempts[0].job.submission, self._cluster
        # With no other job of the owner's there, the limit may be zero, as for a missing account.
        owned = sum(one.job.submission.owner.uid == submission.owner.uid for one in scheduled(self._target))
        if owned == 1 and self._awaited(submission):
            return False
        reason = f"{cluster.name} takes no more jobs for now: {said}"
        self.pacing.full(submission, len(attempts), reason, _FULL_INTERVALS * cluster.settings.poll_interval)
        for attempt in attempts:
            attempt.report(NeverStarted())
        return True

    def _refuse(self, attempts: list[ScheduledAttempt], message: str) -> None:
        submission = attempts[0].job.submission
        if withdrawn := bool(self._awaited(submission)):
            self._refused.add(submission.id)
            if isinstance(attempts[0].job, Allocation):
                self._packs.withdraw(submission)
        for attempt in attempts:
            attempt.report(NeverStarted() if withdrawn else Ended({"cause": "refused", "message": message}))
        self._answer(submission, message)

    def _in_trouble(self, attempts: list[ScheduledAttempt], error: GpuceError) -> None:
        reason = f"cannot hand it to {self._cluster.name} yet: {error}"
        self.pacing.unreachable(attempts[0].job.submission, reason)
        for attempt in attempts:
            attempt.report(OutOfTouch(reason))

    def _awaited(self, submission: Submission) -> StoredJob | None:
        return next((first for first in self._answers if first.submission.id == submission.id), None)

    def _answer(self, submission: Submission, refusal: str | None) -> None:
        if first := self._awaited(submission):
            self._answers.pop(first).set_result(refusal)
