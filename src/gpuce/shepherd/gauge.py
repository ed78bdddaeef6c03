"""One device's readings over an attempt, summed up. Times are seconds from the program's start."""

from __future__ import annotations

from collections.abc import Mapping, Set

from gpuce.model.attempt import DeviceUse
from gpuce.model.device import Reading
from gpuce.model.usage import IDLE, READINGS

SERIES_POINTS = 120
_UNSUPPORTED = "the device does not report it"


class Gauge:
    """A utilisation describes the recent past, so it stands for the time since the reading before.

    It stands for only so long: the rest of a longer gap is unmeasured.
    """

    def __init__(self, before: Reading, interval: float) -> None:
        self.idle_seconds: float | None = None
        self.peak_memory: int | None = None
        self._reach = max(5 * interval, 10)
        self._at = 0.0
        self._utilization: float | None = None
        self._peak_utilization: float | None = None
        self._energy: float | None = None
        self._counter = before.energy_joules
        self._power = before.power_watts
        self._why: dict[str, str] = {}
        # On a shared card: the readings that could not be attributed less those that could.
        self._unattributed_loads = self._unattributed_sizes = 0
        # For each point of the series, the seconds measured and those seconds weighted by utilisation.
        self._points: list[tuple[float, float]] = []
        self._step = interval

    def add(self, at: float, reading: Reading) -> None:
        """A reading of a device that the job has to itself."""
        memory = reading.memory_used
        if memory is None:
            # Cards with unified memory give no total, but may give each process's.
            memory = sum(process.memory_bytes or 0 for process in reading.processes or ()) or None
        self._why = dict.fromkeys(READINGS, reading.fault or _UNSUPPORTED)
        self._add_energy(at, reading)
        self._add(at, reading.utilization, memory)

    def add_shared(
        self, at: float, reading: Reading, loads: Mapping[int, float] | None, ours: Set[int] | None
    ) -> None:
        """Only the processes `ours` count. None says that they cannot be told from the others."""
        why = reading.fault or "the card is shared, and does not report it for each process"
        utilization = memory = None
        if ours is None:
            why = "the card is shared, and its processes are in another PID namespace"
        else:
            if loads is not None and _are_attributable(loads, reading, ours):
                utilization = min(sum(load for pid, load in loads.items() if pid in ours), 1)
            sizes = [process.memory_bytes for process in reading.processes or () if process.pid in ours]
            # A card that lists nobody while it works is hiding them.
            hidden = reading.processes is None or (
                not reading.processes and (reading.utilization or 0) > IDLE
            )
            if not hidden and None not in sizes:
                memory = sum(size or 0 for size in sizes)
        self._why = dict.fromkeys(READINGS, why)
        self._unattributed_loads += 1 if utilization is None else -1
        self._unattributed_sizes += 1 if memory is None else -1
        self._add(at, utilization, memory)

    def finish(self, at: float, after: Reading | None) -> None:
        """The program has gone, so a reading made now tells of its energy and of nothing else."""
        if after is not None and not after.fault:
            self._add_energy(at, after)
        elif self._energy is not None:
            # The last power stands for the rest, as the last utilisation does.
            self._add_energy(at, Reading(power_watts=self._power))
        self._add(at, self._utilization, None)

    def report(self, unread: str) -> DeviceUse:
        """`unread` is the reason to give if there has been no reading."""
        points, peak_utilization, peak_memory = self._points, self._peak_utilization, self.peak_memory
        # Until its program opens the card a job reads as 0, which says nothing of what it did afterwards.
        if peak_utilization == 0 and self._unattributed_loads > 0:
            points, peak_utilization = [], None
        if peak_memory == 0 and self._unattributed_sizes > 0:
            peak_memory = None
        measured = sum(seconds for seconds, _ in points)
        use: DeviceUse = {
            "measured_seconds": round(measured, 3),
            "mean_utilization": round(sum(used for _, used in points) / measured, 4) if measured else None,
            "peak_utilization": peak_utilization,
            "peak_memory_bytes": peak_memory,
            "energy_joules": None if self._energy is None else round(self._energy, 3),
            "idle_seconds": self.idle_seconds and round(self.idle_seconds, 3),
            "series": [round(100 * used / seconds) if seconds else None for seconds, used in points],
            "series_seconds": self._step,
        }
        use["unknown"] = {key: self._why.get(key, unread) for key in READINGS if use.get(key) is None}
        return use

    def _add(self, at: float, utilization: float | None, memory: int | None) -> None:
        since, self._at, self._utilization = max(self._at, at - self._reach), max(at, self._at), utilization
        if memory is not None:
            self.peak_memory = max(memory, self.peak_memory or 0)
        if utilization is None:
            self.idle_seconds = None
            return
        self._peak_utilization = max(utilization, self._peak_utilization or 0)
        self.idle_seconds = (self.idle_seconds or 0) + self._at - since if utilization <= IDLE else 0
        self._plot(since, self._at, utilization)

    def _add_energy(self, at: float, reading: Reading) -> None:
        counter, power = reading.energy_joules, reading.power_watts
        if counter is not None:
            # A counter falls only when the driver is loaded again.
            if self._counter is not None and counter >= self._counter:
                self._energy = (self._energy or 0) + counter - self._counter
            self._counter = counter
        elif power is not None:
            mean = power if self._power is None else (power + self._power) / 2
            self._energy = (self._energy or 0) + mean * min(max(at - self._at, 0), self._reach)
        self._power = power

    def _plot(self, since: float, until: float, utilization: float) -> None:
        points = self._points
        while until >= self._step * SERIES_POINTS:
            pairs = zip(points[::2], [*points[1::2], (0, 0)])
            points[:] = [(one[0] + other[0], one[1] + other[1]) for one, other in pairs]
            self._step *= 2
        last = int(until / self._step)
        points += [(0, 0)] * (last + 1 - len(points))
        for n in range(int(since / self._step), last + 1):
            seconds = max(min(until, (n + 1) * self._step) - max(since, n * self._step), 0)
            points[n] = points[n][0] + seconds, points[n][1] + seconds * utilization


def _are_attributable(loads: Mapping[int, float], reading: Reading, ours: Set[int]) -> bool:
    """In a pod, some drivers list processes by the pod's pids and their loads by the host's."""
    if not any(loads.values()):
        return (reading.utilization or 0) <= IDLE
    listed = {process.pid for process in reading.processes or ()}
    return bool(loads.keys() & ours) or loads.keys() <= listed
