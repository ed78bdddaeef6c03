"""AMD cards and their partitions, from sysfs: ROCm's topology (KFD) lists them, and amdgpu has the readings."""

from __future__ import annotations

import errno
import glob
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuce.devices import drm, sysfs
from gpuce.devices.vendor import ListingVendor, counting
from gpuce.model.device import DESKTOP, Device, DeviceProcess, Grant, Reading

_VENDOR_ID = 0x1002
_VGA_CLASS = 0x0300
# HIP and OpenCL count within what ROCR_VISIBLE_DEVICES has left, by the first of these that is not empty.
_UPPER_MASKS = "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"
# Values of gfx_target_version.
_PARTITIONABLE = range(90400, 100000)
_INSTINCT = {90008, 90010, *_PARTITIONABLE}
_INTEGRATED = {90002, 90012, 100303, 100305, 100306, 110003, *range(110500, 110600)}
# libdrm's names, for cards that do not know their own.
_NAMES_FILE = "/usr/share/libdrm/amdgpu.ids"


class _KfdNode(NamedTuple):
    """What ROCm counts as a GPU."""

    position: int
    folder: str
    properties: dict[str, int]
    pci: str | None = None
    fault: str | None = None


class Amd(ListingVendor):
    mask_variables = ("ROCR_VISIBLE_DEVICES", *_UPPER_MASKS)

    @property
    def _kfd(self) -> str:
        return f"{sysfs.root(self.environ)}/class/kfd/kfd"

    def absence(self) -> str | None:
        if os.path.isdir(self._kfd) or drm.cards(sysfs.root(self.environ), _VENDOR_ID):
            return None
        return "no AMD driver was found (amdgpu)"

    def find(self) -> list[Device]:
        cards = drm.cards(sysfs.root(self.environ), _VENDOR_ID)
        nodes = self._topology() if os.path.isdir(self._kfd) else _without_topology(cards)
        listing = self._listing()
        return [self._device(node, nodes, cards, listing) for node in nodes]

    def read(self, device: Device) -> Reading:
        details, card = device.details, device.details["card"]
        if not os.path.isdir(card or details["folder"]):
            return Reading(fault=sysfs.LOST, renumbered=True)
        renumbered = details.get("listing") not in (None, self._listing())
        screen = bool(card) and _drives_a_screen(card)
        processes = self._processes(device, screen)
        if card is None:
            return Reading(processes, renumbered=renumbered)
        look = sysfs.Readout()
        fault = None if self.settings.get("ignore_ecc") else _memory_fault(card, look)
        sensed = look.sensors(card)._replace(
            processes=processes, fault=fault, failed=look.failed, renumbered=renumbered
        )
        if details["partition"]:
            # The card's load, memory and power would count the neighbours' work as this one's.
            used = None if processes is None else sum(process.memory_bytes or 0 for process in processes)
            return sensed._replace(memory_used=used, energy_joules=None, power_watts=None)
        busy = look.number(f"{card}/gpu_busy_percent", most=100)
        failures = len(look.failed)
        used = look.number(f"{card}/mem_info_vram_used")
        if processes is None and len(look.failed) > failures:
            return Reading(
                fault=f"neither its memory nor its processes can be read: {look.failed[-1]}; {sysfs.SEE_WHY}"
            )
        if used is not None and details.get("integrated"):
            used += look.number(f"{card}/mem_info_gtt_used") or 0
        return sensed._replace(
            memory_used=used,
            utilization=None if busy is None else busy / 100,
            # What other users draw, and so the display server as a rule, is never listed.
            background=DESKTOP if screen else None,
        )

    def visible(self, devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
        lower = environ.get("ROCR_VISIBLE_DEVICES")
        upper = next((environ[name] for name in _UPPER_MASKS if environ.get(name)), None)
        left = list(devices)
        # Slurm writes one list to all of these, and means it once.
        for mask in dict.fromkeys([lower, upper]):
            if mask is not None:
                left = _select(drm.counted(left), mask)
        return left

    def grant(self, granted: Sequence[Device], devices: Sequence[Device]) -> Grant:
        if not granted:
            return Grant({"ROCR_VISIBLE_DEVICES": ""} if devices else {})
        numbers = {device.uuid: str(number) for number, device in enumerate(drm.counted(devices))}
        names = [one.uuid if one.details.get("named") else numbers.get(one.uuid, "-1") for one in granted]
        return Grant(
            {
                "ROCR_VISIBLE_DEVICES": ",".join(names),
                # While this is set, HIP ignores the value that hides NVIDIA's cards.
                "HIP_VISIBLE_DEVICES": counting(granted),
                "CUDA_VISIBLE_DEVICES": None,
                "GPU_DEVICE_ORDINAL": None,
            },
            tuple(dict.fromkeys(node for device in granted for node in device.details.get("nodes", ()))),
        )

    def _listing(self) -> str:
        """Changes whenever ROCm's numbers may have."""
        folders = sysfs.numbered(f"{self._kfd}/topology/nodes") or sysfs.numbered(
            f"{sysfs.root(self.environ)}/class/drm", "card"
        )
        return f"{len(folders)} {sysfs.text_or_none(f'{self._kfd}/topology/generation_id')}"

    def _topology(self) -> list[_KfdNode]:
        nodes = []
        position = 0
        for folder in sysfs.numbered(f"{self._kfd}/topology/nodes").values():
            path = f"{folder}/properties"
            try:
                written = sysfs.pairs(sysfs.content(path))
                properties = {name: int(value) for name, value in written.items() if value.isdecimal()}
                if properties["simd_count"] == 0:
                    continue  # A CPU.
                nodes.append(_KfdNode(position, folder, properties, _address(properties)))
            except (KeyError, OSError) as error:
                if sysfs.number_or_none(f"{folder}/gpu_id") == 0:
                    continue  # A CPU all the same.
                # EPERM is a device outside our cgroup, as those of other batch jobs are.
                if getattr(error, "errno", None) != errno.EPERM:
                    complaint = f"lacks {error}" if isinstance(error, KeyError) else "cannot be read"
                    nodes.append(_KfdNode(position, folder, {}, fault=f"{path} {complaint}; {sysfs.SEE_WHY}"))
            position += 1
        return nodes

    def _device(
        self, node: _KfdNode, nodes: list[_KfdNode], cards: list[drm.DrmCard], listing: str
    ) -> Device:
        if node.fault:
            return Device("amd", node.position, f"?amd-{node.position}", fault=node.fault)
        properties = node.properties
        minor, unique = properties.get("drm_render_minor"), properties.get("unique_id")
        version = properties.get("gfx_target_version", 0)
        card = next((card.device for card in cards if card.pci == node.pci), None)
        partition = version in _PARTITIONABLE and (
            sum(other.pci == node.pci for other in nodes) > 1
            or (card and sysfs.text_or_none(f"{card}/current_compute_partition")) not in (None, "SPX")
        )
        # Partitions share their card's id, so ROCm can be told of one only by its number.
        named = unique and not partition and [n.properties.get("unique_id") for n in nodes].count(unique) == 1
        stem = f"GPU-{unique:016x}" if unique else f"AMD-{node.pci}"
        files = ["/dev/kfd", *drm.render_nodes(minor)]
        closed = sysfs.closed_node(self.environ, *files)
        integrated = version in _INTEGRATED or bool(
            properties.get("cpu_cores_count") and version not in _PARTITIONABLE
        )
        memory = _memory(node, None if partition else card)
        if integrated and card:
            # It has a little memory set aside, and takes the rest from the host's.
            memory = (memory or 0) + (sysfs.number_or_none(f"{card}/mem_info_gtt_total") or 0) or None
        driven = all(other.driver != "radeon" for other in cards if other.pci == node.pci)
        return Device(
            "amd",
            node.position,
            stem if named else f"{stem}-{minor or node.position}",
            _model(properties, card) + (" partition" if partition else ""),
            memory,
            pci=node.pci,
            fault=closed,
            details={
                "named": bool(named),
                "folder": node.folder,
                "card": card,
                "partition": partition,
                "gpu_id": sysfs.number_or_none(f"{node.folder}/gpu_id"),
                "nodes": files,
                "closed": bool(closed) or not driven,
                "unusable": sysfs.absent_node(self.environ, *files)
                if driven
                else "ROCm cannot use the radeon driver",
                "integrated": integrated,
                "least_memory": 32 << 30 if version in _INSTINCT else 0,
                "listing": listing,
            },
        )

    def _processes(self, device: Device, screen: bool) -> list[DeviceProcess] | None:
        gpu_id = device.details["gpu_id"]
        if gpu_id is None or not os.access(f"{self._kfd}/proc", os.R_OK):
            return None
        found: dict[int, DeviceProcess] = {}
        if screen and device.pci:
            # ROCm does not know the programs that draw on the screen.
            found = {process.pid: process for process in drm.processes(drm.clients(device.pci), ())}
        for pid, folder in sysfs.numbered(f"{self._kfd}/proc").items():
            # Every ROCm process has an entry for every card, whether it uses the card or not.
            memory = sysfs.number_or_none(f"{folder}/vram_{gpu_id}")
            queues = sysfs.numbered(f"{folder}/queues").values()
            if memory or any(sysfs.number_or_none(f"{queue}/gpuid") == gpu_id for queue in queues):
                found[pid] = DeviceProcess(pid, memory)
        return list(found.values())


def _address(properties: dict[str, int]) -> str:
    location = properties["location_id"]
    # A partition's number stands where the PCI function would.
    function = 0 if properties.get("gfx_target_version", 0) in _PARTITIONABLE else location & 7
    return f"{properties.get('domain', 0):04x}:{location >> 8 & 255:02x}:{location >> 3 & 31:02x}.{function}"


def _without_topology(cards: list[drm.DrmCard]) -> list[_KfdNode]:
    """The cards of a kernel that lacks KFD, described as KFD would."""
    nodes = []
    for position, card in enumerate(cards):
        properties = {
            "unique_id": sysfs.number_or_none(f"{card.device}/unique_id", 16),
            "device_id": sysfs.number_or_none(f"{card.device}/device", 16),
            "drm_render_minor": card.render_minor,
        }
        nodes.append(_KfdNode(position, card.folder, {k: v for k, v in properties.items() if v}, card.pci))
    return nodes


def _model(properties: dict[str, int], card: str | None) -> str:
    if card and (name := sysfs.text_or_none(f"{card}/product_name")):
        return name.splitlines()[0]
    product = properties.get("device_id", 0)
    revision = sysfs.number_or_none(f"{card}/revision", 16) if card else None
    wanted = f"{product:04X}," + ("" if revision is None else f"\t{revision:02X},")
    lines = (sysfs.text_or_none(_NAMES_FILE) or "").splitlines()
    names = {line.rpartition("\t")[2] for line in lines if line.startswith(wanted)}
    if len(names) == 1:
        return names.pop()
    version = properties.get("gfx_target_version")
    target = f" gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else ""
    return f"AMD GPU {product:04x}{target}"


def _memory(node: _KfdNode, card: str | None) -> int | None:
    if card and (total := sysfs.number_or_none(f"{card}/mem_info_vram_total")):
        return total
    size = sysfs.pairs(sysfs.text_or_none(f"{node.folder}/mem_banks/0/properties")).get("size_in_bytes", "")
    return (int(size) if size.isdecimal() else node.properties.get("local_mem_size")) or None


def _drives_a_screen(card: str) -> bool:
    booted_on = sysfs.number_or_none(f"{card}/boot_vga")
    if booted_on or (
        booted_on is None and (sysfs.number_or_none(f"{card}/class", 16) or 0) >> 8 == _VGA_CLASS
    ):
        return True
    outputs = glob.glob(f"{glob.escape(os.path.dirname(card))}/card*-*/enabled")
    return any(sysfs.text_or_none(path) == "enabled" for path in outputs)


def _memory_fault(card: str, look: sysfs.Readout) -> str | None:
    remedy = "reset it with amd-smi reset --gpureset, or set devices.ignore_ecc"
    uncorrected = sysfs.pairs(look.text(f"{card}/ras/umc_err_count"), ":").get("ue", "")
    if uncorrected.isdecimal() and int(uncorrected):
        return f"uncorrected ECC errors ({uncorrected}); {remedy}"
    flags = {line.strip()[-1:] for line in (look.text(f"{card}/ras/gpu_vram_bad_pages") or "").splitlines()}
    if "F" in flags:
        return "ECC: retiring a faulty memory page has failed; have it serviced, or set devices.ignore_ecc"
    if "P" in flags:
        return f"ECC: faulty memory waits to be retired; {remedy}"
    return None


def _select(devices: list[Device], mask: str) -> list[Device]:
    found: list[Device] = []
    for entry in (entry.strip().upper() for entry in mask.split(",")):
        if entry.isdecimal():
            named = [device for position, device in enumerate(devices) if str(position) == entry]
        else:
            named = [device for device in devices if len(entry) > 4 and device.uuid.upper().startswith(entry)]
        if len(named) != 1 or named[0] in found:
            break  # As in ROCm, an entry that is unknown, ambiguous or repeated ends the list.
        found += named
    return found
