"""How many jobs are in each state. Triggers keep the numbers, for each submission and for each user."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from gpuce.model.states import FINAL, State
from gpuce.store.database import Database
from gpuce.store.jobs import Whose

EVERY_ID = range(1, 1 << 62)
_PAGE = 200


class Tally(NamedTuple):
    submission: int
    revision: str
    state: State
    jobs: int


class Tallies:
    def __init__(self, database: Database) -> None:
        self._database = database

    def total(
        self, whose: Whose, states: Collection[State] = tuple(State), submissions: range = EVERY_ID
    ) -> Counter[State]:
        """It reads a row for each user. For some submissions, it reads one for each of those."""
        condition, values = whose.condition()
        table = "totals" if whose.subject is None else "subject_totals"
        if submissions != EVERY_ID or None not in (whose.subject, whose.vo):
            table, condition = "tallies", f"{condition} AND submission BETWEEN ? AND ?"
            values += submissions.start, submissions.stop - 1
        query = f"SELECT state, sum(count) FROM {table} WHERE {among(states)} AND {condition} GROUP BY state"
        counts = dict(self._database.rows(query, *states, *values))
        return Counter({state: counts[state] for state in states if counts.get(state)})

    def has_any(self, whose: Whose, submissions: range) -> bool:
        condition, values = whose.condition()
        chosen = f"{among(tuple(State))} AND submission BETWEEN ? AND ? AND {condition}"
        query = f"SELECT 1 FROM tallies WHERE {chosen} LIMIT 1"
        return bool(self._database.value(query, *State, submissions.start, submissions.stop - 1, *values))

    def last_submission(self, whose: Whose) -> int | None:
        """Of those that still have a job."""
        condition, values = whose.condition()
        query = (
            f"SELECT submission FROM tallies WHERE state = ? AND {condition} ORDER BY submission DESC LIMIT 1"
        )
        return max(
            filter(None, (self._database.value(query, state, *values) for state in State)), default=None
        )

    def windows(self, submissions: range) -> Iterator[range]:
        """The range in parts, each of which holds only a few submissions."""
        query = f"SELECT id FROM submissions WHERE id >= ? AND id < ? ORDER BY id LIMIT 1 OFFSET {_PAGE}"
        start = submissions.start
        while start < submissions.stop:
            stop = self._database.value(query, start, submissions.stop) or submissions.stop
            yield range(start, stop)
            start = stop

    def any(self, states: Collection[State], submission: int | None = None) -> bool:
        query = f"SELECT 1 FROM tallies WHERE {among(states)}"
        if submission is None:
            return bool(self._database.value(f"{query} LIMIT 1", *states))
        return bool(self._database.value(f"{query} AND submission = ? LIMIT 1", *states, submission))

    def by_submission(self, states: Collection[State]) -> Iterator[Tally]:
        """Read a page at a time, with all of a submission's states at one moment."""
        lowest = "SELECT min(submission) FROM tallies WHERE state = ? AND submission >= ?"
        chosen = f"{among(states)} AND submission BETWEEN ? AND ?"
        query = f"SELECT submission, revision, state, count FROM tallies WHERE {chosen}"
        start = 1
        while starts := [first for state in states if (first := self._database.value(lowest, state, start))]:
            first, start = min(starts), min(starts) + _PAGE
            for first_id, revision, state, count in self._database.rows(query, *states, first, start - 1):
                yield Tally(first_id, revision, State(state), count)

    def of(self, submission: int) -> list[Tally]:
        query = f"SELECT revision, state, count FROM tallies WHERE {among(tuple(State))} AND submission = ?"
        rows = self._database.rows(query, *State, submission)
        return [Tally(submission, revision, State(state), count) for revision, state, count in rows]

    def last_ending(self, submission: int) -> float | None:
        query = f"SELECT max(ended_at) FROM tallies WHERE {among(FINAL)} AND submission = ?"
        ended_at: float | None = self._database.value(query, *FINAL, submission)
        return ended_at

    def revisions(self, submission: int) -> list[str]:
        """Those that its jobs have."""
        query = f"SELECT DISTINCT revision FROM tallies WHERE {among(tuple(State))} AND submission = ?"
        return [revision for (revision,) in self._database.rows(query, *State, submission)]

    def submissions(self, states: Collection[State]) -> list[int]:
        return sorted({tally.submission for tally in self.by_submission(states)})


def among(states: Collection[State]) -> str:
    return f"state IN ({', '.join('?' * len(states))})"
