"""Intel GPUs under the i915 and xe drivers, from sysfs and /proc. A card is one device, whatever its tiles."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from gpuce.devices import drm, sysfs
from gpuce.devices.vendor import ListingVendor
from gpuce.model.device import Device, Grant, Reading

_VENDOR_ID = 0x8086
_INTEGRATED_AT = "0000:00:02.0"
# sysfs has no names. Other cards go by their PCI id.
_MODELS = {
    0x0BD5: "Data Center GPU Max 1550",
    0x0BDA: "Data Center GPU Max 1100",
    0x56C0: "Data Center GPU Flex 170",
    0x56C1: "Data Center GPU Flex 140",
    0x56A0: "Arc A770",
    0x56A1: "Arc A750",
    0xE20B: "Arc B580",
}
# Without these, a number in the mask may mean a tile, and the cards may come in any order.
_NUMBERING = {"ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE", "ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1"}
# An empty mask shows every card, so they are hidden by naming one that no machine has.
_NO_CARD = "9999"
# i915's and xe's names for the engines that drawing does not need.
_COMPUTE_ENGINES = "compute", "ccs"
# A load is the work between two looks. Over a longer time, it says nothing of the present.
_RECENT_SECONDS = 60.0


class Intel(ListingVendor):
    mask_variables = ("ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY")

    def __init__(self, environ: Mapping[str, str], settings: Mapping[str, Any]) -> None:
        super().__init__(environ, settings)
        self._last_look: dict[str, tuple[float, dict[str, drm.Client]]] = {}
        self._loads: dict[str, dict[int, float]] = {}

    def absence(self) -> str | None:
        return None if self._cards() else "no Intel GPU driver was found (i915 or xe)"

    def find(self) -> list[Device]:
        devices = []
        for index, card in enumerate(self._cards()):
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
            devices.append(
                Device(
                    "intel",
                    index,
                    f"INTEL-{card.pci}",
                    "Intel " + _MODELS.get(product, f"{'integrated ' * integrated}GPU {product:04x}"),
                    memory or None,
                    pci=card.pci,
                    fault=closed,
                    on_request=integrated,
                    details={
                        "folder": card.folder,
                        "nodes": nodes,
                        "closed": bool(closed),
                        "tiles": tile_count,
                    },
                )
            )
        return devices

    def read(self, device: Device) -> Reading:
        folder = device.details["folder"]
        if not os.path.isdir(folder):
            return Reading(fault=sysfs.LOST)
        try:
            free = sysfs.number(f"{folder}/lmem_avail_bytes")
            sensed = sysfs.sensors(f"{folder}/device")
        except sysfs.Odd as error:
            return Reading(fault=str(error))
        clients = drm.clients(device.pci or "")
        loads = self._loads[device.uuid] = self._loads_since_last_look(device, clients)
        return sensed._replace(
            # Seeing none proves nothing, since those of other users are hidden.
            processes=drm.processes(clients, _COMPUTE_ENGINES) or None,
            memory_used=None
            if free is None or not device.memory_bytes
            else max(device.memory_bytes - free, 0),
            utilization=min(sum(loads.values()), 1.0) if loads else None,
        )

    def process_loads(self, device: Device) -> list[tuple[int, float]] | None:
        return list(self._loads.get(device.uuid, {}).items()) or None

    def visible(self, devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
        mask = environ.get("ZE_AFFINITY_MASK", "")
        if mask in ("", "default"):
            return list(devices)
        named = {entry.strip() for entry in mask.split(",")}
        flat = environ.get("ZE_FLAT_DEVICE_HIERARCHY") in ("FLAT", "COMBINED")
        found = []
        first_tile = 0
        for number, device in enumerate(drm.counted(devices)):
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
        numbers = [str(number) for number, device in enumerate(drm.counted(devices)) if device.uuid in uuids]
        return Grant(
            {"ZE_AFFINITY_MASK": ",".join(numbers) or _NO_CARD, **_NUMBERING},
            tuple(node for device in granted for node in device.details.get("nodes", ())),
            tuple(filter(os.path.isdir, ["/dev/dri/by-path"])),
        )

    def _cards(self) -> list[drm.Card]:
        cards = drm.cards(sysfs.root(self.environ), _VENDOR_ID)
        return [card for card in cards if card.driver in ("i915", "xe", None)]

    def _loads_since_last_look(self, device: Device, clients: dict[str, drm.Client]) -> dict[int, float]:
        now = time.monotonic()
        then, before = self._last_look.get(device.uuid, (now, {}))
        self._last_look[device.uuid] = now, clients
        loads: dict[int, float] = {}
        for key in clients.keys() & before.keys() if now - then < _RECENT_SECONDS else ():
            client = clients[key]
            loads[client.pid] = min(loads.get(client.pid, 0) + drm.load(before[key], client), 1.0)
        return loads
