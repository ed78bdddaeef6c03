"""The meter: what the job does with its devices and with the node's memory.

A job that ends before the first reading is due gets no gauge and no reader.
"""

from __future__ import annotations

import os
import resource
import time
from math import inf
from typing import TYPE_CHECKING

from gpuce.devices import claims
from gpuce.model.device import Device, Reading
from gpuce.model.units import format_duration, format_size
from gpuce.model.usage import READINGS
from gpuce.model.users import user_name
from gpuce.shepherd import sharers
from gpuce.shepherd.gauge import Gauge
from gpuce.shepherd.sampler import Sample, Sampler
from gpuce.shepherd.steps import Step
from gpuce.system import tree

if TYPE_CHECKING:
    from gpuce.shepherd.attempt import Attempt
_FIRST_SECONDS = 0.5
# A reader would slow a container's start, so the first reading waits for its program, for at most this long.
_CONTAINER_SECONDS = 5.0
# How long the end of a job may wait for the last reading of its energy.
_LAST_SECONDS = 0.5
# The devices that are not the job's are read ever more rarely, and in the end this often.
_OTHERS_SECONDS = 30.0
# Listing the processes of a job with many threads is dear, so it gets no more than this part of a core.
_LISTING_SHARE = 0.002


class Meter(Step):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        order = attempt.order
        self._settings = order["settings"].get("meter", {})
        self._interval = max(float(self._settings.get("interval", 1)), 0.05)
        self._shared = bool(order["spec"].get("share"))
        self._reserved: int | None = order["spec"].get("gpu_mem") if self._shared else None
        self._container_starting = "image" in order["spec"]
        self._began = time.monotonic()
        self._devices: list[Device] = []
        self._gauges: dict[str, Gauge] = {}
        self._sampler: Sampler | None = None
        self._unread = "no reading has been made yet"
        self._read_at = self._list_at = self._others_at = inf
        # The job's processes, and those on any device of which it is known whether they are among them.
        self._ours: set[int] = set()
        self._placed: set[int] = set()
        self._suspended = False
        self._memory = self._largest_before = 0

    def begin(self) -> None:
        self._began = time.monotonic()
        self._read_at = self._list_at = self._others_at = self._began + min(self._interval, _FIRST_SECONDS)
        self._largest_before = _largest(resource.RUSAGE_CHILDREN)

    def tick(self) -> float:
        now = time.monotonic()
        if now >= self._read_at:
            self._read_at = now + self._interval
            if self._container_starting and self.attempt.supervisor.outside():
                self._container_starting = False
            if self._container_starting and now < self._began + _CONTAINER_SECONDS:
                return self._interval
            if now >= self._list_at:
                self._list_processes()
            if self.attempt.order["devices"]:
                if not self._gauges:
                    self._fit_gauges()
                self._collect()
                self._mind_idleness()
                self._ask(now)
        return self._read_at - now

    def report(self) -> None:
        self._collect()
        receipt = self.attempt.receipt
        receipt["host_memory_bytes"] = self._memory or None
        for device, use in zip(self.attempt.order["devices"], receipt["devices"]):
            if self._gauges:
                use.update(self._gauges[device["uuid"]].report(self._unread))
            else:
                use.update({"measured_seconds": 0, "series": [], "series_seconds": self._interval})
                use["unknown"] = dict.fromkeys(READINGS, self._unread)
            if self._reserved and (size := device.get("memory_bytes")):
                use["share"] = round(min(self._reserved / size, 1), 4)

    def end(self) -> None:
        ended, self._read_at = time.monotonic(), inf
        # The kernel knows only the largest child so far, and a child starts out as large as we are.
        largest = _largest(resource.RUSAGE_CHILDREN)
        if largest > self._largest_before and largest > 1.1 * _largest(resource.RUSAGE_SELF):
            self._memory = max(self._memory, largest)
        if (sampler := self._sampler) is None:
            self._unread = "the job was too short to measure"
            return
        self._unread = "the job ended before its driver answered"
        patience = 0 if self.attempt.supervisor.cause else _LAST_SECONDS
        sampler.wait(patience)
        self._collect()
        if patience and sampler.ask(False):
            sampler.wait(patience)
        sampler.close()
        after = {sample.device.uuid: sample for sample in sampler.samples.copy()}
        for uuid, gauge in self._gauges.items():
            last = after.get(uuid)
            if last and self._shared:
                # It may have died a moment after another took its memory.
                self._mind_shares(last, gauge)
            gauge.finish(ended - self._began, last.reading if last and not self._shared else None)
        self._sampler = None

    def _fit_gauges(self) -> None:
        order = self.attempt.order
        self._devices = [Device(**fields) for fields in order["devices"]]
        before = [Reading(**fields) for fields in order.get("readings", ())]
        self._gauges = {
            device.uuid: Gauge(before[n] if before else Reading(), self._interval)
            for n, device in enumerate(self._devices)
        }

    def _ask(self, now: float) -> None:
        if self._sampler is None:
            try:
                self._sampler = Sampler(
                    self._devices, self._shared, self.attempt.order["settings"]["devices"]
                )
            except ImportError:
                # The vendors' modules are loaded only now, and the job does not need them.
                self._unread = "gpuce's installation was removed while it ran"
                return
        others_too = now >= self._others_at
        if self._sampler.ask(others_too) and others_too:
            self._others_at = now + min(max((now - self._began) / 4, 2 * self._interval), _OTHERS_SECONDS)

    def _collect(self) -> None:
        while self._sampler is not None and self._sampler.samples:
            sample = self._sampler.samples.popleft()
            gauge, at = self._gauges.get(sample.device.uuid), sample.at - self._began
            if gauge is None:
                if any(strays(pid, sample.device.uuid) for pid in self._own_processes(sample) or ()):
                    given = ", ".join(device.label for device in self._devices)
                    self.attempt.warn(f"it used {sample.device.label}, though it was given only {given}")
            elif self._shared:
                gauge.add_shared(at, sample.reading, sample.loads, self._own_processes(sample))
                self._mind_shares(sample, gauge)
            else:
                gauge.add(at, sample.reading)

    def _mind_shares(self, sample: Sample, gauge: Gauge) -> None:
        """A job that takes more than it declared can make the others on its card run out of memory."""
        card = sample.device.label
        if self._reserved and (gauge.peak_memory or 0) > self._reserved:
            overrun = f"it used more than its share, {format_size(self._reserved)} of {card}"
            self.attempt.warn(f"{overrun}; raise --gpu-mem", aloud=True)
            # Once the program has ended, there is nothing to stop.
            if self._settings.get("stop_over_share") and self._read_at < inf:
                self.attempt.supervisor.stop("over_share", f"{overrun} (meter.stop_over_share)")
        others = [process for process in sample.reading.processes or () if process.pid not in self._ours]
        if not others:
            return
        shares = claims.shares(sample.device.uuid)
        if any(sharers.memory_of(others) > share.bytes for share in shares):
            found = sharers.sort_out(others, [share for share in shares if share.pid != os.getpid()])
            for share, processes in found.by_share.items():
                if sharers.memory_of(processes) > share.bytes:
                    whose = f"a job of {user_name(share.uid)}'s (pid {min(one.pid for one in processes)})"
                    self.attempt.warn(
                        f"{whose} used more than its share, {format_size(share.bytes)} of {card}"
                    )
            if sharers.memory_of(found.unknown) > sum(share.bytes for share in shares):
                self.attempt.warn(f"the jobs on {card} together used more than they declared", aloud=True)

    def _own_processes(self, sample: Sample) -> set[int] | None:
        """Those of the device's processes that are the job's, or None if that cannot be told."""
        listed = {process.pid for process in sample.reading.processes or ()} | set(sample.loads or ())
        if not listed <= self._placed:
            self._ours = (self._ours & listed) | {
                *self.attempt.supervisor.processes(),
                *tree.visitors(os.getpid()),
                # An engine starts a visitor's command away from us.
                *(pid for pid in listed if tree.inherited_mark(pid) == self.attempt.order["token"]),
            }
            self._placed |= listed
        # From inside a PID namespace, the driver's numbers name no process.
        if listed and not listed & self._ours and not any(os.path.exists(f"/proc/{pid}") for pid in listed):
            return None
        return listed & self._ours

    def _list_processes(self) -> None:
        started = time.thread_time()
        self._ours, self._placed = set(self.attempt.supervisor.processes()), set()
        statuses = [status for status in map(_status, self._ours) if b"VmRSS" in status]
        resident = sum(int(status[b"VmRSS"]) for status in statuses)
        highest = max((int(status[b"VmHWM"]) for status in statuses), default=0)
        self._memory = max(self._memory, resident << 10, highest << 10)
        states = {status[b"State"] for status in statuses}
        # A shell whose child was stopped between vfork and exec waits for it in the kernel, and never shows as stopped.
        self._suspended = states <= {b"T"} or states == {b"T", b"D"}
        if not states and "each_node" in self.attempt.order["spec"]:
            self._suspended = False  # The job runs on, and its other nodes may start tasks here.
        self._list_at = time.monotonic() + (time.thread_time() - started) / _LISTING_SHARE

    def _mind_idleness(self) -> None:
        """A device that cannot be read is never taken for idle, nor is one whose program cannot run."""
        if self._suspended or self._container_starting:
            for gauge in self._gauges.values():
                gauge.idle_seconds = None
        idle = min(gauge.idle_seconds or 0 for gauge in self._gauges.values())
        idle = min(idle, self.attempt.idle_elsewhere())
        stop = self._settings.get("stop_idle") or inf
        warn = min(self._settings.get("warn_idle") or stop / 2, stop)
        only_one = len(self._gauges) == 1 and self.attempt.idle_elsewhere() == inf
        its = "its GPU was" if only_one else "all its GPUs were"
        if idle >= warn:
            rule = f"; after {format_duration(stop)} a job is stopped" if stop < inf else ""
            self.attempt.warn(f"{its} idle for {format_duration(warn)}{rule}")
        if idle >= stop:
            self.attempt.supervisor.stop("idle", f"{its} idle for {format_duration(stop)} (meter.stop_idle)")


def strays(pid: int, uuid: str) -> bool:
    """Of a job's process on another device. One under a `gpuce run` inside the job was given that device."""
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            variables = file.read().split(b"\0")
    except OSError:
        return True
    return not any(one.startswith(b"GPUCE_GPU_UUIDS=") and uuid.encode() in one for one in variables)


def _largest(who: int) -> int:
    return resource.getrusage(who).ru_maxrss << 10


def _status(pid: int) -> dict[bytes, bytes]:
    """The first word of the few lines that matter. A process that has gone has none."""
    try:
        with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
            lines = file.read().split(b"\n")
    except OSError:
        return {}
    return {line[:5]: line.split()[1] for line in lines if line.startswith((b"State:", b"VmRSS:", b"VmHWM:"))}
