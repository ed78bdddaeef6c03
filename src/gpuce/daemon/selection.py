"""Which jobs a request means. Every request passes through here, so this holds the one ownership check."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from gpuce.daemon.access import Caller
from gpuce.model.errors import Forbidden, NotFound, Refused, suggestion
from gpuce.model.job import Job
from gpuce.model.states import State
from gpuce.store import names
from gpuce.store.ledger import Ledger

_LAST_ID = 1 << 62


class Selection:
    """Ids, ranges and `sweep:N`, or all of the principal's jobs; then narrowed by name and state."""

    def __init__(
        self,
        ledger: Ledger,
        caller: Caller,
        looking: bool = False,
        ids: Sequence[str] | None = None,
        name: str | None = None,
        states: Sequence[str] = (),
        strict: bool = True,
        ended_before: float | None = None,
    ) -> None:
        """`looking` is for calls that change nothing. With `strict`, an id or range with no job is refused."""
        self._ledger = ledger
        principal = caller.principal
        # Everyone on the machine sees the queue. An administrator controls others' jobs only by naming them.
        self._clause, self._values = "1", list[object]()
        if principal.subject is not None:
            self._clause, self._values = (
                "uid = ? AND subject = ?",
                [principal.uid, os.fsencode(principal.subject)],
            )
        elif not looking and not (caller.admin and ids is not None):
            self._clause, self._values = "uid = ?", [principal.uid]
        self._sees_all = principal.subject is None
        # The jobs that were named one by one, and so deserve a word if they cannot be acted on.
        self.named: set[int] = set()
        self._ranges = (
            [(1, _LAST_ID)] if ids is None else _merged([self._parse(word, strict) for word in ids])
        )
        if name is not None:
            # Others' names are private, so they must not show through a search either.
            self._clause += " AND name = ? AND (uid = ? OR ?)"
            self._values += [os.fsencode(name), principal.uid, caller.admin]
        if ended_before is not None:
            self._clause += " AND ended_at < ?"
            self._values.append(ended_before)
        for state in states:
            if state not in set(State):
                raise Refused(
                    f"unknown state {state!r}{suggestion(state, State) or '; there are ' + ', '.join(State)}"
                )
        if states:
            self._clause += f" AND state IN ({', '.join('?' * len(states))})"
            self._values += states

    def rows(self, columns: str, tail: str = "", *values: object) -> list[Any]:
        """Runs a query for each range. `tail` goes on from the WHERE clause."""
        query = f"SELECT {columns} FROM jobs WHERE id BETWEEN ? AND ? AND {self._clause} {tail}"
        database = self._ledger.database
        return [
            row for bounds in self._ranges for row in database.rows(query, *bounds, *self._values, *values)
        ]

    def first(self, clause: str, *values: object) -> list[Job]:
        """The first few in some order, whatever their ids. `clause` has the ORDER BY and the LIMIT."""
        return self._ledger.jobs.where(f"{self._clause} AND {clause}", *self._values, *values)

    def counts(self) -> Counter[str]:
        """Of all its jobs, whatever their ids."""
        query = f"SELECT count(*) FROM jobs WHERE {self._clause} AND state = ?"
        return +Counter(
            {str(state): self._ledger.database.value(query, *self._values, state) for state in State}
        )

    def ids(self, condition: str = "1") -> list[int]:
        return sorted(job_id for (job_id,) in self.rows("id", f"AND {condition}"))

    def jobs(self, after: int = 0) -> Iterator[Job]:
        """In the order of their ids, a few in memory at a time."""
        clause = (
            f"id BETWEEN ? AND ? AND +{self._clause.replace('AND state', 'AND +state')} ORDER BY id LIMIT 500"
        )
        for first, last in self._ranges:
            first = max(first, after + 1)
            while page := self._ledger.jobs.where(clause, first, last, *self._values):
                yield from page
                first = page[-1].id + 1

    def _parse(self, word: str, strict: bool) -> tuple[int, int]:
        match = re.fullmatch(r"(sweep:)?([0-9]{1,18})(?:-([0-9]{1,18}))?", str(word).strip())
        if not match or (match[1] and match[3]):
            raise Refused(f"{word!r} is not a job's id, a range such as 12-40, or a sweep such as sweep:12")
        first, last = int(match[2]), int(match[3] or match[2])
        database = self._ledger.database
        if match[1]:
            start = database.value("SELECT max(id) FROM submissions WHERE id <= ?", first)
            if start is not None and first in (ids := self._ledger.jobs.submission(start).ids):
                first, last = ids[0], ids[-1]
        elif not match[3]:
            self.named.add(first)
        query = "SELECT 1 FROM jobs WHERE id BETWEEN ? AND ?"
        if strict and not database.value(f"{query} AND {self._clause} LIMIT 1", first, last, *self._values):
            if self._sees_all and database.value(f"{query} LIMIT 1", first, last):
                raise Forbidden(f"job {word} is another user's")
            raise NotFound(self._absent(word, first) if self._sees_all else f"there is no job {word}")
        return first, last

    def _absent(self, word: str, first: int) -> str:
        home = self._ledger.home
        origin = names.origin(home, first)
        if origin is not None and not home.is_own(origin[1]):
            return f"job {word} was submitted on {origin[1]}; ask there"
        purged = (
            "it has been purged, or its target refused it"
            if origin
            else "`gpuce ls --all` lists those that there are"
        )
        return f"there is no {'pretend ' if home.pretend else ''}job {word}; {purged}"


def _merged(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return merged
