"""Which jobs may be offered to a target, in what order, and why the others wait.

Choosing and explaining go by the same two functions, `_obstacle` and `_limit`, so they cannot disagree.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from math import ceil, inf
from typing import Any, Literal, NamedTuple

from gpuce.model.allocation import Allocation
from gpuce.model.job import StoredJob, Wait
from gpuce.model.units import counted, format_duration, format_size
from gpuce.queue.dependencies import Prerequisites
from gpuce.queue.diskguard import DiskGuard
from gpuce.queue.fairshare import FairShare
from gpuce.queue.ledger import Ledger
from gpuce.queue.load import RESOURCES, Load, Resource, asked_for
from gpuce.settings.limits import NO_LIMITS
from gpuce.store.selection import Selection
from gpuce.store.store import Store
from gpuce.targets.target import Site, Target

# Of each group of similar requests, so many different ones are offered, and so many are looked at to find them.
_LANES_OFFERED = 16
_LANES_LOOKED_AT = 1000
_NOTHING = Load()


class _SiteLimit(NamedTuple):
    on: Literal["owner", "VO"]
    resource: Resource
    most: int
    left: int
    # The GPUs that count against it, and are not the queue's.
    outside: int = 0

    def reason(self) -> str:
        if self.resource == "mem":
            most = f"{format_size(self.most)} of memory"
        else:
            most = counted(self.most, RESOURCES[self.resource].removesuffix("s"))
        reason = f"it would take its {self.on} past the site's limit of {most} at once"
        if self.outside:
            reason += f", with the {counted(self.outside, 'GPU')} that its owner holds outside the queue"
        return reason


class Admission:
    """`arriving` has the submissions that are still being added."""

    def __init__(
        self,
        site: Site,
        store: Store,
        ledger: Ledger,
        prerequisites: Prerequisites,
        arriving: set[int],
        fair_share: FairShare,
        disk: DiskGuard,
    ) -> None:
        self._fair_share, self._disk = fair_share, disk
        self._site, self._store, self._ledger = site, store, ledger
        self._prerequisites, self._arriving = prerequisites, arriving
        self._kept_back: list[Selection] = []

    def line(self, target: Target[Any], depth: int) -> list[StoredJob]:
        """The jobs that may start if the target has room, best first, with at most `depth` of any one request."""
        groups = self._store.jobs.lanes.groups(target.name, depth)
        if not groups or self._halted(target.name):
            return []
        candidates = []
        for lanes in groups:
            admitted = (self._admitted(jobs, target) for jobs in islice(lanes, _LANES_LOOKED_AT))
            for jobs in islice(filter(None, admitted), _LANES_OFFERED):
                candidates += jobs
        line, planned = [], Load()
        for job in self._fair_share.order(candidates):
            if self._limit(job, target, planned)[0] > 0:
                line.append(job)
                if not target.packs(job):
                    planned.add(job)
        return line

    def room(self, job: StoredJob, target: Target[Any]) -> float:
        """For how many jobs like this one, itself included, an attempt may be opened now."""
        return self._limit(job, target, _NOTHING)[0] if self.is_free(job, target) else 0

    def is_free(self, job: StoredJob, target: Target[Any]) -> bool:
        """Whether only a limit could keep it from its target."""
        # It may have been moved since its target chose it.
        may_go = job.spec.target == target.name and (job.unoffered if target.is_a_queue else job.ready)
        return may_go and not (self._halted(target.name) or self._obstacle(job, target))

    def explain(self, job: StoredJob, target: Target[Any]) -> Wait:
        """For a waiting job with no open attempt."""
        if job.blocked:
            return self._prerequisites.explain(job)
        if job.due_at:
            left = format_duration(max(ceil(job.due_at - time.time()), 1))
            return Wait("backoff", f"it keeps failing quickly, so its next attempt starts in {left}")
        room, limit = self._limit(job, target, _NOTHING)
        waits = self._halted(target.name) or self._obstacle(job, target) or (limit if room <= 0 else None)
        return waits or target.explain(job)

    def is_over_limit(self, job: StoredJob) -> bool:
        """Whether its owner or its VO has more GPUs than the site allows."""
        return any(one.resource == "gpus" and one.left < 0 for one in self._site_limits(job, _NOTHING))

    @contextmanager
    def keeping_back(self, selection: Selection) -> Iterator[None]:
        """Cancelling or holding many jobs takes a while, and none of them is to start meanwhile."""
        self._kept_back.append(selection)
        try:
            yield
        finally:
            self._kept_back.remove(selection)

    def _admitted(self, jobs: list[StoredJob], target: Target[Any]) -> list[StoredJob]:
        """The jobs of a lane are alike in their limits, but each may have an obstacle of its own."""
        if self._limit(jobs[0], target, _NOTHING)[0] <= 0:
            return []
        return [job for job in jobs if not self._obstacle(job, target)]

    def _halted(self, target: str) -> Wait | None:
        if target in self._site.drains:
            return Wait("drained", f"{target} is drained: {self._site.drains[target]}")
        return None if self._site.reserve.enough() else Wait("disk_full", self._site.reserve.complaint)

    def _obstacle(self, job: StoredJob, target: Target[Any]) -> Wait | None:
        if job.submission.id in self._arriving:
            return Wait("starting", "the rest of its sweep is still being stored")
        if any(selection.may_include(job) for selection in self._kept_back):
            return Wait("starting", "a command is working through it and other jobs")
        if job.submission.owner.uid in self._disk.held:
            return Wait("disk_full", self._disk.held[job.submission.owner.uid])
        drain = self._site.planned_drains.get(target.name)
        if drain and time.time() + (job.spec.time or inf) + job.spec.grace > drain.at:
            which = "an allocation whose --pack-time" if isinstance(job, Allocation) else "a job whose --time"
            return Wait("drained", f"{target.name} {drain}, and only {which} ends sooner can start")
        return target.obstacle(job)

    def _limit(self, job: StoredJob, target: Target[Any], planned: Load) -> tuple[float, Wait | None]:
        """The room that its tightest limit leaves beside the open attempts and the planned ones, and that limit."""
        spec, held = job.spec, self._ledger.load
        tightest: tuple[float, Wait | None] = inf, None
        if target.packs(job):
            return tightest  # The limits are held against its allocations.
        if spec.max_running:
            running = sum(load.attempts_of_submission[job.submission.id] for load in (held, planned))
            if running or not target.throttles(job):
                reason = f"its sweep may run {counted(spec.max_running, 'job')} at once"
                tightest = spec.max_running - running, Wait("throttled", reason)
        for limit in self._site_limits(job, planned):
            if (amount := asked_for(spec)[limit.resource]) and (room := limit.left // amount) <= tightest[0]:
                tightest = room, Wait("limit", limit.reason())
        return max(tightest[0], 0), tightest[1]

    def _site_limits(self, job: StoredJob, planned: Load) -> Iterator[_SiteLimit]:
        """Those on the job's owner and on its VO."""
        limits, owner, held = self._site.settings.limits, job.submission.owner, self._ledger.load
        if limits == NO_LIMITS:
            return
        of_user, of_vo = limits.of_user(owner), limits.of_vo(owner)
        for resource in RESOURCES:
            user, vo = (owner.uid, resource), (owner.vo, resource)
            if (most := getattr(of_user, resource)) is not None:
                outside = self._site.held_outside[owner.uid] if resource == "gpus" else 0
                left = most - held.of_user[user] - planned.of_user[user] - outside
                yield _SiteLimit("owner", resource, most, left, outside)
            if (most := getattr(of_vo, resource)) is not None:
                yield _SiteLimit("VO", resource, most, most - held.of_vo[vo] - planned.of_vo[vo])
