"""How many jobs are in each state. Triggers keep the numbers, for each submission."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from gpuce.model.states import State
from gpuce.store.database import Database
from gpuce.store.jobs import Whose

EVERY_ID = range(1, 1 << 62)


class Tallies:
    def __init__(self, database: Database) -> None:
        self._database = database

    def total(
        self, whose: Whose, states: Collection[State] = tuple(State), submissions: range = EVERY_ID
    ) -> Counter[State]:
        condition, values = whose.condition()
        query = (
            f"SELECT sum(count) FROM tallies WHERE state = ? AND submission BETWEEN ? AND ? AND {condition}"
        )
        bounds = submissions.start, submissions.stop - 1
        return +Counter(
            {state: self._database.value(query, state, *bounds, *values) or 0 for state in states}
        )

    def any(self, states: Collection[State], submission: int | None = None) -> bool:
        query = f"SELECT 1 FROM tallies WHERE state IN ({', '.join('?' * len(states))})"
        if submission is None:
            return bool(self._database.value(f"{query} LIMIT 1", *states))
        return bool(self._database.value(f"{query} AND submission = ? LIMIT 1", *states, submission))

    def by_submission(self, states: Collection[State]) -> list[tuple[int, State, int]]:
        query = (
            f"SELECT submission, state, count FROM tallies WHERE state IN ({', '.join('?' * len(states))})"
        )
        return [
            (first_id, State(state), count) for first_id, state, count in self._database.rows(query, *states)
        ]

    def submissions(self, states: Collection[State]) -> list[int]:
        return sorted({first_id for first_id, _, _ in self.by_submission(states)})
