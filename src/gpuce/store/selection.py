"""Some of a store's jobs. Whatever may read many of them does so in slices."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

from gpuce.model.ids import IdRanges
from gpuce.model.job import StoredJob
from gpuce.model.states import State
from gpuce.store.jobs import Criteria
from gpuce.store.store import Store
from gpuce.system.slices import in_slices


@dataclass(frozen=True, eq=False)
class Selection:
    store: Store
    # In order, and with no overlap.
    ranges: list[range]
    criteria: Criteria
    # The jobs that were named one by one, and so deserve a word if they cannot be acted on.
    named: frozenset[int] = frozenset()
    # Whether its pages may have only outlines of the jobs.
    outlines: bool = False

    def may_include(self, job: StoredJob) -> bool:
        """By its id and owner alone."""
        place = bisect_right(self.ranges, job.id, key=lambda ids: ids.start)
        return (
            place > 0
            and job.id in self.ranges[place - 1]
            and self.criteria.whose.includes(job.submission.owner)
        )

    def only(self, states: Collection[State]) -> Selection:
        """Narrowed to those in one of these states."""
        kept = [state for state in states if not self.criteria.states or state in self.criteria.states]
        return replace(self, ranges=self.ranges if kept else [], criteria=self.criteria._replace(states=kept))

    def with_open_attempts(self) -> list[StoredJob]:
        return list(filter(self.may_include, self.store.jobs.with_open_attempts(self.criteria)))

    async def pages(self, after: int = 0) -> AsyncIterator[list[StoredJob]]:
        """In the order of their ids, a few in memory at a time. A range with no jobs counts as a step too."""
        left = islice(self.ranges, bisect_right(self.ranges, after, key=lambda ids: ids.stop), None)
        later = (range(max(ids.start, after + 1), ids.stop) for ids in left)
        async for page in in_slices(
            page
            for ids in later
            for page in chain(self.store.jobs.pages(ids, self.criteria, self.outlines), [[]])
        ):
            if page:
                yield page

    async def first(self, count: int, after: int = 0) -> list[StoredJob]:
        jobs: list[StoredJob] = []
        async for page in self.pages(after):
            if len(jobs := jobs + page) >= count:
                break
        return jobs[:count]

    async def ids(self) -> IdRanges:
        await self.add_ids_to(found := IdRanges())
        return found

    async def add_ids_to(self, found: IdRanges) -> None:
        async for page in self._states(self.ranges):
            found.update(job_id for job_id, _ in page)

    async def counts(self) -> Counter[State]:
        """Of a selection that is narrowed only by owner."""
        counts: Counter[State] = Counter()
        async for ids in in_slices(self.ranges):
            # The tallies are of whole submissions, so those that the range cuts are counted job by job.
            first, last = (self.store.submissions.outline_containing(end) for end in (ids[0], ids[-1]))
            start = min(first.ids.stop, ids.stop) if first and first.id < ids.start else ids.start
            stop = max(last.id, start) if last and last.ids.stop > ids.stop else ids.stop
            async for window in in_slices(self.store.tallies.windows(range(start, stop))):
                counts += self.store.tallies.total(self.criteria.whose, submissions=window)
            async for page in self._states([range(ids.start, start), range(stop, ids.stop)]):
                counts.update(
                    {State(state): count for state, count in Counter(state for _, state in page).items()}
                )
        return counts

    async def last_unfinished(self) -> StoredJob | None:
        """Of a selection that is narrowed only by owner."""
        async for job_id in in_slices(self._last_unfinished()):
            if job_id is not None:
                return self.store.jobs.get(job_id)
        return None

    def _last_unfinished(self) -> Iterator[int | None]:
        """None for each step of the search."""
        for ids in reversed(self.ranges):
            while (job_id := self.store.jobs.last_unfinished(ids)) and (
                submission := self.store.submissions.outline_containing(job_id)
            ):
                yield job_id if self.criteria.whose.includes(submission.owner) else None
                ids = range(ids.start, submission.id)
            yield None

    def _states(self, ranges: Iterable[range]) -> AsyncIterator[list[tuple[int, str]]]:
        return in_slices(
            page for ids in ranges if ids for page in chain(self.store.jobs.states(ids, self.criteria), [[]])
        )
