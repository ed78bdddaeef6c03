"""Intel GPUs under the i915 and xe drivers, from sysfs and /proc. A card is one device, whatever its tiles."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence

from gpuce.devices import drm, sysfs
from gpuce.devices.vendor import ListingVendor
from gpuce.model.attempt import DevicesSection
from gpuce.model.device import Device, Grant, Reading

_VENDOR_ID = 0x8086
_INTEGRATED_AT = "0000:00:02.0"
# sysfs has no names, and seldom a size: these are the least GiB that each is sold with. Others go by their PCI id.
_MODELS = {
    0x0BD5: ("Data Center GPU Max 1550", 128),
    0x0BDA: ("Data Center GPU Max 1100", 48),
    0x56C0: ("Data Center GPU Flex 170", 16),
    0x56C1: ("Data Center GPU Flex 140", 6),
    0x56A0: ("Arc A770", 8),
    0x56A1: ("Arc A750", 8),
    0x56A5: ("Arc A380", 6),
    0x56A6: ("Arc A310", 4),
    0xE20B: ("Arc B580", 12),
}
# The first byte of the PCI ids of Gen11 and older, which the runtime drops before it counts.
_TOO_OLD = {
    *(0x00, 0x01, 0x04, 0x0A, 0x0C, 0x0D, 0x0F, 0x16, 0x19, 0x1A, 0x22, *range(0x25, 0x2F), 0x31, 0x35),
    *(0x3E, 0x45, 0x4E, 0x59, 0x5A, 0x87, 0x8A, 0x9B, 0xA0),
}
# Without the first, a number in the mask may mean a tile. Only some runtimes heed the second.
_BY_ADDRESS = "ZE_ENABLE_PCI_ID_DEVICE_ORDER"
_NUMBERING = {"ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE", _BY_ADDRESS: None}
# An empty mask shows every card, so they are hidden by naming one that no machine has.
_NO_CARD = "9999"
# i915's and xe's names for the engines that drawing does not need.
_COMPUTE_ENGINES = "compute", "ccs"
# A load is the work between two looks. Over a longer time, it says nothing of the present.
_RECENT_SECONDS = 60.0


class Intel(ListingVendor):
    mask_variables = ("ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY")

    def __init__(self, environ: Mapping[str, str], settings: DevicesSection) -> None:
        super().__init__(environ, settings)
        self._last_look: dict[str, tuple[float, dict[str, drm.DrmClient]]] = {}
        self._loads: dict[str, dict[int, float]] = {}

    def absence(self) -> str | None:
        return None if self._cards() else "no Intel GPU driver was found (i915 or xe)"

    def find(self) -> list[Device]:
        devices = []
        cards = self._cards()
        for index, card in enumerate(cards):
            product = sysfs.number_or_none(f"{card.device}/device", 16) or 0
            tiles = sysfs.numbered(card.device, "tile").values()
            memory = sysfs.number_or_none(f"{card.folder}/lmem_total_bytes") or sum(
                sysfs.number_or_none(f"{tile}/physical_vram_size_bytes") or 0 for tile in tiles
            )
            integrated = card.pci == _INTEGRATED_AT
            # i915 lists a tile as a `gt`, and likewise the media engine of an integrated GPU.
            tile_count = 1 if integrated else len(tiles or sysfs.numbered(f"{card.folder}/gt", "gt")) or 1
            nodes = drm.render_nodes(card.render_minor)
            closed = sysfs.closed_node(self.environ, *nodes)
            name, gib = _MODELS.get(product, (f"{'integrated ' * integrated}GPU {product:04x}", 0))
            too_old = product and product >> 8 in _TOO_OLD and "Intel's compute runtime no longer drives it"
            devices.append(
                Device(
                    "intel",
                    index,
                    f"INTEL-{card.pci}",
                    f"Intel {name}",
                    sysfs.host_memory() if integrated else memory or None,
                    pci=card.pci,
                    fault=closed,
                    details={
                        "folder": card.folder,
                        "nodes": nodes,
                        "closed": bool(closed or too_old),
                        "unusable": too_old or sysfs.absent_node(self.environ, *nodes),
                        "integrated": integrated,
                        "least_memory": gib << 30,
                        "tiles": tile_count,
                        "listing": [other.pci for other in cards],
                    },
                )
            )
        return devices

    def read(self, device: Device) -> Reading:
        folder = device.details["folder"]
        if not os.path.isdir(folder):
            return Reading(fault=sysfs.LOST, renumbered=True)
        look = sysfs.Readout()
        free = look.number(f"{folder}/lmem_avail_bytes")
        clients = drm.clients(device.pci or "")
        loads = self._loads[device.uuid] = self._loads_since_last_look(device, clients)
        return look.sensors(f"{folder}/device")._replace(
            # Seeing none proves nothing, since those of other users are hidden.
            processes=drm.processes(clients, _COMPUTE_ENGINES) or None,
            memory_used=None
            if free is None or not device.memory_bytes
            else max(device.memory_bytes - free, 0),
            utilization=min(sum(loads.values()), 1.0) if loads else None,
            failed=look.failed,
            renumbered=device.details.get("listing") not in (None, [card.pci for card in self._cards()]),
        )

    def process_loads(self, device: Device) -> list[tuple[int, float]] | None:
        return list(self._loads.get(device.uuid, {}).items()) or None

    def mask(self, environ: Mapping[str, str]) -> str | None:
        mask = environ.get("ZE_AFFINITY_MASK")
        return None if mask in ("", "default") else mask

    def visible(self, devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
        if (mask := self.mask(environ)) is None:
            return list(devices)
        named = {entry.strip() for entry in mask.split(",")}
        flat = environ.get("ZE_FLAT_DEVICE_HIERARCHY") in ("FLAT", "COMBINED")
        found = []
        first_tile = 0
        for number, device in enumerate(_as_counted(devices, environ.get(_BY_ADDRESS) == "1")):
            tiles = range(device.details.get("tiles", 1))
            needed = {str(first_tile + tile) if flat else f"{number}.{tile}" for tile in tiles}
            if needed <= named or (not flat and str(number) in named):
                found.append(device)
            first_tile += len(tiles)
        return found

    def grant(self, granted: Sequence[Device], devices: Sequence[Device]) -> Grant:
        if not granted:
            return Grant({"ZE_AFFINITY_MASK": _NO_CARD} if devices else {})
        uuids = {device.uuid for device in granted}
        numbers = [str(number) for number, device in enumerate(_as_counted(devices)) if device.uuid in uuids]
        return Grant(
            {"ZE_AFFINITY_MASK": ",".join(numbers) or _NO_CARD, **_NUMBERING},
            tuple(node for device in granted for node in device.details.get("nodes", ())),
            tuple(filter(os.path.isdir, ["/dev/dri/by-path"])),
        )

    def _cards(self) -> list[drm.DrmCard]:
        cards = drm.cards(sysfs.root(self.environ), _VENDOR_ID)
        return [card for card in cards if card.driver in ("i915", "xe", None)]

    def _loads_since_last_look(self, device: Device, clients: dict[str, drm.DrmClient]) -> dict[int, float]:
        now = time.monotonic()
        then, before = self._last_look.get(device.uuid, (now, {}))
        self._last_look[device.uuid] = now, clients
        loads: dict[int, float] = {}
        for key in clients.keys() & before.keys() if now - then < _RECENT_SECONDS else ():
            client = clients[key]
            loads[client.pid] = min(loads.get(client.pid, 0) + drm.load(before[key], client), 1.0)
        return loads


def _as_counted(devices: Sequence[Device], by_address: bool = False) -> list[Device]:
    """The runtime puts an integrated GPU after the cards."""
    return sorted(
        drm.counted(devices), key=lambda one: not by_address and bool(one.details.get("integrated"))
    )
