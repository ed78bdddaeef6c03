"""The questions that reports and APEL ask of one `usage` table."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from math import inf
from typing import Literal, NamedTuple

from gpuce.model.usage import RunUsage
from gpuce.store.accounts.corrections import Corrected
from gpuce.store.accounts.faults import MISDATED, UNREPORTABLE, fault_in, latest_end
from gpuce.store.usage import EXTRAS, from_rows, selection, storable

# `allocation` is the store of a daemon that shared out a batch job's devices.
Origin = Literal["own", "allocation", "imported"]
# Jobs; the device-seconds held, measured, used and idle; and joules.
Amounts = tuple[int, float, float, float, float, float | None]

# Leaves out the rows that are counted elsewhere, or not at all.
_ONCE = "rowid NOT IN left_out"
_IN_GROUP = "user = ? AND vo IS ? AND model IS ? AND target = ?"
# For the period from ?1 to ?2, of which `f` is a run's part. The index is ordered by the end, and no run that
# overlaps the period ends after ?3. The last column is that bound for the period before.
_SUMS = f"""
    SELECT ifnull(sum(ifnull({{jobs}}, 1)) FILTER (WHERE part = 0 AND ended_at <= ?2), 0),
        total(devices * (ended_at - started_at) * f), total(measured_seconds * f), total(used_seconds * f),
        total({{idle_part}} * devices * (ended_at - started_at) * f), sum(energy_joules * f),
        max(ended_at) FILTER (WHERE started_at < ?1)
    FROM (
        SELECT *, CASE WHEN started_at >= ?1 AND ended_at <= ?2 THEN 1
            ELSE (min(ended_at, ?2) - max(started_at, ?1)) / (ended_at - started_at) END AS f
        FROM usage WHERE user = ?4 AND vo IS ?5 AND model IS ?6 AND target = ?7
            AND ended_at > ?1 AND ended_at <= ?3 AND (started_at < ?2 OR ended_at = ?2) AND {_ONCE}
    )
"""
_LAST_END = f"""
    SELECT ended_at FROM usage WHERE {_IN_GROUP} AND ended_at <= ? AND {_ONCE} ORDER BY ended_at DESC LIMIT 1
"""
# A run's rows follow one another, from its part 0.
_ROWS_OF_RUN = """
    rowid >= ?1 AND rowid < ifnull((SELECT rowid FROM usage WHERE rowid > ?1 AND part = 0 ORDER BY rowid LIMIT 1), 9e18)
"""
_LEAVE_OUT_RUN = f"INSERT OR IGNORE INTO left_out SELECT rowid FROM usage WHERE {_ROWS_OF_RUN}"


class UsageGroup(NamedTuple):
    user: str
    vo: str | None
    model: str | None
    target: str


class FaultyRun(NamedTuple):
    """Its fields may be of any type."""

    run: RunUsage
    fault: str


class UsageRecords:
    """All that is read through it is of one moment.

    It has either runs as they were stored or, if there are any `corrected`, what stands of those.
    """

    def __init__(
        self, connection: sqlite3.Connection, origin: Origin, corrected: Sequence[Corrected] = ()
    ) -> None:
        self._connection = connection
        self.origin = origin
        self.corrected = corrected
        columns = {name for _, name, *_ in connection.execute("PRAGMA table_info(usage)")}
        self._select = f"SELECT {selection(columns)} FROM usage"
        self._sums = _SUMS.format_map({name: name if name in columns else "NULL" for name in EXTRAS})

    def groups(self, user: str | None = None) -> Iterator[UsageGroup]:
        return self._groups(() if user is None else (storable(user),))

    def last_end(self, group: UsageGroup, by: float) -> float | None:
        found = self._connection.execute(_LAST_END, (*group, by)).fetchone()
        return found[0] if found else None

    def leave_out(self, condition: str, *values: object) -> bool:
        """The whole of each run that has such a row. Returns whether any was not left out already."""
        firsts = self._first_rows(condition, values)
        for first in firsts:
            self._connection.execute(_LEAVE_OUT_RUN, first)
        return bool(firsts)

    def leave_out_faulty(self) -> list[FaultyRun]:
        return self._leave_out_faulty("TRUE", ())

    def leave_out_unreportable(self, user: str | None, since: float) -> list[FaultyRun]:
        """Those whose faults would show in a report on that user, or on all, from that time on."""
        chosen = "ifnull(+user = ?, TRUE) AND +ended_at > ?"
        return self._leave_out_faulty(f"{UNREPORTABLE} AND {chosen}", (storable(user), since or -inf))

    def leave_out_future(self, group: UsageGroup) -> list[FaultyRun]:
        """The one fault of that kind that no index can hold."""
        firsts = self._first_rows(f"{_IN_GROUP} AND ended_at > ?", (*group, latest_end()))
        return [FaultyRun(self._leave_out(first), MISDATED) for (first,) in firsts]

    def leave_out_other_subjects(self, user: str, subject: str) -> None:
        query = "INSERT OR IGNORE INTO left_out SELECT rowid FROM usage WHERE user = ? AND subject IS NOT ?"
        self._connection.execute(query, (user, storable(subject)))

    def amounts(
        self, group: UsageGroup, since: float, until: float, last_end: float
    ) -> tuple[Amounts, float | None]:
        """A group's use within a period, given that no run which overlaps it ends after `last_end`.

        With it comes the last end among those runs that began earlier, if any did.
        """
        row = self._connection.execute(self._sums, (since, until, last_end, *group)).fetchone()
        return row[:-1], row[-1]

    def runs_ending(self, since: float, until: float) -> Iterator[RunUsage]:
        return self.runs_ending_in([(since, until)])

    def runs_ending_in(self, periods: Iterable[tuple[float, float]]) -> Iterator[RunUsage]:
        within = " OR ".join(f"ended_at >= {since!r} AND ended_at < {until!r}" for since, until in periods)
        return from_rows(
            self._connection.execute(f"{self._select} WHERE ({within}) AND {_ONCE} ORDER BY rowid")
        )

    def runs_of(self, ids: Sequence[str], user: str | None) -> Iterator[RunUsage]:
        """With no ids, or no user, any will do."""
        chosen = "(?1 = '[]' OR native_id IN (SELECT value FROM json_each(?1))) AND (?2 IS NULL OR user = ?2)"
        values = json.dumps(list(map(storable, ids))), storable(user)
        return from_rows(
            self._connection.execute(f"{self._select} WHERE {chosen} AND {_ONCE} ORDER BY rowid", values)
        )

    def has_run(self, system: str, native_id: str, ended_at: float) -> bool:
        query = "SELECT 1 FROM usage WHERE system = ? AND native_id = ? AND ended_at = ?"
        return self._connection.execute(query, (system, native_id, ended_at)).fetchone() is not None

    def _leave_out_faulty(self, condition: str, values: Sequence[object]) -> list[FaultyRun]:
        query = f"SELECT rowid - part, {fault_in()} AS fault FROM usage WHERE {condition} AND fault NOTNULL AND {_ONCE}"
        found = dict(self._connection.execute(query, values))
        return [FaultyRun(self._leave_out(first), fault) for first, fault in found.items()]

    def _first_rows(self, condition: str, values: Sequence[object]) -> list[tuple[int]]:
        query = f"SELECT DISTINCT rowid - part FROM usage WHERE {condition} AND {_ONCE}"
        return self._connection.execute(query, values).fetchall()

    def _leave_out(self, first: int) -> RunUsage:
        self._connection.execute(_LEAVE_OUT_RUN, [first])
        return next(from_rows(self._connection.execute(f"{self._select} WHERE {_ROWS_OF_RUN}", [first])))

    def _groups(self, known: tuple[str | None, ...]) -> Iterator[UsageGroup]:
        """Those whose first fields are `known`. It leaps through the index, where DISTINCT would read all of it."""
        if len(known) == len(UsageGroup._fields):
            yield UsageGroup._make(known)
            return
        *outer, column = UsageGroup._fields[: len(known) + 1]
        within = "".join(f"{name} IS ? AND " for name in outer)
        query = f"SELECT {column} FROM usage WHERE {within}{{}} ORDER BY {column} LIMIT 1"
        found = self._connection.execute(query.format("1"), known).fetchone()
        while found:
            yield from self._groups(known + found)
            # NULL comes first, and the empty text next.
            sign, last = (">=", "") if found[0] is None else (">", found[0])
            found = self._connection.execute(query.format(f"{column} {sign} ?"), (*known, last)).fetchone()
