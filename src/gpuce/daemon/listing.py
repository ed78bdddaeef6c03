"""One page of a listing, from this host's queue and the others'.

A page begins after a position, and not at an offset, so jobs that come and go meanwhile shift nothing.
"""

from __future__ import annotations

import re
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from gpuce.api.calls import ListingParams, job_filter
from gpuce.api.listing import Listing, ListingRow, RowGroup, SweepView
from gpuce.daemon.access import Caller
from gpuce.daemon.jobreader import JobReader
from gpuce.daemon.selection import IdWord, select, whose_jobs
from gpuce.daemon.sweepview import job_shown, seconds_run, sweep_view
from gpuce.daemon.views import size_of
from gpuce.model.errors import Refused
from gpuce.model.job import StoredJob
from gpuce.model.ordering import Ordering, Place
from gpuce.model.states import State
from gpuce.model.users import user_name
from gpuce.queue.queue import Queue
from gpuce.store.listing import GROUPS, GroupSearch
from gpuce.store.selection import Selection
from gpuce.system.slices import in_slices

# A page ends once it is this large.
PAGE_BYTES = 4 << 20
_JOBS = "jobs"


class _Found(NamedTuple):
    """What is to have a row: a submission of a group, or else a job."""

    reader: JobReader
    id: int
    group: RowGroup | None = None

    @property
    def position(self) -> str:
        return f"{self.group or _JOBS}.{self.id}"


class Lister:
    def __init__(self, readers: Sequence[JobReader], caller: Caller, params: ListingParams) -> None:
        if params["mine"] and params["user"] is not None:
            raise Refused("give either mine or user")
        self._readers, self._caller, self._params = readers, caller, params
        self._user = caller.principal.user if params["mine"] else params["user"]
        # One more than is wanted shows whether another page follows.
        self._enough = params["limit"] + 1

    async def page(self, queue: Queue) -> Listing:
        cursor = queue.changes.cursor  # First, so that a change meanwhile is not missed.
        found, room = await self._find(), PAGE_BYTES
        rows: list[ListingRow] = []
        following = None
        async for number, one in in_slices(enumerate(found)):
            if number == self._params["limit"] or room < 0:
                following = found[number - 1].position
                break
            if row := await self._row(one):
                rows.append(row)
                room -= _size_of(row)
        outside = (
            +queue.site.held_outside if queue.site.home.system and not self._caller.principal.subject else {}
        )
        return {
            "rows": rows,
            "next": following,
            "counts": await self._counts(),
            "sweep": await self._opened_sweep(),
            "gpus_outside": {user_name(uid): count for uid, count in outside.items()},
            "cursor": cursor,
        }

    async def _find(self) -> list[_Found]:
        params = self._params
        wanted: ListingParams = {**params, "user": self._user}
        selections = {
            reader: await select(reader.store, self._caller, wanted, looking=True) for reader in self._readers
        }
        if params["sort"] is not None:
            return await self._sorted_jobs(selections, Ordering(params["sort"]), self._position([_JOBS])[1])
        if params["flat"] or params["ids"] is not None:
            after = self._position([_JOBS])[1] or 0
            jobs = [
                _Found(reader, job.id)
                for reader, selection in selections.items()
                for job in await selection.first(self._enough, after)
            ]
            return _in_order(jobs, newest_first=False)
        return await self._submissions(selections)

    def _position(self, parts: Sequence[str]) -> tuple[int, int | None]:
        """Which of these parts the page begins in, and after which id."""
        if (page := self._params["page"]) is None:
            return 0, None
        match = re.fullmatch(r"([a-z]+)(?:\.([0-9]{1,18}))?", page)
        if not match or match[1] not in parts:
            raise Refused(f"{page[:60]!r} is not a page of this listing; give the `next` of the page before")
        return parts.index(match[1]), int(match[2]) if match[2] else None

    async def _submissions(self, selections: dict[JobReader, Selection]) -> list[_Found]:
        found: list[_Found] = []
        start, after = self._position(groups := list(GROUPS))
        for group in groups[start:]:
            # One of these may have moved on to this group meanwhile.
            listed = {one.id for one in found}
            of_group: list[_Found] = []
            for reader, selection in selections.items():
                search, missing = (
                    GroupSearch(reader.store, selection.criteria, group),
                    self._enough - len(found),
                )
                async for first in in_slices(search.after(after) if selection.ranges else ()):
                    if first is not None and first not in listed:
                        of_group.append(_Found(reader, first, group))
                        if not (missing := missing - 1):
                            break
            found += _in_order(of_group, newest_first=group == "ended")
            if len(found) >= self._enough:
                break
            after = None
        return found

    async def _sorted_jobs(
        self, selections: dict[JobReader, Selection], ordering: Ordering, after: int | None
    ) -> list[_Found]:
        """It looks at every job, and keeps only the best few."""
        start = None if after is None else self._place_of_id(ordering, after)
        best: list[tuple[Place, _Found]] = []
        for reader, selection in selections.items():
            async for job in _jobs_of(selection):
                place = self._place(ordering, reader, job)
                is_too_late = len(best) >= self._enough and ordering.follows(place, best[-1][0])
                if not is_too_late and (start is None or ordering.follows(place, start)):
                    at = bisect_left(best, True, key=lambda pair: ordering.follows(pair[0], place))
                    best.insert(at, (place, _Found(reader, job.id)))
                    del best[self._enough :]
        ordering.check()
        return [one for _, one in best]

    def _place(self, ordering: Ordering, reader: JobReader, outline: StoredJob) -> Place:
        """Others' parameters and results are private, and must not show through the order."""
        if not self._caller.may_see(outline) or (job := reader.store.jobs.get(outline.id)) is None:
            return ordering.place(outline.id, {}, None)
        receipt = reader.store.history.last_receipt(job) if job.life or job.ended_at else None
        return ordering.place(job.id, job.params, receipt.get("result") if receipt else None)

    def _place_of_id(self, ordering: Ordering, job_id: int) -> Place:
        whose = whose_jobs(self._caller, looking=True)
        for reader in self._readers:
            job = reader.store.jobs.first(range(job_id, job_id + 1))
            if job and whose.includes(job.submission.owner):
                return self._place(ordering, reader, job)
        raise Refused(f"job {job_id}, which ended the page before, has gone; start at the first page again")

    async def _row(self, found: _Found) -> ListingRow | None:
        """None if it has been purged meanwhile."""
        reader, store = found.reader, found.reader.store
        submission = store.submissions.outline_containing(found.id) if found.group else None
        if submission and submission.count > 1:
            if (sweep := await sweep_view(reader, self._caller, submission)) is None:
                return None
            group, seconds = _group_of(sweep["counts"]), _seconds_of(sweep)
            return {"id": found.id, "group": group, "job": None, "sweep": sweep, "seconds": seconds}
        job = store.jobs.first(range(found.id, found.id + 1))
        if job is None or (view := await job_shown(reader, self._caller, job)) is None:
            return None
        group, seconds = _group_of([view["state"]]), await seconds_run(store, self._caller, job)
        return {"id": found.id, "group": group, "job": view, "sweep": None, "seconds": seconds}

    async def _counts(self) -> dict[str, int]:
        total = Counter[State]()
        for reader in self._readers:
            theirs = await select(reader.store, self._caller, job_filter(user=self._user), looking=True)
            if theirs.ranges:
                total += reader.store.tallies.total(theirs.criteria.whose)
        return {state.value: total[state] for state in State if total[state]}

    async def _opened_sweep(self) -> SweepView | None:
        texts = self._params["ids"] or []
        if len(texts) != 1 or not (word := IdWord.parse(texts[0])).is_sweep:
            return None
        whose = whose_jobs(self._caller, looking=True)
        for reader in self._readers:
            submission = reader.store.submissions.outline_containing(word.ids.start)
            if submission and submission.sweep and whose.includes(submission.owner):
                return await sweep_view(reader, self._caller, submission)
        return None


async def _jobs_of(selection: Selection) -> AsyncIterator[StoredJob]:
    async for page in selection.pages():
        async for job in in_slices(page):
            yield job


def _in_order(found: list[_Found], newest_first: bool) -> list[_Found]:
    """While a submission moves between hosts, both have it. The first reader is this host's."""
    once = {one.id: one for one in reversed(found)}
    return [once[first] for first in sorted(once, reverse=newest_first)]


def _group_of(states: Collection[str]) -> RowGroup:
    return next((group for group, its in GROUPS.items() if any(state in its for state in states)), "ended")


def _seconds_of(sweep: SweepView) -> float | None:
    if sweep["started_at"] is None:
        return None
    end = datetime.fromisoformat(sweep["ended_at"]).timestamp() if sweep["ended_at"] else time.time()
    return max(end - datetime.fromisoformat(sweep["started_at"]).timestamp(), 0)


def _size_of(row: ListingRow) -> int:
    if sweep := row["sweep"]:
        return len(sweep["name"]) + sum(map(len, sweep["params"]))
    return size_of(row["job"]) if row["job"] else 0
