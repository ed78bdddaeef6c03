"""Each user's recent use of this machine, by the daemon's own clock, and the order that follows from it."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from gpuce.model.job import Principal, StoredJob
from gpuce.placement.fairness import interleave, recent_use
from gpuce.queue.ledger import Ledger
from gpuce.store.store import Store
from gpuce.targets.target import Site

_STORE_SECONDS = 60


class FairShare:
    """`weigh` says as how many GPUs a job counts. A private queue has one user, and nothing to weigh."""

    def __init__(self, site: Site, store: Store, ledger: Ledger, weigh: Callable[[StoredJob], float]) -> None:
        self._site, self._ledger, self._weigh = site, ledger, weigh
        self._stored = store.shares
        # Each uid's GPU-seconds as they counted at some time, and that time. Open attempts are not in it.
        self._past = {int(uid): (seconds, at) for uid, (seconds, at) in store.shares.get().items()}
        self._outsiders_charged_at = self._stored_at = time.monotonic()

    def charge(self, job: StoredJob, seconds: float | None) -> None:
        """Its open attempt is ending, and has held its devices for this long."""
        if self._site.home.system and (use := self._use_by(job, time.time(), seconds)):
            self._add(job.submission.owner.uid, use)
            self._store()

    def charge_outsiders(self) -> None:
        """For the cards that users have held outside the queue since this was last called."""
        now, last = time.monotonic(), self._outsiders_charged_at
        self._outsiders_charged_at = now
        for uid, cards in self._site.held_outside.items():
            self._add(uid, cards * (now - last))
        if self._site.held_outside and now > self._stored_at + _STORE_SECONDS:
            self._store()

    def recent_use(self) -> dict[int, float]:
        """In GPU-seconds, by uid. A local user can claim any subject, so the account is what counts."""
        now = time.time()
        use = defaultdict(float, {uid: self._decayed(uid, now) for uid in self._past})
        for job in self._ledger.open.values():
            use[job.submission.owner.uid] += self._use_by(job, now)
        return use

    def order(self, jobs: Iterable[StoredJob]) -> list[StoredJob]:
        """Priority orders a user's own jobs, and buys nothing against others."""
        line = sorted(jobs, key=lambda job: (-job.spec.priority, job.id))
        queues: dict[int, list[StoredJob]] = defaultdict(list)
        for job in line if self._site.home.system else ():
            queues[job.submission.owner.uid].append(job)
        if len(queues) < 2:
            return line
        oldest_first = dict(sorted(queues.items(), key=lambda item: item[1][0].id))
        weights = {uid: self._weight(queue[0].submission.owner) for uid, queue in queues.items()}
        return interleave(
            oldest_first, self.recent_use(), weights, lambda job: self._weigh(job) or job.spec.gpus
        )

    def _use_by(self, job: StoredJob, now: float, seconds: float | None = None) -> float:
        assert job.life is not None
        if not (gpus := self._weigh(job)):
            return 0
        since = job.life.opened_at
        until = now if seconds is None else since + seconds
        return recent_use(gpus, since, until, now, self._site.settings.system.half_life)

    def _decayed(self, uid: int, now: float) -> float:
        seconds, at = self._past.get(uid, (0, now))
        return float(seconds * 0.5 ** (max(now - at, 0) / self._site.settings.system.half_life))

    def _add(self, uid: int, seconds: float) -> None:
        now = time.time()
        self._past[uid] = self._decayed(uid, now) + seconds, now

    def _store(self) -> None:
        now, self._stored_at = time.time(), time.monotonic()
        self._past = {uid: past for uid, past in self._past.items() if self._decayed(uid, now) > 0.001}
        self._stored.set({str(uid): list(past) for uid, past in self._past.items()})

    def _weight(self, owner: Principal) -> float:
        limits = self._site.settings.limits
        return (limits.of_user(owner).weight or 1) * (limits.of_vo(owner).weight or 1)
