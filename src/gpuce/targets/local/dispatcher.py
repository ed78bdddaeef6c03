"""Carries out what placement decides: claim the devices, read them afresh, and start the job if they are idle.

A device counts as free until a claim or a reading says otherwise. Each such surprise is noted, and
placement is asked again, so a busy card is passed over for the next.
"""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections import Counter
from math import inf

from msgspec import Struct

from gpuce.devices import claims, mps, offering
from gpuce.model.device import ALLOCATED, DRAINED, FREE, UNHEALTHY, Device, Need, Verdict
from gpuce.model.job import Job, JobSpec, Submission
from gpuce.model.states import State
from gpuce.model.units import format_size
from gpuce.model.users import user_name
from gpuce.placement.policy import Holding, Node, Plan, Shape, Waiting, place
from gpuce.targets.local.attempts import Attempts
from gpuce.targets.local.cards import Cards
from gpuce.targets.local.sharing import foreign_shares
from gpuce.targets.local.turns import Turns
from gpuce.targets.quota import Quota
from gpuce.targets.target import Site

log = logging.getLogger(__name__)

_SURVEY_SECONDS = 1.0
_DISCOVERY_SECONDS = 60.0
# How long a `gpuce run` has to get its shepherd in touch, after submitting or after the daemon's restart.
_ATTACH_SECONDS = 20.0


class LocalSettings(Struct, frozen=True):
    # How many later jobs may delay the first waiting one, where no time limit says when that can start.
    max_passes: int = 256
    # How many jobs that need no device may run at once.
    max_cpu_jobs: int = max(32, os.cpu_count() or 1)


def need_of(spec: JobSpec) -> Need:
    return Need(spec.gpus, spec.gpu_model, spec.gpu_mem, spec.gpu_vendor, spec.mics)


class Dispatcher:
    def __init__(self, name: str, site: Site, settings: LocalSettings) -> None:
        self.settings = settings
        self.cards = Cards(site)
        self.turns = Turns(self._released)
        self.attempts = Attempts(site, self._released)
        self.plan = Plan()
        self.cpus = os.cpu_count() or 1
        self.mem = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._name = name
        self._site = site
        self._ledger = site.ledger
        self._woken = asyncio.Event()
        self._survey_due = self._tidying_due = False
        self._claiming: set[str] = set()
        self._shared_elsewhere: dict[str, list[claims.Share]] = {}
        self._passes: Counter[int] = Counter()
        self._unattached_since: dict[int, float] = {}
        self._shapes: dict[str, Shape] = {}
        self._shapes_of: object = None

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        self._tick()
        while True:
            await self._woken.wait()
            self._woken.clear()
            await self._round()
            await self.cards.let_go()

    def holders(self) -> dict[str, list[Job]]:
        found: dict[str, list[Job]] = {}
        for job in self.attempts.running.values():
            for uuid in job.handle["uuids"]:
                found.setdefault(uuid, []).append(job)
        return found

    def label(self, job: Job) -> str:
        """On the machine's one queue, everyone may read this, and a job's name is private."""
        return f"job {job.id} " + (
            f"of {job.submission.owner.user}" if self._site.home.system else f"({job.name})"
        )

    def verdict(self, device: Device, holders: dict[str, list[Job]]) -> Verdict:
        """How a device stands, by the latest that is known."""
        uuid = device.uuid
        if device.fault:
            return Verdict(UNHEALTHY, device.fault, lasting=True)
        jobs, foreign = holders.get(uuid, []), self._shared_elsewhere.get(uuid, [])
        draining = "; drained once that ends" if uuid in self._site.drains else ""
        if jobs and not jobs[0].spec.share:
            return Verdict(ALLOCATED, f"held by {self.label(jobs[0])}{draining}")
        if jobs or foreign:
            sharers = [*map(self.label, jobs), *(f"a job of {user_name(share.uid)}'s" for share in foreign)]
            declared = sum(job.spec.gpu_mem or 0 for job in jobs) + sum(share.bytes for share in foreign)
            left = f"{format_size(max((device.memory_bytes or 0) - declared, 0))} is left"
            closed = self.cards.obstacles.get(uuid)
            return Verdict(
                ALLOCATED, f"shared by {', '.join(sharers)}; {closed.reason if closed else left}{draining}"
            )
        if uuid in self._site.drains:
            return Verdict(DRAINED, self._site.drains[uuid], lasting=True)
        if uuid in self.turns.elsewhere:
            return Verdict(ALLOCATED, self.turns.elsewhere[uuid])
        drain = self._site.drains.get(self._name)
        return self.cards.obstacles.get(uuid) or (
            Verdict(FREE) if drain is None else Verdict(DRAINED, drain, lasting=True)
        )

    def shape(self, submission: Submission) -> Shape:
        if self._shapes_of is not self.cards.devices or len(self._shapes) > 10_000:
            self._shapes, self._shapes_of = {}, self.cards.devices
        lane = self._ledger.jobs.lane(submission.id)
        if lane not in self._shapes:
            spec, need, allowed = submission.spec, need_of(submission.spec), submission.terms.get("allowed")
            devices = [device for device in self.cards.devices if allowed is None or device.uuid in allowed]
            assigned = submission.terms.get("assigned", ())
            if submission.edition == 1 and allowed and not any(map(need.suits, devices)):
                assigned = allowed  # It was accepted before its mask's cards were held back.
            devices = [offering.released(one) if one.uuid in assigned else one for one in devices]
            self._shapes[lane] = Shape(
                need,
                frozenset(device.uuid for device in devices if need.suits(device)),
                spec.cpus or 0,
                spec.mem or 0,
                inf if spec.time is None else spec.time + spec.grace,
                (spec.gpu_mem or 0) if spec.share else 0,
            )
        return self._shapes[lane]

    def halted(self) -> tuple[str, str] | None:
        """The reason code and the reason, if no job at all may start."""
        if halted := self._site.halted(self._name):
            return halted
        reason, until = self.attempts.pause
        return ("paused", reason) if time.monotonic() < until else None

    async def survey(self, asked: bool = True) -> None:
        """Looks at every device that is not wholly ours. Unless somebody has `asked`, some are left alone."""
        holders = self.holders()
        ours = {uuid for uuid, jobs in holders.items() if not jobs[0].spec.share} | self._claiming
        others = [device for device in self.cards.devices if device.uuid not in ours]
        for device in others:
            self._look(device.uuid)
        shared = holders.keys() | self._shared_elsewhere.keys()
        # Each job is looked at again just before it starts.
        heads = self._ledger.jobs.heads(self._name, 1).values() if shared else ()
        under_mps = any(jobs[0].spec.share and self._under_mps(jobs[0]) for jobs in heads)
        unheld = [device for device in others if device.uuid not in self.turns.elsewhere]
        await self.cards.read(
            [device for device in unheld if asked or not self.cards.left_alone(device.uuid)],
            shared=dict.fromkeys(shared, under_mps or mps.is_at_default(self._site.environ)),
        )

    def _under_mps(self, job: Job) -> bool:
        return bool(job.submission.terms.get("mps")) or mps.is_at_default(self._site.environ)

    def _look(self, uuid: str) -> None:
        self.turns.look(uuid)
        self._shared_elsewhere.pop(uuid, None)
        if foreign := foreign_shares(uuid, {job.handle["pid"] for job in self.attempts.running.values()}):
            self._shared_elsewhere[uuid] = foreign

    def _tick(self) -> None:
        asyncio.get_running_loop().call_later(_SURVEY_SECONDS, self._tick)
        self._survey_due = self._tidying_due = True
        self.wake()

    def _released(self, uuids: list[str]) -> None:
        self.cards.released(uuids)
        self.wake()

    async def _round(self) -> None:
        if self._tidying_due:
            self._tidying_due = False
            self.attempts.pool.tidy()
            self.guard()
        if not self._ledger.jobs.heads(self._name, 1) or self.halted():
            self.turns.give_up()
            return
        await self.cards.discover(max(_DISCOVERY_SECONDS, self.cards.rest_seconds))
        # It stays due while nothing waits, since a card that is lost meanwhile renumbers the others.
        if self._survey_due:
            self._survey_due = False
            await self.survey(asked=False)
        jobs = self._candidates()
        waiting = [
            Waiting(job.id, self.shape(job.submission), self._passes[job.id], job.submission.submitted_at)
            for job in jobs.values()
        ]
        self.plan = plan = place(waiting, self._node(), time.time(), self.settings.max_passes)
        if plan.starts:
            await self._start([(jobs[job_id], devices) for job_id, devices in plan.starts.items()], plan)
            self.wake()
        else:
            self.turns.wait_for(waiting, self._node(), self._shared_elsewhere)

    def guard(self) -> None:
        try:
            self.attempts.pool.guard(self._ledger.has_unfinished())
        except OSError as error:
            log.warning("cannot start a shepherd: %s", error)

    def _candidates(self) -> dict[int, Job]:
        """The ready jobs that may start if there is room, in the order in which they should."""
        running = self.attempts.running.values()
        cpu_slots = self.settings.max_cpu_jobs - sum(not job.handle["uuids"] for job in running)
        candidates = []
        enough = max(len(self.cards.devices) - len(running), 2) + 1
        for jobs in self._ledger.jobs.heads(self._name, enough).values():
            submission, spec = jobs[0].submission, jobs[0].spec
            if spec.max_running:
                jobs = jobs[
                    : max(spec.max_running - sum(job.submission.id == submission.id for job in running), 0)
                ]
            if not spec.foreground or self._is_attached(submission.id):
                candidates += jobs
        chosen = {}
        quota = Quota(self._site)
        for job in self.attempts.fair_share.order(candidates, running):
            if quota.take(job) and (job.spec.gpus or job.spec.mics or (cpu_slots := cpu_slots - 1) >= 0):
                chosen[job.id] = job
        return chosen

    def _is_attached(self, job_id: int) -> bool:
        if job_id in self.attempts.shepherds:
            self._unattached_since.pop(job_id, None)
            return True
        if time.monotonic() - self._unattached_since.setdefault(job_id, time.monotonic()) > _ATTACH_SECONDS:
            del self._unattached_since[job_id]
            if job := self._ledger.jobs.get(job_id):
                self.attempts.abandon(job)
        return False

    def _node(self) -> Node:
        holders = self.holders()
        holdings = [Holding((uuid,)) for uuid in self.turns.elsewhere]
        for job in self.attempts.running.values():
            shape = self.shape(job.submission)
            # A suspended job's time limit does not run.
            until = inf if job.state is State.SUSPENDED else job.handle["at"] + shape.duration
            holdings.append(Holding(job.handle["uuids"], shape.cpus, shape.mem, until, shape.share))
        for uuid, shares in self._shared_elsewhere.items():
            holdings += [Holding((uuid,), share=share.bytes) for share in shares]
        # A shared card that is not open to more jobs may be again, once one of its jobs has ended.
        holdings += [
            Holding((uuid,))
            for uuid in self.cards.obstacles
            if uuid in holders and holders[uuid][0].spec.share
        ]
        usable = [
            device
            for device in self.cards.devices
            if not device.fault
            and device.uuid not in self._site.drains
            and (
                device.uuid not in self.cards.obstacles
                or device.uuid in holders
                or device.uuid in self.turns.elsewhere
            )
        ]
        return Node(usable, holdings, self.cpus, self.mem)

    async def _start(self, starts: list[tuple[Job, list[Device]]], plan: Plan) -> None:
        """Starts them in order, up to the first surprise: the rest of the plan was built on that one."""
        claimed: list[tuple[Job, list[Device], list[claims.Claim]]] = []
        for job, devices in starts:
            if (held := self.turns.claim(devices, self.shape(job.submission).share)) is None:
                for device in devices:
                    self._look(device.uuid)
                await asyncio.sleep(0 if claimed else 0.001)
                break
            claimed.append((job, devices, held))
            self._claiming.update(device.uuid for device in devices)
        try:
            wanted = {device.uuid: device for _, devices, _ in claimed for device in devices}
            sharing = [(job, devices) for job, devices, _ in reversed(claimed) if job.spec.share]
            shared = {device.uuid: self._under_mps(job) for job, devices in sharing for device in devices}
            readings = await self.cards.read(list(wanted.values()), shared=shared)
            while claimed and self._may_start(*claimed[0][:2]):
                job, devices, held = claimed[0]
                # The shepherd behind a `gpuce run` of 0.1.1 can take only sockets for claims.
                if not (job.spec.foreground and job.submission.edition == 1) and not self.turns.lock(
                    devices, held
                ):
                    break
                devices = mps.through_it(devices) if self._under_mps(job) else devices
                grant = self.cards.machine.grant(devices)
                self.attempts.start(job, devices, [readings[device.uuid] for device in devices], grant, held)
                del claimed[0]
                self._passes.pop(job.id, None)
                self._passes.update(plan.passing.get(job.id, ()))
        except OSError as error:
            self.attempts.pause = f"cannot start a shepherd: {error.strerror}", time.monotonic() + 1
        finally:
            self._claiming.clear()
            for _, _, held in claimed:
                claims.release(held)

    def _may_start(self, job: Job, devices: list[Device]) -> bool:
        """Things may have changed while the devices were read."""
        return (
            job.ready
            and not self.cards.machine.renumbered
            and (not job.spec.foreground or job.id in self.attempts.shepherds)
            and self._name not in self._site.drains
            and not any(one.uuid in self.cards.obstacles or one.uuid in self._site.drains for one in devices)
        )
