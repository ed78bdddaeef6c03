"""What the kernel's graphics drivers have in common: their cards in sysfs, and their clients in /proc."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpuce.devices import sysfs
from gpuce.model.device import Device, DeviceProcess

PROC = "/proc"
_UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


class DrmCard(NamedTuple):
    folder: str
    pci: str
    driver: str | None
    render_minor: int | None

    @property
    def device(self) -> str:
        return f"{self.folder}/device"


def cards(root: str, vendor_id: int) -> list[DrmCard]:
    """A maker's cards, in the order of their PCI addresses."""
    found = []
    for folder in sysfs.numbered(f"{root}/class/drm", "card").values():
        device = f"{folder}/device"
        event = sysfs.pairs(sysfs.text_or_none(f"{device}/uevent"), "=")
        # Either file will do, since a card that was missed would renumber those after it.
        by_event = event.get("PCI_ID", "").startswith(f"{vendor_id:04X}:")
        if by_event or sysfs.number_or_none(f"{device}/vendor", 16) == vendor_id:
            pci = event.get("PCI_SLOT_NAME") or os.path.basename(os.path.realpath(device))
            minor = min(sysfs.numbered(f"{device}/drm", "renderD"), default=None)
            found.append(DrmCard(folder, pci, event.get("DRIVER"), minor))
    return sorted(found, key=lambda card: card.pci)


def render_nodes(minor: int | None) -> list[str]:
    return [] if minor is None else [f"/dev/dri/renderD{minor}"]


def counted(devices: Sequence[Device]) -> list[Device]:
    """Those that a vendor's runtime numbers: it passes over the ones that it may not open."""
    return [device for device in devices if not device.details.get("closed")]


class DrmClient(NamedTuple):
    """One opening of a card."""

    pid: int
    memory_bytes: int | None
    # For each class of engine: how long it has worked for this client, and its clock in the same unit.
    engines: dict[str, tuple[float, int]]


def clients(pci: str) -> dict[str, DrmClient]:
    """A card's clients by their ids. Only root sees those of other users."""
    found: dict[str, DrmClient] = {}
    for pid, process in sysfs.numbered(PROC).items():
        for descriptor, link in sysfs.numbered(f"{process}/fd").items():
            try:
                if not os.readlink(link).startswith("/dev/dri/"):
                    continue
                fields = sysfs.pairs(sysfs.content(f"{process}/fdinfo/{descriptor}"), ":")
                # A job's claim on the card is an opening too, and is told by its lock.
                if fields.get("drm-pdev") == pci and "OFDLCK" not in fields.get("lock", ""):
                    found.setdefault(
                        fields["drm-client-id"], DrmClient(pid, _memory(fields), _engines(fields))
                    )
            except (OSError, LookupError, ValueError):
                continue  # It has just closed, or its driver words things in another way.
    return found


def processes(found: dict[str, DrmClient], compute_engines: tuple[str, ...]) -> list[DeviceProcess]:
    """The clients' processes. One computes if it has used such an engine, and otherwise only draws."""
    listed = []
    for pid in dict.fromkeys(client.pid for client in found.values()):
        own = [client for client in found.values() if client.pid == pid]
        amounts = [client.memory_bytes for client in own if client.memory_bytes is not None]
        computes = any(one.engines.get(name, (0, 0))[0] for one in own for name in compute_engines)
        listed.append(DeviceProcess(pid, sum(amounts) if amounts else None, computes, not computes))
    return listed


def load(before: DrmClient, after: DrmClient) -> float:
    """The share of the time between two looks at a client in which its busiest engine worked."""
    shares = [0.0]
    for name, (worked, clock) in after.engines.items():
        worked_before, clock_before = before.engines.get(name, (worked, clock))
        if clock > clock_before:
            shares.append((worked - worked_before) / (clock - clock_before))
    return min(max(shares), 1.0)


def _memory(fields: dict[str, str]) -> int | None:
    """What it has of the card's own memory. Kernels have had three names for that."""
    for name in "drm-resident-", "drm-memory-", "drm-total-":
        amounts = [
            value.split() for key, value in fields.items() if key.startswith((name + "vram", name + "local"))
        ]
        if amounts:
            return sum(int(amount[0]) * _UNITS.get(amount[-1], 1) for amount in amounts)
    return None


def _engines(fields: dict[str, str]) -> dict[str, tuple[float, int]]:
    engines = {}
    for key, value in fields.items():
        kind, _, name = key.rpartition("-")
        if kind == "drm-engine":
            clock = time.monotonic_ns()
        elif kind == "drm-cycles" and f"drm-total-cycles-{name}" in fields:
            clock = int(fields[f"drm-total-cycles-{name}"])
        else:
            continue
        capacity = int(fields.get(f"drm-engine-capacity-{name}", 1)) or 1
        engines[name] = int(value.split()[0]) / capacity, clock
    return engines
