"""Usage summed over a period. A run that crosses a boundary is split in proportion to its time."""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import tzinfo
from math import ceil
from typing import Any, NamedTuple

from gpuce.accounting.periods import Period, Unit, around
from gpuce.accounting.sources import ONCE, Origin, visit_sources
from gpuce.home import Home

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
            AND ended_at > ?1 AND ended_at <= ?3 AND (started_at < ?2 OR ended_at = ?2) AND {ONCE}
    )
"""
# Asked for apart, each takes one step in the index.
_ENDS = """
    SELECT (SELECT min(ended_at) FROM usage WHERE user = ?1 AND vo IS ?2 AND model IS ?3 AND target = ?4),
        (SELECT max(ended_at) FROM usage WHERE user = ?1 AND vo IS ?2 AND model IS ?3 AND target = ?4)
"""


class Group(NamedTuple):
    user: str
    vo: str | None
    model: str | None
    target: str


class Sums(NamedTuple):
    """In device-seconds and joules. An attempt counts as a job, in the period in which it ended."""

    jobs: int = 0
    held: float = 0
    measured: float = 0
    used: float = 0
    energy: float | None = None

    @classmethod
    def of(cls, parts: Sequence[Sequence[Any]]) -> Sums:
        if not parts:
            return cls()
        *amounts, energies = zip(*parts, strict=True)
        known = [joules for joules in energies if joules is not None]
        return cls._make((*map(sum, amounts), sum(known) if known else None))

    def figures(self) -> dict[str, Any]:
        """Held hours are used, wasted or unmeasured."""
        known = self.measured > 0
        return {
            "jobs": self.jobs,
            "gpu_hours": _hours(self.held),
            "used_gpu_hours": _hours(self.used) if known else None,
            "wasted_gpu_hours": _hours(self.measured - self.used) if known else None,
            "unmeasured_gpu_hours": _hours(self.held - self.measured),
            "mean_utilization": round(self.used / self.measured, 4) if known else None,
            "energy_kwh": None if self.energy is None else round(self.energy / 3.6e6, 9),
        }


# A group's fields and a month or day, and then the fields of `Sums`.
Part = tuple[Sequence[Any], Sequence[Any]]


def gather(
    home: Home, period: Period, unit: Unit | None, zone: tzinfo | None, user: str | None = None
) -> tuple[list[Part], list[str]]:
    """The parts of a report, as plain data, and a complaint for each store that was left out."""
    parts: list[Part] = []

    def visit(source: sqlite3.Connection, origin: Origin) -> None:
        for stored in _groups(source):
            if user not in (None, stored.user):
                continue
            inside = origin == "allocation" and stored.target == "local"
            group = stored._replace(target=origin) if inside else stored
            for when, sums in reversed(list(_sums(source, stored, period, unit, zone))):
                parts.append(((*group, when), sums))

    return parts, visit_sources(home, visit)


def _groups(source: sqlite3.Connection, known: tuple[Any, ...] = ()) -> Iterator[Group]:
    """Those whose first fields are `known`. It leaps through the index, where DISTINCT would read all of it."""
    if len(known) == len(Group._fields):
        yield Group(*known)
        return
    *outer, column = Group._fields[: len(known) + 1]
    within = "".join(f"{name} IS ? AND " for name in outer)
    query = f"SELECT {column} FROM usage WHERE {within}{{}} ORDER BY {column} LIMIT 1"
    found = source.execute(query.format("1"), known).fetchone()
    while found:
        yield from _groups(source, known + found)
        # NULL comes first, and the empty text next.
        sign, last = (">=", "") if found[0] is None else (">", found[0])
        found = source.execute(query.format(f"{column} {sign} ?"), (*known, last)).fetchone()


def _sums(
    source: sqlite3.Connection, group: Group, period: Period, unit: Unit | None, zone: tzinfo | None
) -> Iterator[tuple[str, Sequence[Any]]]:
    """For each month or day, the latest first, since each tells how far the runs of the one before reach."""
    first_end, reach = source.execute(_ENDS, group).fetchone()
    until = min(period.until, reach)
    while until > period.since:
        when, whole = around(ceil(until) - 1, unit, zone) if unit else ("", period)
        since = max(whole.since, period.since)
        *sums, crossing_end = source.execute(_SUMS, (since, until, reach, *group)).fetchone()
        jobs, held, *_ = sums
        if jobs or held:
            yield when, sums
        if crossing_end is None and since < first_end:
            return
        until, reach = since, crossing_end or since


class Report(NamedTuple):
    """With a `unit`, the sums can also be told apart by month or by day."""

    period: Period
    unit: Unit | None
    zone: tzinfo | None
    parts: list[Part]
    left_out: list[str]

    def rows(self, by: Sequence[str]) -> list[dict[str, Any]]:
        """`by` has fields of `Group`, and the unit. In order of time, and otherwise the largest first."""
        places = [[*Group._fields, self.unit].index(name) for name in by]
        merged = defaultdict(list)
        for names, sums in self.parts:
            merged[tuple([names[place] for place in places])].append(sums)
        rows = [dict(zip(by, key, strict=True)) | Sums.of(parts).figures() for key, parts in merged.items()]
        return sorted(rows, key=lambda row: (row.get(self.unit or "", ""), -row["gpu_hours"], str(row)))

    def total(self) -> dict[str, Any]:
        return Sums.of([sums for _, sums in self.parts]).figures()


def _hours(seconds: float) -> float:
    return round(max(seconds, 0) / 3600, 9)
