"""Each user's recent use of this machine, by the daemon's own clock, and the order that follows from it."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable

from gpuce.model.job import Principal, StoredJob
from gpuce.placement.fairness import interleave, recent_use
from gpuce.store.store import Store
from gpuce.targets.target import Site


class FairShare:
    """A private queue has one user, and nothing to weigh."""

    def __init__(self, site: Site, store: Store) -> None:
        self._site = site
        self._stored = store.shares
        self._ended = store.shares.get()

    def charge(self, job: StoredJob) -> None:
        """Its open attempt is ending."""
        if self._site.home.system:
            now = time.time()
            self._ended = {user: [use, now] for user, use in self._use([job], now).items() if use > 0.001}
            self._stored.set(self._ended)

    def order(self, jobs: Iterable[StoredJob], running: Iterable[StoredJob]) -> list[StoredJob]:
        """Priority orders a user's own jobs, and buys nothing against others."""
        line = sorted(jobs, key=lambda job: (-job.spec.priority, job.id))
        if not self._site.home.system:
            return line
        queues: dict[str, list[StoredJob]] = defaultdict(list)
        for job in line:
            queues[_user(job.submission.owner)].append(job)
        oldest_first = dict(sorted(queues.items(), key=lambda item: item[1][0].id))
        weights = {user: self._weight(queue[0].submission.owner) for user, queue in queues.items()}
        return interleave(oldest_first, self._use(running, time.time()), weights, lambda job: job.spec.gpus)

    def _use(self, running: Iterable[StoredJob], now: float) -> dict[str, float]:
        half_life = self._site.settings.system.half_life
        use: dict[str, float] = defaultdict(float)
        for user, (seconds, at) in self._ended.items():
            use[user] = seconds * 0.5 ** (max(now - at, 0) / half_life)
        for job in running:
            # A batch system keeps its own account of who is due what.
            if job.life is not None and job.life.target == "local":
                use[_user(job.submission.owner)] += recent_use(
                    job.spec.gpus, job.life.opened_at, now, now, half_life
                )
        return use

    def _weight(self, owner: Principal) -> float:
        limits = self._site.settings.limits
        return (limits.of_user(owner).weight or 1) * (limits.of_vo(owner).weight or 1)


def _user(owner: Principal) -> str:
    # A local user can claim any subject, so the account is what counts.
    return str(owner.uid)
