"""Carries out what placement decides: claim the devices, read them afresh, and start the job if they are idle.

A device counts as free until a claim or a reading says otherwise. Each such surprise is noted, and placement is
asked again, so a busy card is passed over for the next. The readings for several jobs overlap, but the jobs start
in the order in which they were planned, and none does after a surprise: the rest of the plan was built on that one.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections import Counter
from contextlib import suppress
from math import inf
from typing import NamedTuple

from msgspec import Struct

from gpuce.devices import claims, mps
from gpuce.model.device import Device
from gpuce.model.job import StoredJob, Submission
from gpuce.placement.policy import HeldResources, NodeState, Plan, Waiting, place
from gpuce.targets import jobfiles
from gpuce.targets.local.attempts import LocalAttempts
from gpuce.targets.local.cards import Cards
from gpuce.targets.local.confinement import Allowance
from gpuce.targets.local.occupancy import Occupancy
from gpuce.targets.local.orphans import LocalHandle
from gpuce.targets.local.turns import Turns
from gpuce.targets.target import Target

_SURVEY_SECONDS = 0.9
_DISCOVERY_SECONDS = 60.0
# The system daemon looks this often even when no job waits, to see who holds cards outside the queue.
_WATCH_SECONDS = 5.0
# A reading that has waited longer than this for an earlier job's is no longer fresh.
_FRESH_SECONDS = 0.5


class LocalSettings(Struct, frozen=True):
    # How many later jobs may delay the first waiting one, where no time limit says when that can start.
    max_passes: int = 256
    # How many jobs that need no device may run at once.
    max_cpu_jobs: int = max(32, os.cpu_count() or 1)


class _Start(NamedTuple):
    job: StoredJob
    # The job's, when its devices were chosen.
    submission: Submission
    devices: list[Device]
    held: list[claims.Claim]
    # The waiting jobs that it may delay.
    passes: list[int]
    # Whether it has started, once that is decided.
    done: asyncio.Future[bool]


class Dispatcher:
    def __init__(self, target: Target[LocalHandle]) -> None:
        self.cards = Cards(target.site)
        self.turns = Turns(self._released)
        self.attempts = LocalAttempts(target, self._released)
        self.occupancy = Occupancy(target, self.cards, self.turns)
        self.plan = Plan()
        self.starting: dict[int, _Start] = {}
        self._target, self._site, self._queue = target, target.site, target.queue
        self._surveyed_at = self._tidied_at = -inf
        self._passes: Counter[int] = Counter()

    @property
    def settings(self) -> LocalSettings:
        settings: LocalSettings = self._target.settings
        return settings

    def cpu_slots(self) -> int:
        """How many more jobs that need no device may start."""
        running = sum(not attempt.handle["uuids"] for attempt in self._target.attempts.values())
        return self.settings.max_cpu_jobs - running - sum(not one.devices for one in self.starting.values())

    async def dispatch(self) -> None:
        if time.monotonic() - self._tidied_at > _SURVEY_SECONDS:
            self._tidied_at = time.monotonic()
            await self.attempts.tidy()
        self.occupancy.count_outsiders()
        if self.attempts.pool.paused or not (jobs := self._line()):
            self.turns.give_up()
            if self._site.home.system and time.monotonic() - self._surveyed_at > _WATCH_SECONDS:
                await self._survey()
        elif time.monotonic() - self._surveyed_at > _SURVEY_SECONDS or self.cards.machine.renumbered:
            # A card that is lost renumbers the others, so this comes first after a time with nothing to start.
            await self._survey()
            await self._place(self._line())
        else:
            await self._place(jobs)
        await self.cards.let_go()

    def configure(self) -> None:
        self.cards.configure()
        self._surveyed_at = -inf

    async def _survey(self) -> None:
        await self.cards.discover(max(_DISCOVERY_SECONDS, self.cards.rest_seconds))
        await self.occupancy.survey(asked=False)
        self._surveyed_at = time.monotonic()

    def _line(self) -> list[StoredJob]:
        free = max(len(self.cards.devices) - len(self._target.attempts) - len(self.starting), 1)
        return self._queue.line(self._target, free + len(self.starting) + 1)

    async def _place(self, line: list[StoredJob]) -> None:
        slots, shape, now = self.cpu_slots(), self.occupancy.shape, time.time()
        jobs = {
            job.id: job
            for job in line
            if job.id not in self.starting and (job.spec.gpus or job.spec.mics or (slots := slots - 1) >= 0)
        }
        waiting = [
            Waiting(job.id, shape(job.submission), self._passes[job.id], job.submission.submitted_at)
            for job in jobs.values()
        ]
        devices, holdings = self.occupancy.usable()
        for start in self.starting.values():
            one = shape(start.submission)
            uuids = tuple(device.uuid for device in start.devices)
            holdings.append(HeldResources(uuids, one.cpus, one.mem, now + one.duration, one.share))
        node = NodeState(devices, holdings, *self.occupancy.host.common)
        self.plan = plan = place(waiting, node, now, self.settings.max_passes)
        for job_id, chosen in plan.starts.items():
            if not self._claim(jobs[job_id], chosen, plan.passing.get(job_id, [])):
                await asyncio.sleep(0.001)
                self._queue.wake(self._target.name)
                return
        if not plan.starts and not self.starting:
            self.turns.wait_for(waiting, node, self.occupancy.shared_elsewhere)

    def _claim(self, job: StoredJob, devices: list[Device], passes: list[int]) -> bool:
        if (held := self.turns.claim(devices, self.occupancy.shape(job.submission).share)) is None:
            self.occupancy.look(devices)
            return False
        earlier = next(reversed(self.starting.values()), None)
        self.starting[job.id] = start = _Start(job, job.submission, devices, held, passes, asyncio.Future())
        self.occupancy.claimed.update(device.uuid for device in devices)
        self._passes.update(passes)
        self._site.spawn(self._start(start, earlier))
        return True

    async def _start(self, start: _Start, earlier: _Start | None) -> None:
        job, devices = start.job, start.devices
        if self._site.home.system and jobfiles.has_folder(job.submission):
            await asyncio.to_thread(jobfiles.provide, job, self._site.home)
        under_mps = self.occupancy.under_mps(job)
        shared = {device.uuid: under_mps for device in devices if job.spec.share}
        readings = await self.cards.read(devices, shared=shared)
        read_at, started = time.monotonic(), False
        in_order = earlier is None or await earlier.done
        if in_order and time.monotonic() - read_at < _FRESH_SECONDS and self._may_start(start):
            devices = mps.through_it(devices) if under_mps else devices
            allowance = Allowance(
                devices,
                self.occupancy.host.cpu_weight(job.spec),
                job.spec.mem if self._site.home.system else None,
            )
            with suppress(OSError):  # The pool has noted why.
                self.attempts.start(
                    job, allowance, [readings[one.uuid] for one in devices], self.cards.machine, start.held
                )
                started = True
        if started:
            self._passes.pop(job.id, None)
        else:
            claims.release(start.held)
            self._passes.subtract(start.passes)
        del self.starting[job.id]
        self.occupancy.claimed = {one.uuid for other in self.starting.values() for one in other.devices}
        start.done.set_result(started)
        if not started or not self.starting:
            self._queue.wake(self._target.name)

    def _may_start(self, start: _Start) -> bool:
        """Things may have changed while the devices were read."""
        job, devices = start.job, start.devices
        # The shepherd behind a `gpuce run` of 0.1.1 can take only sockets for claims.
        takes_locks = not (job.spec.foreground and job.submission.edition == 1)
        return (
            job.submission is start.submission
            and self._queue.room(job, self._target) > 0
            and not self.cards.machine.renumbered
            and not any(one.uuid in self.cards.obstacles or one.uuid in self._site.drains for one in devices)
            and (not takes_locks or self.turns.lock(devices, start.held))
        )

    def _released(self, uuids: list[str]) -> None:
        self.cards.released(uuids)
        self._queue.wake(self._target.name)
