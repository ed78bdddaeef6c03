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
# The index is ordered by the end, so the longest run bounds how far past the period a search must go.
_SUMS = f"""
    SELECT count(*) FILTER (WHERE part = 0 AND ended_at <= :until), total(devices * (ended_at - started_at) * f),
        total(measured_seconds * f), total(used_seconds * f), sum(energy_joules * f)
    FROM (
        SELECT *, CASE WHEN started_at >= :since AND ended_at <= :until THEN 1
            ELSE (min(ended_at, :until) - max(started_at, :since)) / (ended_at - started_at) END AS f
        FROM usage WHERE user = :user AND vo IS :vo AND model IS :model AND target = :target
            AND ended_at > :since AND ended_at <= :until + :longest
            AND (started_at < :until OR ended_at = :until) AND {ONCE}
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

    def plus(self, other: Sums) -> Sums:
        energy = self.energy if other.energy is None else (self.energy or 0) + other.energy
        return Sums._make((*(a + b for a, b in zip(self[:4], other[:4], strict=True)), energy))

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
        self._sums: dict[tuple[Group, str], Sums] = defaultdict(Sums)
        self.left_out = visit_sources(home, self._add)

    def rows(self, by: Sequence[str]) -> list[dict[str, Any]]:
        """`by` has fields of `Group`, and the unit. In order of time, and otherwise the largest first."""
        merged: dict[tuple[Any, ...], Sums] = defaultdict(Sums)
        for (group, when), sums in self._sums.items():
            key = tuple(when if name == self.unit else getattr(group, name) for name in by)
            merged[key] = merged[key].plus(sums)
        rows = [{**dict(zip(by, key, strict=True)), **sums.figures()} for key, sums in merged.items()]
        return sorted(rows, key=lambda row: (row.get(self.unit or "", ""), -row["gpu_hours"], str(row)))

    def total(self) -> dict[str, Any]:
        return (self.rows([]) or [Sums().figures()])[0]

    def _add(self, source: sqlite3.Connection, origin: Origin) -> None:
        since, until = self.period
        for *names, first, last, longest in source.execute(_GROUPS, (since, until + 1)).fetchall():
            stored = Group(*names)
            group = stored._replace(target=origin) if origin == "allocation" else stored
            if not self._wanted(group):
                continue
            active = Period(max(since, first - 1), min(until, last))
            for when, part in split(active, self.unit, self.zone) if self.unit else [("", active)]:
                values = {**stored._asdict(), **part._asdict(), "longest": longest + 1}
                sums = Sums(*source.execute(_SUMS, values).fetchone())
                if sums.jobs or sums.held:
                    self._sums[group, when] = self._sums[group, when].plus(sums)


def _hours(seconds: float) -> float:
    return round(max(seconds, 0) / 3600, 9)
