"""Who has this machine's cards, as far as the daemon knows: our jobs, other users' queues and outsiders."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from math import inf
from typing import TypedDict, cast

from gpuce.devices import claims, mps, offering
from gpuce.model.device import ALLOCATED, DRAINED, FREE, UNHEALTHY, Device, Need, Verdict
from gpuce.model.job import JobSpec, StoredJob, Submission
from gpuce.model.states import State
from gpuce.model.units import format_size
from gpuce.model.users import user_name
from gpuce.placement.policy import HeldResources, Shape
from gpuce.targets.local.cards import Cards
from gpuce.targets.local.host import HostResources
from gpuce.targets.local.orphans import LocalHandle
from gpuce.targets.local.sharing import foreign_shares
from gpuce.targets.local.turns import Turns
from gpuce.targets.target import Target

_CPUS, _MEMORY = os.cpu_count() or 1, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class LocalTerms(TypedDict, total=False):
    # The cards that the submitter's mask leaves, if it hides any.
    allowed: list[str]
    # Those that are held back from others, and that this mask names.
    assigned: list[str]
    # The job's variables name an MPS server.
    mps: bool


def terms_of(submission: Submission) -> LocalTerms:
    return cast(LocalTerms, submission.terms)


def need_of(spec: JobSpec) -> Need:
    return Need(spec.gpus, spec.gpu_model, spec.gpu_mem, spec.gpu_vendor, spec.mics)


class Occupancy:
    def __init__(self, target: Target[LocalHandle], cards: Cards, turns: Turns) -> None:
        # The cards that we have claimed for a job that is about to start.
        self.claimed: set[str] = set()
        self.shared_elsewhere: dict[str, list[claims.Share]] = {}
        self._target, self._site = target, target.site
        self._cards, self._turns = cards, turns
        self._shapes: dict[tuple[int, str], Shape] = {}
        self._shapes_of: object = None
        self._shapes_kept = 0.0

    @property
    def host(self) -> HostResources:
        kept = self._site.settings.system.kept_for_gpus if self._site.home.system else 0
        return HostResources(
            _CPUS, _MEMORY, sum(not device.on_request for device in self._cards.devices), kept
        )

    def count_outsiders(self) -> None:
        """Notes how many cards each user holds without the system daemon: by a claim, or by just using them."""
        if self._site.home.system:
            # What was last seen on a card that is no longer read may have gone since.
            read = [one.uuid for one in self._cards.devices if not self._cards.left_alone(one.uuid)]
            held = {(uuid, uid) for uuid in read for uid in self._cards.users.get(uuid, ())}
            held |= self._turns.holders.items()
            ours = self.holders().keys() | self.claimed
            held = {(uuid, uid) for uuid, uid in held if uuid not in ours}
            held |= {(uuid, share.uid) for uuid, shares in self.shared_elsewhere.items() for share in shares}
            self._site.held_outside = Counter(uid for _, uid in held)

    def holders(self) -> dict[str, list[StoredJob]]:
        found: dict[str, list[StoredJob]] = {}
        for attempt in self._target.attempts.values():
            for uuid in attempt.handle["uuids"]:
                found.setdefault(uuid, []).append(attempt.job)
        return found

    def label(self, job: StoredJob) -> str:
        """On the machine's one queue, everyone may read this, and a job's name is private."""
        return f"job {job.id} " + (
            f"of {job.submission.owner.user}" if self._site.home.system else f"({job.name})"
        )

    def verdict(self, device: Device, holders: Mapping[str, list[StoredJob]]) -> Verdict:
        """How a device stands, by the latest that is known."""
        uuid, drains = device.uuid, self._site.drains
        if device.fault:
            return Verdict(UNHEALTHY, device.fault, lasting=True)
        jobs, foreign = holders.get(uuid, []), self.shared_elsewhere.get(uuid, [])
        draining = "; drained once that ends" if uuid in drains else ""
        if jobs and not jobs[0].spec.share:
            return Verdict(ALLOCATED, f"held by {self.label(jobs[0])}{draining}")
        if jobs or foreign:
            sharers = [*map(self.label, jobs), *(f"a job of {user_name(share.uid)}'s" for share in foreign)]
            declared = sum(job.spec.gpu_mem or 0 for job in jobs) + sum(share.bytes for share in foreign)
            left = f"{format_size(max((device.memory_bytes or 0) - declared, 0))} is left"
            closed = self._cards.obstacles.get(uuid)
            return Verdict(
                ALLOCATED, f"shared by {', '.join(sharers)}; {closed.reason if closed else left}{draining}"
            )
        if uuid in drains:
            return Verdict(DRAINED, drains[uuid], lasting=True)
        if uuid in self._turns.elsewhere:
            return Verdict(ALLOCATED, self._turns.elsewhere[uuid])
        drain, planned = drains.get(self._target.name), self._site.planned_drains
        plan = planned.get(uuid) or planned.get(self._target.name)
        return self._cards.obstacles.get(uuid) or (
            Verdict(FREE, plan and str(plan)) if drain is None else Verdict(DRAINED, drain, lasting=True)
        )

    def shape(self, submission: Submission) -> Shape:
        """Without the devices that would be drained before the job had to end."""
        shape = self.full_shape(submission)
        if not (planned := self._site.planned_drains):
            return shape
        end = time.time() + shape.duration
        return shape._replace(suitable=shape.suitable - {uuid for uuid in planned if planned[uuid].at < end})

    def full_shape(self, submission: Submission) -> Shape:
        kept = self._site.settings.system.kept_for_gpus
        if (
            self._shapes_of is not self._cards.devices
            or kept != self._shapes_kept
            or len(self._shapes) > 10_000
        ):
            self._shapes, self._shapes_of, self._shapes_kept = {}, self._cards.devices, kept
        if (which := (submission.id, submission.revision)) not in self._shapes:
            spec, need, terms = submission.spec, need_of(submission.spec), terms_of(submission)
            allowed, assigned = terms.get("allowed"), terms.get("assigned", [])
            devices = [device for device in self._cards.devices if allowed is None or device.uuid in allowed]
            if submission.edition == 1 and allowed and not any(map(need.suits, devices)):
                assigned = allowed  # It was accepted before its mask's cards were held back.
            devices = [offering.released(one) if one.uuid in assigned else one for one in devices]
            self._shapes[which] = Shape(
                need,
                frozenset(device.uuid for device in devices if need.suits(device)),
                *self.host.drawn(spec),
                inf if spec.time is None else spec.time + spec.grace,
                (spec.gpu_mem or 0) if spec.share else 0,
            )
        return self._shapes[which]

    def usable(self) -> tuple[list[Device], list[HeldResources]]:
        """The cards that placement may count on, and what gpuce's jobs hold of the machine."""
        holders, obstacles, elsewhere = self.holders(), self._cards.obstacles, self._turns.elsewhere
        holdings = [HeldResources((uuid,)) for uuid in elsewhere]
        for attempt in self._target.attempts.values():
            shape = self.shape(attempt.job.submission)
            # A suspended job's time limit does not run.
            until = inf if attempt.job.state is State.SUSPENDED else attempt.opened_at + shape.duration
            holdings.append(
                HeldResources(tuple(attempt.handle["uuids"]), shape.cpus, shape.mem, until, shape.share)
            )
        for uuid, shares in self.shared_elsewhere.items():
            holdings += [HeldResources((uuid,), share=share.bytes) for share in shares]
        # A shared card that is not open to more jobs may be again, once one of its jobs has ended.
        holdings += [
            HeldResources((uuid,)) for uuid in obstacles if uuid in holders and holders[uuid][0].spec.share
        ]
        devices = [
            device
            for device in self._cards.devices
            if not device.fault
            and device.uuid not in self._site.drains
            and (device.uuid not in obstacles or device.uuid in holders or device.uuid in elsewhere)
        ]
        return devices, holdings

    async def survey(self, asked: bool = True) -> None:
        """Looks at every device that is not wholly ours. Unless somebody has `asked`, some are left alone."""
        holders = self.holders()
        ours = {uuid for uuid, jobs in holders.items() if not jobs[0].spec.share} | self.claimed
        others = [device for device in self._cards.devices if device.uuid not in ours]
        self.look(others)
        shared = holders.keys() | self.shared_elsewhere.keys()
        # Each job is looked at again just before it starts.
        waiting = self._target.queue.line(self._target, 1) if shared else ()
        under_mps = any(job.spec.share and self.under_mps(job) for job in waiting)
        unheld = [device for device in others if device.uuid not in self._turns.elsewhere]
        await (self._cards.read if asked else self._cards.survey)(
            [device for device in unheld if asked or not self._cards.left_alone(device.uuid)],
            shared=dict.fromkeys(shared, under_mps or mps.is_at_default(self._site.environ)),
        )
        self.count_outsiders()

    def look(self, devices: Iterable[Device]) -> None:
        """Notes what other users' queues have of these."""
        own_shepherds = {attempt.handle["pid"] for attempt in self._target.attempts.values()}
        for device in devices:
            self._turns.look(device.uuid)
            self.shared_elsewhere.pop(device.uuid, None)
            if foreign := foreign_shares(device.uuid, own_shepherds):
                self.shared_elsewhere[device.uuid] = foreign

    def under_mps(self, job: StoredJob) -> bool:
        return terms_of(job.submission).get("mps", False) or mps.is_at_default(self._site.environ)
