"""How the system daemon holds a job to what it was given, whatever the job does to its shepherd.

Each shepherd has a cgroup, which gets its job's cards, memory and weight, and which the daemon can always empty.
Where there are no cgroups, the shepherd hides the other cards if it can, and the daemon ends its descendants.
"""

from __future__ import annotations

import asyncio
import signal
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gpuce.devices import nodes
from gpuce.devices.machine import Machine, UnknownFiles
from gpuce.model.attempt import Order
from gpuce.model.device import Device
from gpuce.system import tree
from gpuce.system.cgroups import Cgroup, CgroupCounters
from gpuce.targets.local.orphans import BOOT, LocalAttempt, is_alive

# The meter's reader is in the job's cgroup too, with the driver's library.
_READER_BYTES = 48 << 20


class Allowance(NamedTuple):
    devices: Sequence[Device]
    cpu_weight: int
    memory: int | None


def confine(cgroup: Cgroup, order: Order, allowance: Allowance, machine: Machine) -> None:
    """Readies the cgroup and the order for each other. It blocks."""
    present, cards = _accelerator_nodes(int(time.monotonic())), {device.pci for device in allowance.devices}
    try:
        renumbered = machine.variables_when_alone(allowance.devices)
        denied = nodes.other_nodes(present, order["grant"]["nodes"], cards)
    except UnknownFiles:
        renumbered, denied = {}, []  # Any of the files may be one that its device needs.
    if not cgroup.set_devices(denied, [node for node in present if node not in denied]):
        order["isolate"] = True
    elif denied:
        order["grant"]["variables"] = {**order["grant"]["variables"], **renumbered}
    cgroup.set_weight(allowance.cpu_weight)
    cgroup.set_memory(allowance.memory and allowance.memory + _READER_BYTES * bool(allowance.devices))
    order["cgroup"] = {"cpus": allowance.cpu_weight, "memory": allowance.memory}


def cgroup_of(attempt: LocalAttempt) -> Cgroup | None:
    handle = attempt.handle
    return Cgroup(handle["cgroup"]) if handle.get("cgroup") and handle["boot"] == BOOT else None


def used_by(attempt: LocalAttempt) -> CgroupCounters:
    """Since it began. Reading the counters does not block."""
    if (cgroup := cgroup_of(attempt)) is None or "counters" not in attempt.handle:
        return CgroupCounters(None, None)
    now, (cpu_seconds, oom_kills) = cgroup.counters(), attempt.handle["counters"]
    return CgroupCounters(
        None if now.cpu_seconds is None else now.cpu_seconds - (cpu_seconds or 0),
        None if now.oom_kills is None else now.oom_kills - (oom_kills or 0),
    )


def kill(attempt: LocalAttempt, shepherd_too: bool) -> bool:
    """Sends SIGKILL to all its processes, and says whether there were any. It blocks."""
    shepherd = attempt.handle["pid"] if is_alive(attempt.handle) else None
    if (cgroup := cgroup_of(attempt)) is not None:
        doomed = cgroup.kill(spare=shepherd)
    else:
        doomed = [pid for pid in tree.descendants([shepherd] if shepherd else [], True) if tree.birth(pid)]
        tree.send(doomed, signal.SIGKILL)
    if shepherd and shepherd_too:
        tree.send([shepherd], signal.SIGKILL)
    return bool(doomed)


def has_processes(attempt: LocalAttempt) -> bool:
    """Whether its program still runs, as far as can be told from outside. It blocks."""
    cgroup = cgroup_of(attempt)
    beside_shepherd = cgroup is not None and is_alive(attempt.handle) and len(cgroup.members()) > 1
    return beside_shepherd or bool(tree.survivors(attempt.token, None))


async def clear(attempt: LocalAttempt) -> bool:
    """Returns once none of its processes is left, but for its shepherd, and says whether there were any."""
    # Nearly every job leaves nothing, and a look takes far less time than a thread.
    if (
        (cgroup := cgroup_of(attempt))
        and cgroup.members() == [attempt.handle["pid"]]
        and is_alive(attempt.handle)
    ):
        return False
    killed, pause = False, 0.002
    while await asyncio.to_thread(kill, attempt, False):
        await asyncio.sleep(pause)
        killed, pause = True, min(2 * pause, 1)
    return killed


@lru_cache(maxsize=1)
def _accelerator_nodes(second: int) -> dict[str, int]:
    return nodes.accelerator_nodes()
