"""Usage summed over a period. A run that crosses a boundary is split in proportion to its time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import tzinfo
from math import ceil, inf
from typing import Any, NamedTuple

from gpuce.accounting.complaints import complaints
from gpuce.accounting.periods import Period, Unit, around
from gpuce.home import Home
from gpuce.store.accounts.corrections import read_corrections
from gpuce.store.accounts.records import Amounts, FaultyRun, UsageGroup, UsageRecords
from gpuce.store.accounts.sources import visit_sources

# A table is as wide as its longest name.
_LONGEST_NAME = 255


class Sums(NamedTuple):
    """In device-seconds and joules. An attempt counts as a job, in the period in which it ended."""

    jobs: int = 0
    held: float = 0
    measured: float = 0
    used: float = 0
    # In allocations, while they ran no job. It is a part of what was wasted.
    idle: float = 0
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
        # An allocation's idle time says nothing of how busy its jobs were. The margin is for rounding.
        has_readings = self.measured > self.idle * 1.000001
        return {
            "jobs": self.jobs,
            "gpu_hours": _hours(self.held),
            "used_gpu_hours": _hours(self.used) if known else None,
            "wasted_gpu_hours": _hours(self.measured - self.used) if known else None,
            "idle_gpu_hours": _hours(self.idle),
            "unmeasured_gpu_hours": _hours(self.held - self.measured),
            "mean_utilization": round(self.used / self.measured, 4) if has_readings else None,
            "energy_kwh": None if self.energy is None else round(self.energy / 3.6e6, 9),
        }


# A group's fields and a month or day, and then the fields of `Sums`.
Part = tuple[Sequence[Any], Sequence[Any]]


def gather(
    home: Home,
    period: Period,
    unit: Unit | None,
    zone: tzinfo | None,
    user: str | None = None,
    subject: str | None = None,
) -> tuple[list[Part], list[str]]:
    """The parts of a report, as plain data, and complaints of what was left out. A `subject` needs its `user`."""
    parts: list[Part] = []
    faulty: list[FaultyRun] = []

    def visit(source: UsageRecords) -> None:
        if user is not None and subject is not None:
            source.leave_out_other_subjects(user, subject)
        faulty.extend(source.leave_out_unreportable(user, period.since))
        for stored in source.groups(user):
            faulty.extend(source.leave_out_future(stored))
            inside = source.origin == "allocation" and stored.target == "local"
            group = stored._replace(target=source.origin) if inside else stored
            names = [name and name[:_LONGEST_NAME] for name in group]
            for when, sums in reversed(list(_sums(source, stored, period, unit, zone))):
                parts.append(((*names, when), sums))

    corrected = read_corrections(home, user, period.since)
    return parts, visit_sources(home, visit, corrected) + complaints(faulty, "left out")


def _sums(
    source: UsageRecords, group: UsageGroup, period: Period, unit: Unit | None, zone: tzinfo | None
) -> Iterator[tuple[str, Amounts]]:
    """For each month or day, the latest first, since each tells how far the runs of the one before reach."""
    reach = source.last_end(group, inf) or 0
    until = min(period.until, reach)
    while until > period.since:
        when, whole = around(ceil(until) - 1, unit, zone) if unit else ("", period)
        since = max(whole.since, period.since)
        sums, crossing_end = source.amounts(group, since, until, reach)
        jobs, held, *_ = sums
        if jobs or held:
            yield when, sums
        reach = crossing_end or source.last_end(group, since) or 0
        until = min(since, reach)


class Report(NamedTuple):
    """With a `unit`, the sums can also be told apart by month or by day."""

    period: Period
    unit: Unit | None
    zone: tzinfo | None
    parts: list[Part]
    left_out: list[str]

    def rows(self, by: Sequence[str]) -> list[dict[str, Any]]:
        """`by` has fields of `UsageGroup`, and the unit. In order of time, and otherwise the largest first."""
        places = [[*UsageGroup._fields, self.unit].index(name) for name in by]
        merged = defaultdict(list)
        for names, sums in self.parts:
            merged[tuple([names[place] for place in places])].append(sums)
        rows = [dict(zip(by, key, strict=True)) | Sums.of(parts).figures() for key, parts in merged.items()]
        return sorted(rows, key=lambda row: (row.get(self.unit or "", ""), -row["gpu_hours"], str(row)))

    def total(self) -> dict[str, Any]:
        return Sums.of([sums for _, sums in self.parts]).figures()


def _hours(seconds: float) -> float:
    return round(max(seconds, 0) / 3600, 9)
