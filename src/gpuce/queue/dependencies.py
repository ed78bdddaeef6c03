"""Jobs that wait for others: unblocking or cancelling them as those end, and so on down the chain.

One ending may bear on a million jobs. So only a few steps of each consequence are taken at once. The rest is
stored as a chore, and done in slices, every chore in its turn.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple
from weakref import WeakSet

from gpuce.model.ids import to_ranges
from gpuce.model.job import Awaited, StoredJob, Submission, Wait
from gpuce.model.states import FINAL, UNFINISHED, State
from gpuce.queue.ledger import Ledger
from gpuce.store.chores import Chore
from gpuce.store.dependencies import Dependency, Waiter, waiters_of
from gpuce.store.jobs import Criteria
from gpuce.store.store import Store
from gpuce.system.slices import in_slices

# For an ending, for each submission that waits for it, and so on for what those end in turn.
_STEPS_AT_ONCE = 5, 5, 2, 2
_MAX_NAMED = 500
_READ_AT_ONCE = 40


class After(NamedTuple):
    """Jobs to wait for."""

    start: int
    stop: int
    needs_success: bool
    # If each of them is awaited by one job only, the place in the submission of the job that awaits the first.
    place: int | None = None
    # Those of them that this store lacks are in another host's.
    shared: bool = False


@dataclass(eq=False)
class Needs:
    """Whether a submission's jobs could ever start. It is kept up to date for as long as it is held."""

    submission: int
    # A job that they need, and that has ended without success.
    unmet: int | None = None


class Prerequisites:
    """`arriving` has the submissions that are still being added."""

    def __init__(self, store: Store, ledger: Ledger, arriving: set[int]) -> None:
        self._store, self._ledger, self._arriving = store, ledger, arriving
        self._table = store.dependencies
        # The jobs that ours wait for, and that may be in another host's store. `ended` is told of them.
        self.elsewhere: set[int] = set()
        self._chores: deque[tuple[Chore, Iterator[None]]] = deque()
        self._pending: set[tuple[str, int]] = set()
        self._watched: WeakSet[Needs] = WeakSet()
        self._depth = 0
        self._woken, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()
        for chore in store.chores.pending("tell_dependants", "unblock", "cancel"):
            self._take_up(chore, self._carry_out(chore))
        ledger.listeners.append(self._changed)

    def add(self, submission: Submission, after: Iterable[After], restored: bool) -> Iterator[None]:
        """For a submission that is arriving. Where two name one job, the later counts."""
        for start, stop, needs_success, place, shared in after:
            for upon, state in self._states(range(start, min(stop, submission.id))):
                # One that was just purged may have failed. A restored submission may have outlived it by months.
                if state is not None or shared or (needs_success and not restored):
                    job_id = 0 if place is None else submission.id + place + upon - start
                    self._table.add(
                        dependency := Dependency(Waiter(submission.id, job_id), upon, needs_success)
                    )
                    if state is None and shared:
                        self.elsewhere.add(upon)
                    elif state is None or state in FINAL:
                        self._settle(dependency, state or State.LOST)
                yield

    def _states(self, ids: range) -> Iterator[tuple[int, State | None]]:
        """Each as it is at the moment, or None for a job that is not there."""
        for start in range(ids.start, ids.stop, _READ_AT_ONCE):
            some = range(start, min(start + _READ_AT_ONCE, ids.stop))
            jobs = {job.id: job for page in self._store.jobs.pages(some, Criteria()) for job in page}
            yield from ((job_id, jobs[job_id].state if job_id in jobs else None) for job_id in some)

    def blocks(self, job: StoredJob) -> bool:
        return self._table.waits(*waiters_of(job))

    def awaited(self, job: StoredJob, own: bool) -> Iterator[Awaited]:
        """What it alone still waits for, or else what its whole submission does."""
        for _, upon, needs_success in self._table.of(waiters_of(job)[own]):
            yield Awaited(upon, needs_success)

    def review(self, job: StoredJob) -> None:
        """For a job that a target has given back, which may have been kept waiting there for what has ended since."""
        for one in chain(*(self._table.of(waiter) for waiter in waiters_of(job))):
            other = self._store.jobs.get(one.upon)
            if one.needs_success and (other is None or other.state in FINAL - {State.SUCCEEDED}):
                self._move_on(job, _cause(one.upon, other.state if other else State.LOST))
                return

    def unblock_if_free(self, submission: int) -> None:
        if submission not in self._arriving and not self._table.waits(Waiter(submission)):
            self._note(Chore("unblock", submission))

    def ended(self, job_id: int, state: State) -> None:
        if self._table.has_dependants(job_id):
            self._note(Chore("tell_dependants", job_id, state))

    def explain(self, job: StoredJob) -> Wait:
        awaited = {
            one.upon for waiter in waiters_of(job) for one in islice(self._table.of(waiter), _MAX_NAMED)
        }
        words = to_ranges(awaited)
        if len(awaited) >= _MAX_NAMED and (span := self._table.span(Waiter(job.submission.id))):
            return Wait("dependency", f"waits for jobs from {span[0]} to {span[1]}")
        if not awaited:
            return Wait("starting", "about to start")
        named = ", ".join(words[:5]) + " and more" * (len(words) > 5)
        return Wait("dependency", f"waits for job{'s' * (len(awaited) > 1)} {named}")

    async def needs_of(self, submission: Submission) -> Needs:
        self._watched.add(needs := Needs(submission.id))
        async for dependency in in_slices(self._table.of(Waiter(submission.id))):
            if self._is_hopeless(dependency):
                needs.unmet = dependency.upon
                break
        return needs

    def own_unmet(self, job: StoredJob) -> int | None:
        """A job that this one alone needs, and that has ended without success."""
        own = self._table.of(Waiter(job.submission.id, job.id))
        return next((one.upon for one in own if self._is_hopeless(one)), None)

    def cancelled_with(self, job: StoredJob) -> Iterator[str]:
        """A few of the jobs and sweeps that were cancelled because it did not succeed, as a command names them."""
        for (first_id, job_id), _, _ in islice(self._table.upon(job.id), _READ_AT_ONCE):
            other = self._store.jobs.get(job_id or first_id)
            if other and (other.state, other.reason_code) == (State.CANCELLED, "dependency"):
                yield str(other.id) if job_id or other.submission.count == 1 else f"sweep:{first_id}"

    def _is_hopeless(self, dependency: Dependency) -> bool:
        other = self._store.jobs.get(dependency.upon)
        return other.state in FINAL if other else dependency.upon not in self.elsewhere

    async def settled(self) -> None:
        """Returns once every ending so far has had its consequences."""
        while self._chores:
            await self._idle.wait()

    async def run(self) -> None:
        while True:
            await self._woken.wait()
            self._woken.clear()
            async for _ in in_slices(self._steps()):
                pass

    def _changed(self, job: StoredJob) -> None:
        if job.state in FINAL:
            self.ended(job.id, job.state)

    def _note(self, chore: Chore) -> None:
        """Most are done in a step or two, and then need not be stored."""
        if chore[:2] in self._pending:
            return
        work = self._carry_out(chore)
        if self._depth < len(_STEPS_AT_ONCE):
            steps, self._depth = _STEPS_AT_ONCE[self._depth], self._depth + 1
            try:
                if sum(1 for _ in islice(work, steps)) < steps:
                    return
            finally:
                self._depth -= 1
        if self._store.chores.add(chore):
            self._take_up(chore, work)

    def _take_up(self, chore: Chore, work: Iterator[None]) -> None:
        self._pending.add(chore[:2])
        self._chores.append((chore, work))
        self._idle.clear()
        self._woken.set()

    def _steps(self) -> Iterator[None]:
        while self._chores:
            chore, work = self._chores[0]
            try:
                next(work)
                self._chores.rotate(-1)
            except StopIteration:
                self._chores.popleft()
                self._pending.remove(chore[:2])
                self._store.chores.done(chore)
            yield
        self._idle.set()

    def _carry_out(self, chore: Chore) -> Iterator[None]:
        if chore.kind == "tell_dependants":
            for dependency in self._table.upon(chore.subject):
                self._settle(dependency, State(chore.detail))
                yield
        elif submission := self._store.submissions.containing(chore.subject):
            for job in self._store.jobs.unfinished(submission.ids):
                self._move_on(job, None if chore.kind == "unblock" else chore.detail)
                yield

    def _move_on(self, job: StoredJob, cause_to_cancel: str | None) -> None:
        if not job.blocked or job.state in FINAL:
            return
        if cause_to_cancel:
            # A target that has the job has its dependencies too, and will give it back.
            if job.life is None:
                self._ledger.cancel(job, cause_to_cancel, "dependency")
        elif job.submission.id not in self._arriving and not self.blocks(job):
            self._ledger.unblock(job)

    def _settle(self, dependency: Dependency, state: State) -> None:
        (submission, job_id), upon, needs_success = dependency
        # One that is not met stays, so that a retry of the dependants waits for it again.
        if met := state is State.SUCCEEDED or not needs_success:
            self._table.remove(dependency)
        cause = _cause(upon, state)
        if job_id:
            if job := self._store.jobs.get(job_id):
                self._move_on(job, None if met else cause)
        elif met:
            self.unblock_if_free(submission)
        else:
            for needs in self._watched:
                if needs.submission == submission:
                    needs.unmet = upon
            if self._store.tallies.any(UNFINISHED, submission):
                self._note(Chore("cancel", submission, cause))


def _cause(upon: int, state: State) -> str:
    return f"it needed job {upon} to succeed, and that ended as {state}"
