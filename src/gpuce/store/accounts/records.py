"""The questions that reports and APEL ask of one `usage` table."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from typing import Literal, NamedTuple

from gpuce.model.usage import RunUsage
from gpuce.store.usage import from_rows

# `allocation` is the store of a daemon that shared out a batch job's devices.
Origin = Literal["own", "allocation", "imported"]
# Jobs; the device-seconds held, measured and used; and joules.
Amounts = tuple[int, float, float, float, float | None]

# Leaves out the rows that `sources` has found to be counted elsewhere.
_ONCE = "rowid NOT IN repeated"
# For the period from ?1 to ?2, of which `f` is a run's part. The index is ordered by the end, and no run that
# overlaps the period ends after ?3. The last column is that bound for the period before.
_SUMS = f"""
    SELECT count(*) FILTER (WHERE part = 0 AND ended_at <= ?2), total(devices * (ended_at - started_at) * f),
        total(measured_seconds * f), total(used_seconds * f), sum(energy_joules * f),
        max(ended_at) FILTER (WHERE started_at < ?1)
    FROM (
        SELECT *, CASE WHEN started_at >= ?1 AND ended_at <= ?2 THEN 1
            ELSE (min(ended_at, ?2) - max(started_at, ?1)) / (ended_at - started_at) END AS f
        FROM usage WHERE user = ?4 AND vo IS ?5 AND model IS ?6 AND target = ?7
            AND ended_at > ?1 AND ended_at <= ?3 AND (started_at < ?2 OR ended_at = ?2) AND {_ONCE}
    )
"""
# Asked for apart, each takes one step in the index.
_ENDS = """
    SELECT (SELECT min(ended_at) FROM usage WHERE user = ?1 AND vo IS ?2 AND model IS ?3 AND target = ?4),
        (SELECT max(ended_at) FROM usage WHERE user = ?1 AND vo IS ?2 AND model IS ?3 AND target = ?4)
"""


class UsageGroup(NamedTuple):
    user: str
    vo: str | None
    model: str | None
    target: str


class UsageRecords:
    """All that is read through it is of one moment."""

    def __init__(self, connection: sqlite3.Connection, origin: Origin) -> None:
        self._connection = connection
        self.origin = origin

    def groups(self) -> Iterator[UsageGroup]:
        return self._groups(())

    def first_and_last_end(self, group: UsageGroup) -> tuple[float, float]:
        first, last = self._connection.execute(_ENDS, group).fetchone()
        return first, last

    def amounts(
        self, group: UsageGroup, since: float, until: float, last_end: float
    ) -> tuple[Amounts, float | None]:
        """A group's use within a period, given that no run which overlaps it ends after `last_end`.

        With it comes the last end among those runs that began earlier, if any did.
        """
        row = self._connection.execute(_SUMS, (since, until, last_end, *group)).fetchone()
        return row[:-1], row[-1]

    def runs_ending(self, since: float, until: float) -> Iterator[RunUsage]:
        query = f"SELECT * FROM usage WHERE ended_at >= ? AND ended_at < ? AND {_ONCE} ORDER BY rowid"
        return from_rows(self._connection.execute(query, (since, until)))

    def has_run(self, system: str, native_id: str, ended_at: float) -> bool:
        query = "SELECT 1 FROM usage WHERE system = ? AND native_id = ? AND ended_at = ?"
        return self._connection.execute(query, (system, native_id, ended_at)).fetchone() is not None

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
