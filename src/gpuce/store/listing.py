"""The submissions that a listing has a row for. The tallies lead the search, so a sweep's size does not count."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from gpuce.api.listing import RowGroup
from gpuce.model.states import FINAL, State
from gpuce.store.database import to_json
from gpuce.store.jobs import Criteria, Whose
from gpuce.store.store import Store
from gpuce.store.tallies import EVERY_ID, among

GROUPS: dict[RowGroup, Collection[State]] = {
    "running": (State.RUNNING, State.SUSPENDED),
    "waiting": (State.WAITING, State.HELD),
    "ended": FINAL,
}
_AT_ONCE = 100


class GroupSearch:
    """For the submissions of one group that have a job which meets the criteria."""

    def __init__(self, store: Store, criteria: Criteria, group: RowGroup) -> None:
        self._store, self._criteria, self._group = store, criteria, group
        self._newest_first = group == "ended"

    def after(self, position: int | None) -> Iterator[int | None]:
        """Their ids in order, and None for each step of the search, so that it can be interrupted."""
        if position is None:
            position = EVERY_ID.stop if self._newest_first else 0
        while candidates := self._candidates(position):
            for ids in self._plausible(candidates):
                if len(ids) > 1 and self._criteria.tells_jobs_apart:
                    yield from self._if_a_job_matches(ids)
                else:
                    yield ids.start
            position = candidates[-1]
            yield None

    def _candidates(self, position: int) -> list[int]:
        if self._criteria.states:
            # Whatever comes before the next that has a wanted state is passed over unread.
            if not (wanted := self._having(self._criteria.states, position, 1)):
                return []
            position = wanted[0] + (1 if self._newest_first else -1)
        return self._having(GROUPS[self._group], position, _AT_ONCE)

    def _having(self, states: Collection[State], position: int, limit: int) -> list[int]:
        # No index has the subjects, so they are left to `_plausible`.
        owner, values = Whose(self._criteria.whose.uid).condition()
        beyond = "< ? ORDER BY submission DESC" if self._newest_first else "> ? ORDER BY submission"
        query = f"SELECT DISTINCT submission FROM tallies WHERE state = ? AND {owner} AND submission {beyond} LIMIT ?"
        rows = self._store.database.rows
        found = {first for state in states for (first,) in rows(query, state, *values, position, limit)}
        return sorted(found, reverse=self._newest_first)[:limit]

    def _plausible(self, candidates: list[int]) -> list[range]:
        """Each as its jobs' ids. It is certain for all but a sweep whose jobs the criteria tell apart."""
        criteria, groups = self._criteria, list(GROUPS)
        wanted = criteria.states or GROUPS[self._group]
        earlier = [state for group in groups[: groups.index(self._group)] for state in GROUPS[group]]
        of_tally, tally_values = Criteria(criteria.whose, targets=criteria.targets).condition()
        of_job, job_values = (criteria if criteria.tells_jobs_apart else Criteria()).condition()
        tally = "SELECT 1 FROM tallies WHERE submission = one.id"
        query = f"""
            SELECT id, count FROM submissions AS one WHERE id IN (SELECT value FROM json_each(?))
                AND (count > 1 OR EXISTS (SELECT 1 FROM jobs WHERE jobs.id = one.id AND {of_job}))
                AND EXISTS ({tally} AND {among(wanted)} AND {of_tally})
                AND NOT EXISTS ({tally} AND {among(earlier)})
        """
        rows = self._store.database.rows(
            query, to_json(candidates), *job_values, *wanted, *tally_values, *earlier
        )
        return [range(first, first + count) for first, count in sorted(rows, reverse=self._newest_first)]

    def _if_a_job_matches(self, ids: range) -> Iterator[int | None]:
        for matches in self._store.jobs.states(ids, self._criteria):
            if matches:
                yield ids.start
                return
            yield None
