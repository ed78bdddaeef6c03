"""Usage summed over a period. A run that crosses a boundary is split in proportion to its time."""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import tzinfo
from typing import Any, NamedTuple

from gpuce.accounting.periods import Period, Unit, split
from gpuce.accounting.sources import ONCE, Origin, visit_sources
from gpuce.home import Home

_GROUPS = f"""
    SELECT user, vo, model, target, min(started_at), max(ended_at), max(ended_at - started_at)
    FROM usage WHERE ended_at > ? AND started_at < ? AND {ONCE} GROUP BY user, vo, model, target
"""
# For the period from ?1 to ?2, of which `f` is a run's part. The index is ordered by the end, so the group's
# longest run, ?3, bounds how far past the period the search must go.
_SUMS = f"""
    SELECT count(*) FILTER (WHERE part = 0 AND ended_at <= ?2), total(devices * (ended_at - started_at) * f),
        total(measured_seconds * f), total(used_seconds * f), sum(energy_joules * f)
    FROM (
        SELECT *, CASE WHEN started_at >= ?1 AND ended_at <= ?2 THEN 1
            ELSE (min(ended_at, ?2) - max(started_at, ?1)) / (ended_at - started_at) END AS f
        FROM usage WHERE user = ?4 AND vo IS ?5 AND model IS ?6 AND target = ?7
            AND ended_at > ?1 AND ended_at <= ?2 + ?3 AND (started_at < ?2 OR ended_at = ?2) AND {ONCE}
    )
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


class Report:
    """With a `unit`, the sums can also be told apart by month or by day."""

    def __init__(
        self,
        home: Home,
        period: Period,
        unit: Unit | None,
        zone: tzinfo | None,
        wanted: Callable[[Group], bool],
    ) -> None:
        self.period, self.unit, self.zone = period, unit, zone
        self._wanted = wanted
        # Each is a group's fields and a month or day, and then the fields of `Sums`.
        self._parts: list[tuple[tuple[str | None, ...], Sequence[Any]]] = []
        self.left_out = visit_sources(home, self._add)

    def rows(self, by: Sequence[str]) -> list[dict[str, Any]]:
        """`by` has fields of `Group`, and the unit. In order of time, and otherwise the largest first."""
        places = [[*Group._fields, self.unit].index(name) for name in by]
        merged = defaultdict(list)
        for names, sums in self._parts:
            merged[tuple([names[place] for place in places])].append(sums)
        rows = [dict(zip(by, key, strict=True)) | Sums.of(parts).figures() for key, parts in merged.items()]
        return sorted(rows, key=lambda row: (row.get(self.unit or "", ""), -row["gpu_hours"], str(row)))

    def total(self) -> dict[str, Any]:
        return Sums.of([sums for _, sums in self._parts]).figures()

    def _add(self, source: sqlite3.Connection, origin: Origin) -> None:
        since, until = self.period
        for *names, first, last, longest in source.execute(_GROUPS, (since, until + 1)).fetchall():
            stored = Group(*names)
            group = stored._replace(target=origin) if origin == "allocation" else stored
            if not self._wanted(group):
                continue
            active = Period(max(since, first - 1), min(until, last))
            for when, part in split(active, self.unit, self.zone) if self.unit else [("", active)]:
                jobs, held, *_ = sums = source.execute(_SUMS, (*part, longest + 1, *stored)).fetchone()
                if jobs or held:
                    self._parts.append(((*group, when), sums))


def _hours(seconds: float) -> float:
    return round(max(seconds, 0) / 3600, 9)
