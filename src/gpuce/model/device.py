"""Devices, their readings, and what it takes to give them to a job. None always means unknown."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple, TypedDict, cast

FREE, ALLOCATED, BUSY, UNHEALTHY, DRAINED = "free", "allocated", "busy", "unhealthy", "drained"
DRIVER, DESKTOP, WINDOWS, KERNEL = "driver", "desktop", "windows", "kernel"

# In the reason of a job that waiting will not start.
DEAD_END = "waiting will not change that"

# The most jobs that share one device.
MAX_SHARES = 16
# A card sold as 24G reports a little less, since ECC and firmware take their part.
USABLE_MEMORY = 0.93


class DeviceJson(TypedDict):
    """A `Device`, as it is sent to another process."""

    vendor: str
    index: int
    uuid: str
    model: str | None
    memory_bytes: int | None
    kind: str
    pci: str | None
    solo: bool
    fault: str | None
    details: dict[str, Any]
    on_request: bool
    by_model: bool
    rank: int


class Counters(TypedDict):
    """What a job's meter needs of the reading before the job."""

    energy_joules: float | None
    power_watts: float | None


class GrantJson(TypedDict):
    """A `Grant`, as it is sent to another process."""

    variables: dict[str, str | None]
    nodes: Sequence[str]
    mounts: Sequence[str]
    cdi: Sequence[str]


class Device(NamedTuple):
    """Something that a job can have to itself: a card, or a partition of one."""

    vendor: str
    # The host's number for the card, as the vendor's own tools show it.
    index: int  # type: ignore[assignment]
    # Unique on the machine. Claims are named by it.
    uuid: str
    model: str | None = None
    memory_bytes: int | None = None
    # `gpu`, or `mic` for Xeon Phi.
    kind: str = "gpu"
    pci: str | None = None
    # A process can use only one such device, so it never joins others in a job.
    solo: bool = False
    # Why it could not be described. Its `uuid` may then be a placeholder that starts with `?`.
    fault: str | None = None
    # Whatever else its vendor's module needs to remember.
    details: dict[str, Any] = {}  # noqa: RUF012
    # Only for a job that names its vendor or model. See `devices.offering`.
    on_request: bool = False
    # Naming its vendor is not enough, since that vendor has a real card here too.
    by_model: bool = False
    # Devices of a lower rank are given out first.
    rank: int = 0

    @property
    def label(self) -> str:
        return f"{self.kind.upper()} {self.index}" + (f" ({self.uuid[:12]})" if self.solo else "")

    def to_json(self) -> DeviceJson:
        return cast(DeviceJson, self._asdict())


class DeviceProcess(NamedTuple):
    pid: int
    memory_bytes: int | None = None
    # A display server only draws, a trainer only computes, and a browser does both.
    computes: bool = True
    draws: bool = False


class Reading(NamedTuple):
    """One look at a device. None is a reading that it does not support, or that failed this time."""

    processes: list[DeviceProcess] | None = None
    memory_used: int | None = None
    # From 0 to 1.
    utilization: float | None = None
    temperature: float | None = None
    throttle: str | None = None
    fault: str | None = None
    # A counter, whose zero is long ago.
    energy_joules: float | None = None
    power_watts: float | None = None
    mode: str | None = None
    # Who else has a part in `memory_used`, and is never listed: DRIVER, DESKTOP, WINDOWS or KERNEL.
    background: str | None = None
    # The least memory that a program takes on it, where that is known.
    context_bytes: int = 0
    # Worth knowing, and no reason to keep jobs off it.
    warning: str | None = None
    # The readings that failed, each with its error.
    failed: Sequence[str] = ()
    # The machine's devices have been numbered anew since this one was described.
    renumbered: bool = False

    def counters(self) -> Counters:
        return {"energy_joules": self.energy_joules, "power_watts": self.power_watts}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Reading:
        listed = fields.get("processes")
        return cls(**{**fields, "processes": listed and [DeviceProcess(*process) for process in listed]})


class Grant(NamedTuple):
    """What makes exactly some devices visible to a program, in a container or not."""

    # None removes the variable.
    variables: dict[str, str | None]
    nodes: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    # The same devices in the Container Device Interface, such as `nvidia.com/gpu=GPU-...`.
    cdi: tuple[str, ...] = ()

    def to_json(self) -> GrantJson:
        return {"variables": self.variables, "nodes": self.nodes, "mounts": self.mounts, "cdi": self.cdi}


class Verdict(NamedTuple):
    state: str
    reason: str | None = None
    # Waiting will not lift it: somebody has to act.
    lasting: bool = False


@lru_cache(maxsize=1024)
def model_matches(wanted: str | None, model: str | None) -> bool:
    """Whether `wanted` is a run of whole words of `model`, whatever the case and punctuation."""
    if wanted is None:
        return True
    words = re.findall(r"[a-z0-9]+", (model or "").lower())
    joined = "".join(re.findall(r"[a-z0-9]+", wanted.lower()))
    return any("".join(words[a:b]) == joined for b in range(len(words) + 1) for a in range(b))


def memory_suffices(wanted: int | None, memory: int | None) -> bool:
    return wanted is None or (memory or 0) >= wanted * USABLE_MEMORY


class Need(NamedTuple):
    """The devices that a job needs of one node."""

    gpus: int = 0
    gpu_model: str | None = None
    gpu_mem: int | None = None
    gpu_vendor: str | None = None
    mics: int = 0

    def suits(self, device: Device) -> bool:
        if device.kind == "mic":
            return self.mics > 0
        return (
            self.gpus > 0
            and (self.gpus == 1 or not device.solo)
            and (not device.on_request or bool(self.gpu_model or (self.gpu_vendor and not device.by_model)))
            and self.gpu_vendor in (None, device.vendor)
            and model_matches(self.gpu_model, device.model)
            and memory_suffices(self.gpu_mem, device.memory_bytes)
        )

    def choose(self, suitable: list[Device]) -> list[Device] | None:
        """The earliest of `suitable` that meet the need: of one vendor, and if possible one model, close together."""
        mics = [device for device in suitable if device.kind == "mic"][: self.mics]
        if len(mics) < self.mics:
            return None
        if not self.gpus:
            return mics
        gpus = [device for device in suitable if device.kind == "gpu"]
        deepest = max((len(device.details.get("place", ())) for device in gpus), default=0) * (self.gpus > 1)
        for by_model, depth in product((True, False), range(deepest, -1, -1)):
            groups: dict[tuple[object, ...], list[Device]] = {}
            for device in (device for device in gpus if len(device.details.get("place", ())) >= depth):
                near = device.details.get("place", ())[:depth]
                group = groups.setdefault((device.vendor, by_model and device.model, *near), [])
                group.append(device)
                if len(group) == self.gpus:
                    return sorted(group, key=lambda chosen: chosen.index) + mics
        return None
