"""The site's limits on the GPUs that one user or VO has at once, on all targets together."""

from __future__ import annotations

from collections import Counter
from math import inf

from gpuce.model.job import Job
from gpuce.targets.target import Site


class Quota:
    """A snapshot, from which jobs that are about to start can be taken."""

    def __init__(self, site: Site) -> None:
        self._limits = limits = site.settings.limits
        self._in_force = limits.gpus is not None or bool(limits.users or limits.vos)
        self._used: Counter[int | str | None] = Counter()
        for job in site.ledger.open.values() if self._in_force else ():
            self._charge(job)

    def room(self, job: Job) -> float:
        """How many more jobs like this one its owner may start."""
        gpus, owner = job.spec.gpus * job.spec.nodes, job.submission.owner
        if not self._in_force or not gpus:
            return inf
        limits = (self._limits.of_user(owner).gpus, owner.uid), (self._limits.of_vo(owner).gpus, owner.vo)
        return min(inf if most is None else max(most - self._used[who], 0) // gpus for most, who in limits)

    def take(self, job: Job) -> bool:
        if not self.room(job):
            return False
        self._charge(job)
        return True

    def _charge(self, job: Job) -> None:
        for who in job.submission.owner.uid, job.submission.owner.vo:
            self._used[who] += job.spec.gpus * job.spec.nodes
