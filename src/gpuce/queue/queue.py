"""The queue: it offers jobs to their targets, and passes events between attempts and targets."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from gpuce.devices.vendor import mask_variables
from gpuce.home import Home
from gpuce.model.allocation import Allocation
from gpuce.model.attempt import Receipt
from gpuce.model.errors import Refused
from gpuce.model.job import Awaited, StoredJob, Submission, Wait
from gpuce.model.life import Cancel, Ended, Event, Granted, Life, NeverStarted, Recall, Report, Tick, Timing
from gpuce.model.states import FINAL, UNFINISHED, State
from gpuce.model.units import counted
from gpuce.queue.admission import Admission
from gpuce.queue.changes import Changes
from gpuce.queue.cleaning import Cleaner
from gpuce.queue.dependencies import Prerequisites
from gpuce.queue.diskguard import DiskGuard
from gpuce.queue.fairshare import FairShare
from gpuce.queue.intake import Intake
from gpuce.queue.ledger import Ledger
from gpuce.queue.life import GiveUp, TellToStop, is_at_rest
from gpuce.queue.load import held_by
from gpuce.queue.notices import Notices
from gpuce.queue.reruns import LONGEST_PAUSE
from gpuce.queue.routing import Router
from gpuce.queue.targets import Targets
from gpuce.settings import Settings
from gpuce.store.opennotes import OpenNote
from gpuce.store.store import Store
from gpuce.store.values import StoredValue
from gpuce.system.reserve import DiskReserve
from gpuce.system.slices import in_slices
from gpuce.targets.target import FoundAttempt, OpenAttempt, PlannedDrain, Site, Target

log = logging.getLogger(__name__)

H = TypeVar("H")

_TICK_SECONDS = 1.0


class Queue:
    """Its targets see it as a `QueueLink`, which describes those methods. Nothing is started before `start`."""

    def __init__(
        self,
        home: Home,
        store: Store,
        reserve: DiskReserve,
        spawn: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        masks = mask_variables()
        environ = {name: value for name, value in os.environ.items() if name not in masks}
        self.store = store
        self.site = Site(home, self, reserve, Settings(), environ, store.drains.get(), spawn)
        self.site.planned_drains = {
            name: PlannedDrain(*plan) for name, plan in store.planned_drains.get().items()
        }
        self.targets = Targets(self.site, self._take_on)
        self.ledger: Ledger = Ledger(store, self.targets.kind_of, home.system)
        self.allocations = self.ledger.allocations
        self._arriving = arriving = set[int]()
        self.prerequisites = Prerequisites(store, self.ledger, arriving)
        self.fair_share = FairShare(self.site, store, self.ledger, self._weigh)
        self.disk = DiskGuard(self.site, self.ledger)
        self.admission = Admission(
            self.site, store, self.ledger, self.prerequisites, arriving, self.fair_share, self.disk
        )
        # Before the cleaner, which must not delete the variables that a notice needs.
        self.notices = Notices(store, self.ledger)
        self.cleaner = Cleaner(self.site, store, self.ledger, arriving, self.notices, self.targets)
        self.intake = Intake(self.site, store, self.prerequisites, arriving)
        self.changes = Changes()
        store.jobs.on_change = self.changes.note
        self.router = Router(self)
        self._started = asyncio.Event()
        self._woken: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._watchers: dict[int, set[asyncio.Event]] = defaultdict(set)
        self.ledger.listeners.append(self._changed)
        self.allocations.listeners.append(self._settled)

    def start(self) -> None:
        self.targets.get("local")
        self._started.set()
        for work in self._keep_time(), self._watch_the_disk(), self.prerequisites.run(), self.cleaner.run():
            self.site.spawn(work)
        self.site.spawn(self.router.run())

    def explain(self, job: StoredJob) -> Wait | None:
        """Worked out on demand, since storing it would cost a write for every waiting job at every change."""
        if not job.waits_here:
            return None
        try:
            target = self.targets.get(job.spec.target)
            return target.explain(job) if job.life else self.admission.explain(job, target)
        except Refused as error:
            return Wait("settings", str(error))

    async def ending_of(self, job: StoredJob) -> None:
        """Returns once the job is in a final state."""
        if job.state not in FINAL:
            self._watchers[job.id].add(ended := asyncio.Event())
            try:
                await ended.wait()
            finally:
                self._watchers[job.id].discard(ended)
                if not self._watchers[job.id]:
                    del self._watchers[job.id]

    def drain(self, name: str, reason: str | None, at: float | None = None) -> None:
        """At once, unless a time is given. Without a reason, puts a target or a device back into service."""
        self.site.planned_drains.pop(name, None)
        if reason is None:
            self.site.drains.pop(name, None)
        elif at is None:
            self.site.drains[name] = reason
        else:
            self.site.planned_drains[name] = PlannedDrain(at, reason)
        self.store.planned_drains.set({**self.site.planned_drains})
        self.store.drains.set(self.site.drains)
        self.wake_all()

    def adopt(self, found: FoundAttempt, target: Target[Any]) -> None:
        """An older attempt that the store has as open has ended in a way that nothing records any more."""
        if found.job.life is not None:
            self.report(found.job, NeverStarted())
        life = replace(_new_life(found.job, target, found.handle), from_files=True)
        if isinstance(found.job, Allocation):
            self.allocations.begin(found.job, life)
            self.follow(found.job, target)
        elif found.job.state not in FINAL:
            self.ledger.reopen(found.job, life, found.serial)
            self.follow(found.job, target)

    def adopt_as_noted(self, job: StoredJob, note: OpenNote) -> None:
        """The same for an attempt that the daemon had noted, which counts as if it had never been lost."""
        target = self.targets.get(note.life.target)
        if job.life is not None:
            self.report(job, NeverStarted())
        self.ledger.reopen_as_noted(job, note)
        self.follow(job, target)

    def follow(self, job: StoredJob, target: Target[Any]) -> None:
        """For an open attempt that this daemon did not open."""
        target.recover(self._hold_of(job, target))

    async def take_in(self, submission: Submission, other: Store) -> None:
        """From the store of a host that has gone. One at a time."""
        self._arriving.add(submission.id)
        self.store.taking_over.set(submission.id)
        targets = {name: self.targets.get(name) for name in submission.targets}
        async for _ in in_slices(self.ledger.take_in(submission, other)):
            pass
        self.store.submissions.set_whole(submission.id, True)
        self.store.taking_over.set(None)
        self._arriving.remove(submission.id)
        for job in self._all_open():
            if job.submission.id == submission.id:
                self.follow(job, targets[job.spec.target])
        self.prerequisites.unblock_if_free(submission.id)
        self.router.watch(submission)
        self.wake_all()

    def revise(self, job: StoredJob, revised: Submission) -> None:
        self.ledger.revise(job, revised)
        if (target := self.targets.if_made(job.spec.target)) and (attempt := target.attempts.get(job.id)):
            target.revised(attempt)

    async def take_back(self, target: Target[Any], attempts: Sequence[OpenAttempt[Any]]) -> None:
        """Closes those that the target can be sure have not started. Keep their jobs back from admission first."""
        async for attempt in in_slices(attempts):
            if attempt.life is not None:
                self._apply(attempt.job, Recall())
        await self.durable()
        taken = set(await target.take_back(attempts))
        async for attempt in in_slices(attempts):
            if attempt.life is not None:
                self._apply(attempt.job, NeverStarted() if attempt in taken else Recall(wanted=False))

    def renew_recall(self, job: StoredJob) -> None:
        """A `take_back` that failed may yet take effect, and must not undo a hold or release that came after it."""
        if job.life is not None and job.life.recall:
            self._apply(job, Recall(wanted=False))
            self._apply(job, Recall())

    def wake_all(self) -> None:
        for woken in self._woken.values():
            woken.set()

    # For targets.

    def line(self, target: Target[Any], depth: int) -> list[StoredJob]:
        return self.admission.line(target, depth)

    def room(self, job: StoredJob, target: Target[Any]) -> float:
        return self.admission.room(job, target)

    def is_free(self, job: StoredJob, target: Target[Any]) -> bool:
        return self.admission.is_free(job, target) and self.store.jobs.is_stored(job)

    def ready_from(self, job: StoredJob, limit: int) -> list[StoredJob]:
        return self.store.jobs.ready_from(job, limit)

    def begin(self, job: StoredJob, target: Target[H], handle: H) -> OpenAttempt[H]:
        assert job.ready or (job.unoffered and target.is_a_queue)
        if isinstance(job, Allocation):
            self.allocations.begin(job, _new_life(job, target, handle))
        else:
            self.ledger.begin(job, _new_life(job, target, handle), job.serial + 1)
        return self._hold_of(job, target)

    def go_on(self, attempt: OpenAttempt[H], receipt: Receipt, handle: H) -> OpenAttempt[H]:
        job, life = attempt.job, attempt.life
        assert life is not None
        self._apply(job, Ended(receipt, again=True))
        following = self.begin(job, self.targets.get(life.target), handle)
        if life.stop is not None:
            self.cancel(job, life.stop.reason)
        return following

    def blocked(self, target: Target[Any]) -> Iterator[Iterator[StoredJob | None]]:
        store = self.store
        for first_id in store.dependencies.submissions():
            submission = store.tallies.any([State.WAITING], first_id) and store.submissions.outline(first_id)
            jobs = self.unfinished(submission) if submission and target.name in submission.targets else ()
            yield (job if job.blocked and job.spec.target == target.name else None for job in jobs)

    def unfinished(self, submission: Submission) -> Iterator[StoredJob]:
        return self.store.jobs.unfinished(submission.ids)

    def awaited(self, job: StoredJob, own: bool) -> Iterator[Awaited]:
        return self.prerequisites.awaited(job, own)

    def why_blocked(self, job: StoredJob) -> Wait:
        return self.prerequisites.explain(job)

    def report(self, job: StoredJob, report: Report) -> None:
        if not isinstance(job, Allocation) and self.router.takes_elsewhere(job, report):
            return
        more = isinstance(report, Granted) and report.gpus > held_by(job)["gpus"]
        self._apply(job, report)
        if more and self.admission.is_over_limit(job):
            gpus = counted(held_by(job)["gpus"], "GPU")
            self.cancel(job, f"it was given {gpus}, which takes its owner or VO past the site's limit")

    def cancel(self, job: StoredJob, reason: str) -> None:
        if job.life is not None:
            self._apply(job, Cancel(reason))
        elif job.state not in FINAL:
            self.ledger.cancel(job, reason)

    def job(self, job_id: int) -> StoredJob | None:
        return self.store.jobs.get(job_id)

    def receipt(self, job: StoredJob) -> Receipt:
        if isinstance(job, Allocation):
            return job.receipt
        return self.store.history.receipts_by_serial(job).get(job.serial, {})

    def has_unfinished(self) -> bool:
        return bool(self.ledger.open or self.allocations or self.notices) or self.store.tallies.any(
            UNFINISHED
        )

    def wake(self, target: str) -> None:
        self._woken[target].set()

    def after_commit(self, action: Callable[[], object]) -> None:
        self.store.database.after_commit(action)

    async def durable(self) -> None:
        await self.store.database.durable()

    def recall(self, name: str) -> str | None:
        return StoredValue[str | None](self.store.database, name, None).get()

    def remember(self, name: str, value: str | None) -> None:
        StoredValue[str | None](self.store.database, name, None).set(value)

    def _apply(self, job: StoredJob, event: Event) -> None:
        assert job.life is not None
        if isinstance(job, Allocation):
            if (its := self.targets.if_made(job.life.target)) and (held := its.allocations.get(job.token)):
                _instruct(its, held, self.allocations.apply(job, event, its.timing(job)))
            return
        # A target that the settings no longer describe follows nothing, but a cancel is still recorded.
        # Nor is one told of a job that is still being copied from another host.
        target = self.targets.if_made(job.life.target) if job.submission.id not in self._arriving else None
        if isinstance(event, Ended | NeverStarted) and target is not None:
            self.fair_share.charge(job, event.receipt.get("seconds") if isinstance(event, Ended) else 0)
            del target.attempts[job.id]
            # A limit on a user's GPUs counts them on all targets together.
            self.wake_all()
        instructions = self.ledger.apply(job, event, target.timing(job) if target else Timing())
        if target is not None and (attempt := target.attempts.get(job.id)):
            _instruct(target, attempt, instructions)
        if job.life is None and job.blocked:
            self.prerequisites.review(job)

    def _hold_of(self, job: StoredJob, target: Target[H]) -> OpenAttempt[H]:
        attempt = OpenAttempt[H](job, self.site)
        if isinstance(job, Allocation):
            target.allocations[job.token] = attempt
        else:
            target.attempts[job.id] = attempt
        return attempt

    def _all_open(self) -> list[StoredJob]:
        return [*self.allocations, *self.ledger.open.values()]

    def _settled(self, allocation: Allocation) -> None:
        del self.targets.get(allocation.spec.target).allocations[allocation.token]
        self.wake_all()

    def _weigh(self, job: StoredJob) -> float:
        target = self.targets.if_made(job.spec.target)
        return target.weigh(job) if target else 0

    def _changed(self, job: StoredJob) -> None:
        if job.life is None:
            self.wake(job.spec.target)
        if job.state in FINAL:
            for ended in self._watchers.get(job.id, ()):
                ended.set()
            if target := self.targets.if_made(job.spec.target):
                target.ended(job)

    def _take_on(self, target: Target[Any]) -> None:
        for job in self._all_open():
            if job.life is not None and job.life.target == target.name:
                self.follow(job, target)
        self.site.spawn(self._keep_offering(target))

    async def _keep_offering(self, target: Target[Any]) -> None:
        await self._started.wait()
        woken = self._woken[target.name]
        while True:
            woken.clear()
            await target.dispatch()
            # Even if it has woken itself, others get a turn first.
            await (asyncio.sleep(0) if woken.is_set() else woken.wait())

    async def _keep_time(self) -> None:
        while True:
            async for job in in_slices(self._all_open()):
                if job.life is not None and not is_at_rest(job.life):
                    self._apply(job, Tick())
            while due := self.store.jobs.due(time.time(), time.time() + LONGEST_PAUSE):
                async for job in in_slices(due):
                    if job.due_at and self.store.jobs.is_stored(job):
                        self.ledger.end_pause(job)
            for name, plan in list(self.site.planned_drains.items()):
                if plan.at <= time.time():
                    self.drain(name, plan.reason)
            self.fair_share.charge_outsiders()
            self.wake_all()
            await asyncio.sleep(_TICK_SECONDS)

    async def _watch_the_disk(self) -> None:
        while True:
            if self.site.home.system:
                await self.disk.look()
            await asyncio.to_thread(self.site.reserve.check)
            await asyncio.sleep(_TICK_SECONDS)


def _new_life(job: StoredJob, target: Target[Any], handle: object) -> Life:
    return Life(target=target.name, handle=handle, opened_at=time.time(), packed=target.packs(job))


def _instruct(target: Target[H], attempt: OpenAttempt[H], instructions: list[TellToStop | GiveUp]) -> None:
    for instruction in instructions:
        if isinstance(instruction, TellToStop):
            target.stop(attempt, instruction.force)
        else:
            target.give_up(attempt)
