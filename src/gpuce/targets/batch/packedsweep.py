"""One packed sweep: its attempts that wait for an allocation or run in one, and its allocations.

An allocation is followed through its scheduler, like any batch job. The attempts are known only by their files.
"""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from math import inf
from typing import Any, cast

from gpuce.model.allocation import Allocation
from gpuce.model.attempt import Receipt
from gpuce.model.errors import GpuceError
from gpuce.model.life import (
    Acknowledged,
    Ended,
    Held,
    Missing,
    NeverStarted,
    Phase,
    Running,
    Started,
    Suspended,
)
from gpuce.model.states import UNSTARTED, State
from gpuce.shepherd.packer import may_be_schedulers_doing
from gpuce.system.slices import in_slices
from gpuce.targets import workspaces
from gpuce.targets.batch import packfiles, packing, taskfiles
from gpuce.targets.batch.attempts import BatchHandle, ScheduledAttempt
from gpuce.targets.batch.cluster import Cluster
from gpuce.targets.batch.packfiles import Sight
from gpuce.targets.batch.packing import Setbacks
from gpuce.targets.target import Target

log = logging.getLogger(__name__)

# Runs work on a job's files, as its owner.
WithFiles = Callable[..., Awaitable[Any]]

# Shepherds' notes are only hints, so all marks are read after this many poll intervals.
_INTERVALS_BETWEEN_SEARCHES = 6
# An allocation keeps its place in the scheduler's queue for this long, in case a job is about to be tried again.
_SURPLUS_SECONDS = 1.0
_NOT_NEEDED, _HAS_STUCK_JOB = "no job is left for it", "its job did not stop when it was asked to"


class PackedSweep:
    """Its part on one target. None of it need survive the daemon."""

    def __init__(
        self, first_id: int, target: Target[BatchHandle], cluster: Cluster, with_files: WithFiles
    ) -> None:
        self._first_id, self._target, self._cluster, self._with_files = first_id, target, cluster, with_files
        self._ledger = target.queue.allocations
        self.attempts: list[ScheduledAttempt] = []
        # Those that any allocation may take, by pack, as of the last look.
        self.waiting: dict[str, list[ScheduledAttempt]] = {}
        self.setbacks: dict[str, Setbacks] = defaultdict(Setbacks)
        # Those whose orders are being written.
        self.offering: set[ScheduledAttempt] = set()
        # Those whose files the next round is to read, and those to stop, with whether by force.
        self.noted: set[ScheduledAttempt] = set()
        self.to_stop: dict[ScheduledAttempt, bool] = {}
        # The serial of the allocation that has taken each. None if its mark does not say.
        self._takers: dict[ScheduledAttempt, int | None] = {}
        # The allocations that have taken a job, and those that the site or gpuce has stopped, with the reason.
        self._in_use: set[int] = set()
        self._stopped: dict[int, str] = {}
        self._searched_at, self._surplus_since = -inf, inf

    @property
    def allocations(self) -> list[Allocation]:
        return [one for one in self._ledger.of(self._first_id) if one.spec.target == self._target.name]

    @property
    def is_over(self) -> bool:
        return not (self.attempts or self.allocations)

    def free(self, pack: str) -> list[Allocation]:
        """The pack's allocations that will take a job, and are not known to have one."""
        busy = set(self._takers.values())
        live = (one for one in self.allocations if is_with_scheduler(one) and not one.cancelling)
        return [one for one in live if one.pack == pack and one.serial not in busy]

    def may_ask_for(self, pack: str) -> bool:
        """Whether the pack's earlier allocations leave hope for another now."""
        own, setbacks = [one for one in self.allocations if one.pack == pack], self.setbacks[pack]
        # How one has ended counts only once it has been settled.
        if any(one.life is None and one.receipt for one in own) or time.monotonic() < setbacks.pause_ends:
            return False
        return not setbacks.is_hopeless or any(map(self._has_taken_a_job, own))

    def has_started(self, allocation: Allocation) -> bool:
        """Its jobs' files show that before its scheduler does."""
        return allocation.state not in UNSTARTED or self._has_taken_a_job(allocation)

    def allocation_of(self, attempt: ScheduledAttempt) -> Allocation | None:
        serial = self._takers.get(attempt)
        return next((one for one in self.allocations if one.serial == serial), None)

    def is_needed_after_all(self, allocation: Allocation) -> bool:
        """One that is being stopped for want of jobs may have taken one at the last moment."""
        stop = allocation.life.stop if allocation.life else None
        if stop is None or stop.reason != _NOT_NEEDED:
            return False
        # A mark that was made on a full disk names no allocation, so it may be any that has started.
        own = {allocation.serial, None} if self.has_started(allocation) else {allocation.serial}
        inside = (one.life for one, serial in self._takers.items() if serial in own)
        return any(life is not None and life.stop is None for life in inside)

    def recount(self) -> None:
        self.attempts = [one for one in self.attempts if one.life is not None]
        self._takers = {one: serial for one, serial in self._takers.items() if one.life is not None}
        waiting = defaultdict(list)
        for one in self.attempts:
            life = one.life
            if life and life.phase is Phase.QUEUED and life.stop is None and one not in self.noted:
                waiting[one.handle.get("pack", "")].append(one)
        self.waiting = dict(waiting)

    async def take_back(self, attempts: Sequence[ScheduledAttempt]) -> list[ScheduledAttempt]:
        """Returns those that no allocation had taken, and that now none can. They are still open."""
        sights = await self._look(attempts, set(attempts))
        # An allocation may have ended meanwhile, so only a round can tell what has become of the others.
        async for sight in in_slices(sight for sight in sights if not sight.taker.void):
            sight.attempt.report(Running())
        self.noted.update(attempts)
        self.recount()
        return [sight.attempt for sight in sights if sight.taker.void]

    async def follow(self) -> None:
        """One round. No allocation ends during it, since its owner's follower sees to both."""
        ended = [one for one in self.allocations if one.life is None]
        patience = _INTERVALS_BETWEEN_SEARCHES * self._cluster.settings.poll_interval
        due, self.noted = self.noted, set()
        stops = {one: self.to_stop.pop(one) for one in self.to_stop.keys() - self.offering}
        if ended or time.monotonic() > self._searched_at + patience:
            self._searched_at, due = time.monotonic(), set(self.attempts)
        if due or stops:
            try:
                await self._bar_further_jobs(ended)
                await self._read(sorted({*due, *stops} - self.offering, key=lambda one: one.job.id), stops)
            except GpuceError as error:
                log.warning("cannot read the files of jobs on %s: %s", self._cluster.name, error)
                self._searched_at = -inf
                if not self._cluster.site.home.system:
                    return
                # On a shared site, an owner whose files hang must still have their allocations stopped and charged.
                await self._give_up_unread(stops)
            self.recount()
        for allocation in ended:
            self._settle(allocation)
        self._steer([attempt for attempt, force in stops.items() if force and attempt.life is not None])
        await self._fail_hopeless()

    async def _bar_further_jobs(self, ended: Sequence[Allocation]) -> None:
        """A node that its scheduler has given up may still reach the state folder."""
        if cut_off := [one for one in ended if one.receipt.get("cause") in ("node_failure", "lost")]:
            held = [self._target.allocations[one.token] for one in cut_off]
            await self._with_files(cut_off[0], taskfiles.ask_to_stop, held)

    async def _read(self, attempts: Sequence[ScheduledAttempt], stops: Collection[ScheduledAttempt]) -> None:
        lives = {one: one.life for one in attempts if one.life is not None}
        # The orders of one that is still only offered may never have been written, so it is offered anew.
        to_bar = {one for one, life in lives.items() if life.phase is Phase.OFFERED or one in stops}
        await self._interpret(await self._look(list(lives), to_bar))

    async def _look(
        self, attempts: Sequence[ScheduledAttempt], to_bar: Collection[ScheduledAttempt]
    ) -> list[Sight]:
        if not attempts:
            return []
        found = await self._with_files(attempts[0].job, packfiles.look, self._cluster, attempts, to_bar)
        return cast(list[Sight], found)

    async def _give_up_unread(self, stops: Collection[ScheduledAttempt]) -> None:
        """With no mark to keep these from running, no allocation may be left, nor a job that calls for one."""
        if not stops:
            return
        for allocation in self.allocations:
            if allocation.life is not None:
                self._target.queue.cancel(allocation, _NOT_NEEDED)
        all_stop = all(one.life.stop for one in self.attempts if one.life)
        if all_stop and not any(one.life for one in self.allocations):
            async for attempt in in_slices(self.attempts):
                attempt.report(Ended({"cause": "cancelled", "message": "its files do not answer"}))

    async def _interpret(self, sights: Sequence[Sight]) -> None:
        allocations = {one.serial: one for one in self.allocations}
        last_serial = self._ledger.last_serial(self._first_id)
        any_runs = any(one.life for one in allocations.values())
        async for attempt, taker, receipt, was_void in in_slices(sights):
            if (life := attempt.life) is None:
                continue
            if taker.void:
                is_foreseen = (
                    life.stop or life.recall or (life.phase is Phase.OFFERED and not life.from_files)
                )
                if was_void and not is_foreseen:
                    # A store from a backup does not know of a cancel, so the job must not start by itself.
                    attempt.report(Held("held, since it may have been cancelled"))
                attempt.report(NeverStarted())
                continue
            # Its owner may have changed its mark since.
            serial = self._takers[attempt] = self._takers.get(attempt) or taker.allocation
            allocation = allocations.get(serial or 0)
            self._note_taking(attempt, allocation)
            is_known = serial is not None and serial <= last_serial
            is_left = (allocation is None or allocation.life is None) if is_known else life.clocks.given_up
            finished = receipt.get("ended_at") is not None
            if finished and (life.stop is not None or not may_be_schedulers_doing(receipt)):
                self._end(attempt, allocation, receipt)
            elif is_left:
                receipt = await self._left_behind(attempt, receipt)
                why = allocation.receipt if allocation else {}
                self._end(attempt, allocation, packing.ending_inside(receipt, why, self._cluster.name))
            else:
                is_news = receipt and not finished and life.phase not in (Phase.RUNNING, Phase.SUSPENDED)
                attempt.report(Started(receipt) if is_news else Running())
                if not (is_known or any_runs):
                    attempt.report(Missing())

    def _note_taking(self, attempt: ScheduledAttempt, allocation: Allocation | None) -> None:
        if allocation is None:
            return
        if allocation.native_id and attempt.job.native_id is None:
            attempt.report(
                Acknowledged(allocation.native_id, f"taken by an allocation on {self._cluster.name}")
            )
        if not self._has_taken_a_job(allocation):
            self._in_use.add(allocation.serial)
            self.setbacks.pop(allocation.pack, None)

    def _has_taken_a_job(self, allocation: Allocation) -> bool:
        return bool(allocation.contents.jobs) or allocation.serial in self._in_use

    async def _left_behind(self, attempt: ScheduledAttempt, receipt: Receipt) -> Receipt:
        """All that is known of an attempt whose shepherd has gone."""
        job, now = attempt.job, time.time()
        receipt = receipt or self._target.queue.receipt(job)
        if receipt and "ended_at" not in receipt and job.spec.snapshot:
            home = self._cluster.site.home
            receipt = await self._with_files(job, workspaces.after_lost_shepherd, job, home, receipt)
        # Its program may have begun, however little it has left.
        return {"started_at": now, "seconds": 0, **receipt}

    def _end(self, attempt: ScheduledAttempt, allocation: Allocation | None, receipt: Receipt) -> None:
        if attempt.life is not None and allocation is not None:
            self._ledger.count(allocation, attempt.job, receipt)
        attempt.report(Ended(receipt))

    def _settle(self, allocation: Allocation) -> None:
        batch = self._target.allocations[allocation.token].handle["batch"]
        stopped = self._stopped.pop(allocation.serial, None)
        was_accepted = bool(allocation.receipt)
        if self._has_taken_a_job(allocation):
            # Whatever kept others from starting beside it, one may start in its place.
            self.setbacks.pop(allocation.pack, None)
        elif was_accepted and allocation.pack in self.waiting and stopped != _NOT_NEEDED:
            before = self.setbacks[allocation.pack]
            self.setbacks[allocation.pack] = before.after(
                allocation, batch, time.monotonic(), stopped is not None
            )
        self._in_use.discard(allocation.serial)
        self._ledger.settle(allocation)

    def _steer(self, forced: Sequence[ScheduledAttempt]) -> None:
        """Stops the allocations that are not needed, and those whose jobs have not stopped when they were asked to."""
        allocations, queue = self.allocations, self._target.queue
        packs = {one.pack for one in allocations}
        surplus = [
            one for pack in packs for one in packing.surplus(self.free(pack), len(self.waiting.get(pack, ())))
        ]
        self._surplus_since = min(self._surplus_since, time.monotonic()) if surplus else inf
        unwanted = surplus if time.monotonic() > self._surplus_since + _SURPLUS_SECONDS else []
        for reason, some in (_HAS_STUCK_JOB, map(self.allocation_of, forced)), (_NOT_NEEDED, unwanted):
            for allocation in some:
                if allocation is not None and allocation.life is not None:
                    queue.cancel(allocation, reason)
        self._stopped |= {
            one.serial: one.life.stop.reason for one in allocations if one.life and one.life.stop
        }
        suspended = {one.serial for one in allocations if one.state is State.SUSPENDED}
        for attempt, serial in self._takers.items():
            if (serial in suspended) != (attempt.job.state is State.SUSPENDED):
                attempt.report(Suspended() if serial in suspended else Running())

    async def _fail_hopeless(self) -> None:
        for pack, setbacks in list(self.setbacks.items()):
            if setbacks.is_hopeless and not any(one.pack == pack for one in self.allocations):
                del self.setbacks[pack]
                try:
                    barred = await self.take_back(self.waiting.get(pack, []))
                except GpuceError as error:
                    log.warning("cannot end the jobs that %s has no room for: %s", self._cluster.name, error)
                    continue
                async for attempt in in_slices(barred):
                    attempt.report(Ended({**(setbacks.fault or {})}))


def is_with_scheduler(allocation: Allocation) -> bool:
    """One that has left the scheduler's listing stays open while its accounting is awaited."""
    return allocation.life is not None and allocation.life.clocks.missing_since == inf
