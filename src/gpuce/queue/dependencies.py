"""Jobs that wait for others: unblocking or cancelling them as those end, and so on down the chain.

One ending may bear on a million jobs. So only a few steps of each consequence are taken at once. The rest is
stored as a chore, and done in slices, every chore in its turn.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple
from weakref import WeakSet

from gpuce.model.ids import to_ranges
from gpuce.model.job import StoredJob, Submission, Wait
from gpuce.model.states import FINAL, UNFINISHED, State
from gpuce.queue.ledger import Ledger
from gpuce.store.chores import Chore
from gpuce.store.jobs import Criteria
from gpuce.store.store import Store
from gpuce.system.slices import in_slices

# For an ending, for each submission that waits for it, and so on for what those end in turn.
_STEPS_AT_ONCE = 5, 5, 2, 2
_MAX_NAMED = 500


class After(NamedTuple):
    """Jobs to wait for."""

    start: int
    stop: int
    needs_success: bool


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
        self._chores: deque[tuple[Chore, Iterator[None]]] = deque()
        self._pending: set[tuple[str, int]] = set()
        self._watched: WeakSet[Needs] = WeakSet()
        self._depth = 0
        self._woken, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()
        for chore in store.chores.pending():
            if chore.kind != "forget_variables":
                self._take_up(chore, self._carry_out(chore))
        ledger.listeners.append(self._changed)

    def add(self, submission: Submission, after: Iterable[After], restored: bool) -> Iterator[None]:
        """For a submission that is arriving. Where two name one job, the later counts."""
        for start, stop, needs_success in after:
            ids, first_absent = range(start, min(stop, submission.id)), start
            for page in self._store.jobs.pages(ids, Criteria()):
                for upon in page:
                    first_absent += upon.id == first_absent
                    self._table.add(submission.id, upon.id, needs_success)
                    if upon.state in FINAL:
                        self._settle(submission.id, upon.id, needs_success, upon.state)
                yield
            # It was purged a moment ago, and may have failed. A restored submission may have outlived it by months.
            if first_absent in ids and needs_success and not restored:
                self._table.add(submission.id, first_absent, needs_success)
                self._settle(submission.id, first_absent, needs_success, State.LOST)

    def unblock_if_free(self, submission: int) -> None:
        if submission not in self._arriving and self._table.span(submission) is None:
            self._note(Chore("unblock", submission))

    def ended(self, job_id: int, state: State) -> None:
        if self._table.has_dependants(job_id):
            self._note(Chore("tell_dependants", job_id, state))

    def explain(self, job: StoredJob) -> Wait:
        awaited = [upon for upon, _ in islice(self._table.awaited(job.submission.id), _MAX_NAMED)]
        words = to_ranges(awaited)
        if len(awaited) == _MAX_NAMED and (span := self._table.span(job.submission.id)):
            return Wait("dependency", f"waits for jobs from {span[0]} to {span[1]}")
        if not awaited:
            return Wait("starting", "about to start")
        named = ", ".join(words[:5]) + " and more" * (len(words) > 5)
        return Wait("dependency", f"waits for job{'s' * (len(awaited) > 1)} {named}")

    async def needs_of(self, submission: Submission) -> Needs:
        self._watched.add(needs := Needs(submission.id))
        async for upon, _ in in_slices(self._table.awaited(submission.id)):
            if (other := self._store.jobs.get(upon)) is None or other.state in FINAL:
                needs.unmet = upon
                break
        return needs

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
            for waiting, needs_success in self._table.dependants(chore.subject):
                self._settle(waiting, chore.subject, needs_success, State(chore.detail))
                yield
        elif submission := self._store.submissions.containing(chore.subject):
            for job in self._store.jobs.unfinished(submission.ids):
                if job.blocked and job.state not in FINAL and job.life is None:
                    if chore.kind == "unblock":
                        self._ledger.unblock(job)
                    else:
                        self._ledger.cancel(job, chore.detail, "dependency")
                yield

    def _settle(self, waiting: int, upon: int, needs_success: bool, state: State) -> None:
        if state is State.SUCCEEDED or not needs_success:
            self._table.remove(waiting, upon)
            self.unblock_if_free(waiting)
            return
        for needs in self._watched:
            if needs.submission == waiting:
                needs.unmet = upon
        if self._store.tallies.any(UNFINISHED, waiting):
            # The dependency stays, so that a retry of the dependants waits for it again.
            self._note(
                Chore("cancel", waiting, f"it needed job {upon} to succeed, and that ended as {state}")
            )
