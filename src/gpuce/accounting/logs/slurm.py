"""What Slurm's three formats share: its times, and its lists of resources."""

from __future__ import annotations

import re
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from gpuce.accounting.logs.format import Format, ImportOptions
from gpuce.model.usage import HeldDevices

NO_TIME = frozenset({"", "None", "Unknown", "unknown"})
_EPOCH = datetime(1970, 1, 1)


class SlurmResources(NamedTuple):
    holdings: tuple[HeldDevices, ...]
    cpus: int | None
    nodes: int | None


class SlurmFormat(Format):
    system = "slurm"

    def __init__(self, options: ImportOptions) -> None:
        super().__init__(options)
        # Most jobs ask for the same few things.
        self.allocation = lru_cache(4096)(self._allocation)
        self._day_start = lru_cache(4096)(self._start_of_plain_day)

    def _allocation(self, resources: str) -> SlurmResources:
        """From `cpu=2,gres/gpu=2,gres/gpu:a100=2`, or from `gpu:a100:2` as releases before 20.11 have it."""
        counts: dict[str, str] = {}
        for entry in filter(None, resources.split(",")):
            if "=" not in entry:
                entry = re.sub(r":(\d+)$", r"=\1", entry) if re.search(r":\d+$", entry) else f"{entry}=1"
            name, _, count = entry.removeprefix("gres/").removeprefix("gres:").partition("=")
            counts[name] = count
        holdings = []
        gpu = (self.options.resource or "gpu").removeprefix("gres/")
        for kind, resource in ("gpu", gpu), ("mic", "mic"):
            typed = [
                HeldDevices(name.partition(":")[2], int(count), kind)
                for name, count in counts.items()
                if name.startswith(f"{resource}:")
            ]
            # The plain count includes those of each model.
            untyped = int(counts.get(resource, 0)) - sum(one.devices for one in typed)
            holdings += [*typed, HeldDevices(None, max(untyped, 0), kind)]
        cpus, nodes = (int(counts[name]) if name in counts else None for name in ("cpu", "node"))
        return SlurmResources(tuple(one for one in holdings if one.devices), cpus, nodes)

    def span(self, start: str, end: str, seconds: float | None = None) -> tuple[float, float]:
        """When the clocks go back an hour comes twice, and the job's length is all that can tell which."""
        starts, ends = self.moments(start), self.moments(end)
        if len(starts) == len(ends) == 1:
            return starts[0], ends[0]
        if seconds is None:
            self.assumed["a time is in the hour that a change of clocks repeats; took the shorter run"] += 1
        pairs = product(starts, ends)
        return min(pairs, key=lambda pair: (pair[1] < pair[0], abs(pair[1] - pair[0] - (seconds or 0))))

    def moments(self, text: str) -> tuple[float, ...]:
        """Each that a time may mean."""
        if text.isdecimal():
            return (float(text),)
        if len(text) < len("2027-01-15T10:00:00"):
            raise ValueError(f"{text!r} is not a time")
        moment = datetime.fromisoformat(text)
        if moment.tzinfo is None:
            if not moment.microsecond and (start := self._day_start(moment.date())):
                return (start + moment.hour * 3600 + moment.minute * 60 + moment.second,)
            moment = moment.replace(tzinfo=self.options.zone)
        first, second = moment.timestamp(), moment.replace(fold=1).timestamp()
        return (first,) if second <= first else (first, second)

    def utc_offset(self, text: str, moment: float) -> int | None:
        """That of the zone in which `text` was read as `moment`, or None if it needed none."""
        if text.isdecimal() or (written := datetime.fromisoformat(text)).tzinfo:
            return None
        return round((written - _EPOCH).total_seconds() - moment)

    def _start_of_plain_day(self, day: date) -> float | None:
        """None if the clocks change on it. On any other day, a time needs no looking up in its zone."""
        midnight = datetime.combine(day, time(), self.options.zone)
        start = midnight.timestamp()
        return start if (midnight + timedelta(1)).timestamp() - start == 86400 else None
