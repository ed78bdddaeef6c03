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
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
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
# A job that has waited this long beside free cards is kept from them by something else. That may hold everywhere,
# and each move costs it its place in a line, so the time doubles with each.
_ABOUT_TO_START_SECONDS = 60
_DEPTH_COUNTED = 64
_DEPENDANTS_LOOKED_AT = 50


@dataclass
class _Look:
    """What one look at the targets has found so far."""

    # By target, pool and owner.
    cards: dict[tuple[str, str, int], list[DeviceStatus]] = field(default_factory=dict)
    waiting: dict[str, int] = field(default_factory=dict)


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
        capacities = await self._capacities(places, environ, _Look())
        in_service = {target: one for target, one in capacities.items() if self._is_in_service(target)}
        dealt = deal(count - len(followers), in_service or capacities)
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
            cursor, look = self._queue.changes.cursor, _Look()
            async for first_id in in_slices(sorted(self._routed)):
                if self._store.tallies.any([State.WAITING], first_id):
                    with suppress(GpuceError):  # The next look tries again.
                        await self._balance(self._store.submissions.get(first_id), look)
                else:
                    self._routed.discard(first_id)
            await self._queue.changes.after(cursor, _LONGEST_PAUSE)
            await asyncio.sleep(_SHORTEST_PAUSE)

    async def _balance(self, submission: Submission, look: _Look) -> None:
        """Fills each idle target with jobs that wait elsewhere."""
        if not (
            idle := [
                target for target in self._willing(submission) if self._is_idle(submission, target, look)
            ]
        ):
            return
        if not (sources := self._waiting_of(submission).keys() - idle):
            return
        places = {target: self._at(submission, target) for target in {*idle, *sources}}
        with owners.on_behalf_of(submission.owner.uid):
            context = await asyncio.to_thread(jobfiles.read_context, submission, self._queue.site.home)
            capacities = await self._capacities(places, context.get("environ", {}), look)
        for target in idle:
            wanted = capacities[target].spare
            for source, _ in self._waiting_of(submission).most_common():
                # It is counted anew, since its jobs may have been purged during the last move.
                if wanted and source in sources and (count := self._waiting_of(submission)[source]):
                    jobs = await self._movable(places[source], count - capacities[source].free, wanted)
                    if moved := await self._pass_on(jobs, places[source], places[target]):
                        wanted -= moved
                        look.waiting.clear()

    def _is_idle(self, submission: Submission, target: str, look: _Look) -> bool:
        """Not if jobs of this very submission cannot get there, as before a planned drain."""
        if self._waiting_at(target, look):
            return False
        return bool(submission.spec.max_running) or not self._store.jobs.first_ready(
            self._at(submission, target)
        )

    def _waiting_of(self, submission: Submission) -> Counter[str]:
        """How many of its jobs wait at each target."""
        tallies = {
            one.revision: one.jobs
            for one in self._store.tallies.of(submission.id)
            if one.state is State.WAITING
        }
        return +Counter({target: tallies.get(revision, 0) for target, revision in submission.places.items()})

    async def _movable(self, submission: Submission, spare: int, most: int) -> list[StoredJob]:
        """The last in line. Only `spare` of its waiting jobs lack a free card where they are."""
        source = self._queue.targets.get(submission.spec.target)
        attempts = () if source.is_out_of_reach else source.attempts.values()
        handed = [one.job for one in attempts if one.job.submission.id == submission.id and not one.job.stale]
        handed.sort(key=lambda job: -job.id)
        chosen: list[StoredJob] = []
        async for job in in_slices(chain(self._store.jobs.last_ready(submission, most), handed)):
            if self._may_move(job) and (len(chosen) < spare or self._has_waited_long(job)):
                chosen.append(job)
                if len(chosen) == most:
                    break
        return chosen

    def _has_waited_long(self, job: StoredJob) -> bool:
        moves = [at for at, event in self._store.history.events(job) if event == "moved"]
        since = max([job.life.opened_at if job.life else job.submission.submitted_at, *moves])
        return time.time() - since > _ABOUT_TO_START_SECONDS << min(len(moves), 20)

    def _may_move(self, job: StoredJob) -> bool:
        """One that has had an attempt stays with the files that it has left."""
        is_new = job.attempts == (job.life is not None) and self._store.jobs.is_stored(job)
        is_free = job.state is State.WAITING and not (job.blocked or job.cancelling)
        if not (is_new and is_free and _is_as_dealt(job)):
            return False
        if job.life is None:
            return True
        return (job.native_id is not None or job.life.packed) and not self._is_awaited_there(job)

    def _is_awaited_there(self, job: StoredJob) -> bool:
        """A host that has been handed a job's dependant must have that job too."""
        ledger = self._queue.ledger
        return any(
            waiter.job in ledger.open if waiter.job else ledger.load.attempts_of_submission[waiter.submission]
            for waiter, _, _ in islice(self._store.dependencies.upon(job.id), _DEPENDANTS_LOOKED_AT)
        )

    async def _pass_on(self, jobs: list[StoredJob], old: Submission, new: Submission) -> int:
        """From one revision to the other. Returns how many were moved."""
        queue, moved = self._queue, IdRanges()
        if not (
            jobs := [job for job in jobs if job.submission.revision == old.revision and self._may_move(job)]
        ):
            return 0
        source = queue.targets.get(old.spec.target)
        ids = merged(range(job.id, job.id + 1) for job in jobs)
        with queue.admission.keeping_back(Selection(self._store, ids, Criteria())):
            if attempts := [source.attempts[job.id] for job in jobs if job.life is not None]:
                await queue.take_back(source, attempts)
            async for job in in_slices(jobs):
                if job.life is None and self._may_move(job):
                    self._move(job, new.spec.target)
                    moved.update([job.id])
            if len(moved):
                await updates.note(queue, {(new.id, new.revision): moved})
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

    def _is_in_service(self, name: str) -> bool:
        return name not in self._queue.site.drains and not self._queue.targets.get(name).is_out_of_reach

    def _waiting_at(self, name: str, look: _Look) -> int:
        """Our jobs that wait for cards there. A long line is not counted to its end."""
        if name not in look.waiting:
            target = self._queue.targets.get(name)
            jobs = (one.job for one in target.attempts.values())
            handed = sum(job.state is State.WAITING and not job.blocked for job in jobs)
            look.waiting[name] = handed + len(self._queue.line(target, _DEPTH_COUNTED))
        return look.waiting[name]

    async def _capacities(
        self, places: Mapping[str, Submission], environ: Mapping[str, str], look: _Look
    ) -> dict[str, Capacity]:
        async def capacity(name: str, submission: Submission) -> Capacity:
            if (which := (name, submission.pool, submission.owner.uid)) not in look.cards:
                look.cards[which] = await self._cards(name, environ)
            return _capacity(submission.spec, look.cards[which])._replace(
                waiting=self._waiting_at(name, look)
            )

        return dict(zip(places, await asyncio.gather(*map(capacity, places, places.values())), strict=True))

    async def _cards(self, name: str, environ: Mapping[str, str]) -> list[DeviceStatus]:
        """One that is out of reach is asked too, so that the next look knows if it is back."""
        if name not in self._queue.site.drains:
            with suppress(GpuceError, TimeoutError):
                patience = _PATIENCE_SECONDS * self._is_in_service(name)
                return await within(patience, self._queue.targets.get(name).devices(environ))
        return []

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
