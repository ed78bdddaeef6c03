"""`--on a,b,c`: which target has each job. Every target still schedules its own.

A job is at a target by having that target's revision of its submission. It gets another only while it has no
open attempt, and so only once its old target has confirmed that it never started.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import TYPE_CHECKING

from gpuce.model.device import memory_suffices, model_matches
from gpuce.model.errors import GpuceError
from gpuce.model.ids import IdRanges, merged
from gpuce.model.job import JobSpec, StoredJob, Submission
from gpuce.model.life import Ended, NeverStarted, Report
from gpuce.model.states import UNFINISHED, State
from gpuce.placement.dealing import Capacity, deal
from gpuce.queue import updates
from gpuce.queue.dependencies import After
from gpuce.store.jobs import Criteria
from gpuce.store.selection import Selection
from gpuce.system import owners
from gpuce.system.patience import within
from gpuce.system.slices import in_slices
from gpuce.targets import jobfiles
from gpuce.targets.target import DeviceStatus

if TYPE_CHECKING:
    from gpuce.queue.queue import Queue

# Between two looks for idle targets, each of which asks them for their cards.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2, 30
# A target that takes longer to list its cards is taken to have none.
_PATIENCE_SECONDS = 10
# A job that has waited this long beside free cards is kept from them by something else.
_ABOUT_TO_START_SECONDS = 60
_DEPTH_COUNTED = 64


class Router:
    def __init__(self, queue: Queue) -> None:
        self._queue, self._store = queue, queue.store
        # The submissions that may have jobs to move, and for each the targets that have refused it.
        self._routed: set[int] = set()
        self._refusing: dict[int, set[str]] = defaultdict(set)
        queue.ledger.listeners.append(self._changed)

    async def shares(
        self, places: Mapping[str, Submission], environ: Mapping[str, str], after: Sequence[After]
    ) -> list[tuple[str, int]]:
        """For a new submission. Jobs go where those are that they wait for, which needs no laptop to go on."""
        count = next(iter(places.values())).count
        common, own = await self._targets_awaited(after)
        if len(common) == 1 and common <= places.keys() and not own:
            return [(common.pop(), count)]
        followers = {place: target for place, target in own.items() if target in places}
        dealt = deal(count - len(followers), await self._capacities(places, environ))
        if not followers:
            return list(dealt.items())
        rest = dealt.elements()
        each = [followers.get(place) or next(rest) async for place in in_slices(range(count))]
        return [(target, len(list(run))) for target, run in groupby(each)]

    def watch(self, submission: Submission) -> None:
        if submission.places and not submission.spec.foreground:
            self._routed.add(submission.id)

    async def leave(self, submission: Submission, target: str) -> bool:
        """Moves its jobs off a target that has refused it. False if all have."""
        self._refusing[submission.id].add(target)
        if not (others := self._willing(submission)):
            return False
        async for job in in_slices(self._store.jobs.unfinished(submission.ids)):
            if job.spec.target == target and job.life is None:
                self._move(job, others[job.id % len(others)])
        return True

    def takes_elsewhere(self, job: StoredJob, report: Report) -> bool:
        """A target's refusal is the job's end only if no other is left."""
        if not (isinstance(report, Ended) and report.receipt.get("cause") == "refused" and _is_as_dealt(job)):
            return False
        self._refusing[job.submission.id].add(job.spec.target)
        if job.spec.foreground or not (others := self._willing(job.submission)):
            return False
        self._queue.report(job, NeverStarted())
        self._move(job, others[job.id % len(others)])
        return True

    async def run(self) -> None:
        async for first_id in in_slices(self._store.tallies.submissions(UNFINISHED)):
            if self._store.submissions.exists(first_id):
                self.watch(self._store.submissions.outline(first_id))
        while True:
            cursor, cards = self._queue.changes.cursor, dict[object, list[DeviceStatus]]()
            for first_id in sorted(self._routed):
                if self._store.tallies.any([State.WAITING], first_id):
                    with suppress(GpuceError):  # The next look tries again.
                        await self._balance(self._store.submissions.get(first_id), cards)
                else:
                    self._routed.discard(first_id)
            await self._queue.changes.after(cursor, _LONGEST_PAUSE)
            await asyncio.sleep(_SHORTEST_PAUSE)

    async def _balance(self, submission: Submission, cards: dict[object, list[DeviceStatus]]) -> None:
        """Fills each idle target with jobs that wait elsewhere. `cards` has what this look has found so far."""
        if not (idle := [target for target in self._willing(submission) if not self._waiting_at(target)]):
            return
        places = {target: self._at(submission, target) for target in {*idle, *self._waiting_of(submission)}}
        with owners.on_behalf_of(submission.owner.uid):
            context = await asyncio.to_thread(jobfiles.read_context, submission, self._queue.site.home)
            capacities = await self._capacities(places, context.get("environ", {}), cards)
        waiting = self._waiting_of(submission)
        for target in idle:
            wanted = capacities[target].spare
            for source, count in waiting.most_common():
                if wanted and source in places and source not in idle:
                    spare = max(count - capacities[source].free, 0)
                    moved = await self._pass_on(self._movable(places[source], spare, wanted), target)
                    wanted, waiting[source] = wanted - moved, count - moved

    def _waiting_of(self, submission: Submission) -> Counter[str]:
        """How many of its jobs wait at each target."""
        tallies = {
            one.revision: one.jobs
            for one in self._store.tallies.of(submission.id)
            if one.state is State.WAITING
        }
        return +Counter({target: tallies.get(revision, 0) for target, revision in submission.places.items()})

    def _movable(self, submission: Submission, spare: int, most: int) -> list[StoredJob]:
        """The last in line. Only `spare` of its waiting jobs lack a free card where they are."""
        attempts = self._queue.targets.get(submission.spec.target).attempts.values()
        handed = [one.job for one in attempts if one.job.submission.id == submission.id and not one.job.stale]
        jobs = self._store.jobs.last_ready(submission, most) + sorted(handed, key=lambda job: -job.id)
        long_ago = time.time() - _ABOUT_TO_START_SECONDS
        return [
            job
            for place, job in enumerate(filter(self._may_move, jobs))
            if place < spare or (job.life.opened_at if job.life else submission.submitted_at) < long_ago
        ][:most]

    def _may_move(self, job: StoredJob) -> bool:
        """One that has had an attempt stays with the files that it has left."""
        is_new = job.attempts == (job.life is not None)
        is_free = job.state is State.WAITING and not (job.blocked or job.cancelling)
        return is_new and is_free and _is_as_dealt(job) and (job.life is None or job.native_id is not None)

    async def _pass_on(self, jobs: list[StoredJob], target: str) -> int:
        """Returns how many were moved."""
        if not jobs:
            return 0
        queue, submission, moved = self._queue, jobs[0].submission, IdRanges()
        source = queue.targets.get(submission.spec.target)
        ids = merged(range(job.id, job.id + 1) for job in jobs)
        with queue.admission.keeping_back(Selection(self._store, ids, Criteria())):
            await queue.take_back(source, [source.attempts[job.id] for job in jobs if job.life is not None])
            for job in filter(self._may_move, jobs):
                if job.life is None and self._store.jobs.is_stored(job):
                    self._move(job, target)
                    moved.update([job.id])
            if len(moved):
                await updates.note(queue, {(submission.id, submission.places[target]): moved})
        queue.wake_all()
        return len(moved)

    def _move(self, job: StoredJob, target: str) -> None:
        self._queue.ledger.revise(job, self._at(job.submission, target), "moved")
        self._queue.wake(target)

    def _at(self, submission: Submission, target: str) -> Submission:
        return self._store.submissions.get(submission.id, submission.places[target])

    def _willing(self, submission: Submission) -> list[str]:
        refusing, known = self._refusing.get(submission.id, ()), self._queue.targets.is_known
        return [target for target in submission.places if target not in refusing and known(target)]

    def _waiting_at(self, name: str) -> int:
        """Our jobs that wait for cards there. A long line is not counted to its end."""
        target = self._queue.targets.get(name)
        handed = sum(
            one.job.state is State.WAITING and not one.job.blocked for one in target.attempts.values()
        )
        return handed + len(self._queue.line(target, _DEPTH_COUNTED))

    async def _capacities(
        self,
        places: Mapping[str, Submission],
        environ: Mapping[str, str],
        known: dict[object, list[DeviceStatus]] | None = None,
    ) -> dict[str, Capacity]:
        cards = {} if known is None else known

        async def capacity(name: str, submission: Submission) -> Capacity:
            if (which := (name, submission.pool, submission.owner.uid)) not in cards:
                cards[which] = []
                if name not in self._queue.site.drains:
                    with suppress(GpuceError, TimeoutError):
                        cards[which] = await within(
                            _PATIENCE_SECONDS, self._queue.targets.get(name).devices(environ)
                        )
            return _capacity(submission.spec, cards[which])._replace(waiting=self._waiting_at(name))

        return dict(zip(places, await asyncio.gather(*map(capacity, places, places.values())), strict=True))

    async def _targets_awaited(self, after: Sequence[After]) -> tuple[set[str], dict[int, str]]:
        """Those of the unfinished jobs that all wait for, and by its place, that of the one which each waits for."""
        common, own = set(), {}
        for start, stop, _, place, _ in after:
            async for job in in_slices(self._store.jobs.unfinished(range(start, stop))):
                if place is None:
                    common.add(job.spec.target)
                else:
                    own[place + job.id - start] = job.spec.target
        return common, own

    def _changed(self, job: StoredJob) -> None:
        if job.state is State.WAITING:
            self.watch(job.submission)


def _is_as_dealt(job: StoredJob) -> bool:
    """A job whose options have been changed was checked for its own target only."""
    return job.submission.revision in job.submission.places.values()


def _capacity(spec: JobSpec, cards: list[DeviceStatus]) -> Capacity:
    """A job without GPUs is dealt as if it had one."""
    suitable = [
        card
        for card in cards
        if card.kind == ("mic" if spec.mics and not spec.gpus else "gpu")
        and (not card.held_back or spec.gpu_model or spec.gpu_vendor)
        and spec.gpu_vendor in (None, card.vendor)
        and model_matches(spec.gpu_model, card.model)
        and (card.memory_bytes is None or memory_suffices(spec.gpu_mem, card.memory_bytes))
    ]

    def jobs_on(some: list[DeviceStatus]) -> int:
        per_node = Counter(card.node for card in some).values()
        return sum(count // (spec.gpus or spec.mics or 1) for count in per_node) // spec.nodes

    free = jobs_on([card for card in suitable if card.state == "free"])
    with_ours = jobs_on([card for card in suitable if card.state == "free" or card.jobs])
    return Capacity(free, with_ours - free, jobs_on(suitable))
