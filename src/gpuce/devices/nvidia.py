"""NVIDIA cards and their MIG slices, through NVML."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from gpuce.devices import drm, sysfs
from gpuce.devices.nvml import LIBRARY, NO_LIBRARY, SEE_WHY, CardFault, Nvml
from gpuce.devices.vendor import NoDriver, Vendor
from gpuce.model.attempt import DevicesSection
from gpuce.model.device import DRIVER, KERNEL, WINDOWS, Device, DeviceProcess, Grant, Reading, model_matches

_VENDOR_ID = 0x10DE
_MODE_REFUSALS = {
    3: "the device does not support it",
    4: "only root may set it; the site can name a command that does, as mode_helper under [devices]",
}
# Being idle or at the power cap is no fault. The last two are also on at idle, and while clocks change.
_THROTTLES = {0x40: "heat", 0x80: "power brake", 0x20: "heat", 0x8: "hardware slowdown"}
_HARDWARE_CAUSES = 0x40 | 0x80
_SLOWDOWN, _HOTTEST_NORMAL = 1, 3
_USUAL_LIMIT, _NEAR_DEGREES = 90, 10
_SECOND_LOOK_SECONDS = 0.2
# A context takes hundreds of MiB on today's cards, and about 60 on the oldest.
_SMALLEST_CONTEXT = 32 << 20
_LISTS = "GetGraphicsRunningProcesses", "GetMPSComputeRunningProcesses", "GetComputeRunningProcesses"
MODES = {0: "default", 1: "exclusive_thread", 2: "prohibited", 3: "exclusive_process"}
# The kernel manages the memory of the first, and keeps its caches there. The second have only the host's.
_KERNEL_MEMORY = "GH200", "GB200", "GB300"
_UNIFIED_MEMORY = "GB10", "Thor", "Orin"
# These belong to the host's driver, so a container cannot bring its own.
_DRIVER_LIBRARIES = "libcuda.so*", "libnvidia-*.so.*", "libnvcuvid.so.1", "libnvoptix.so.1"
_DRIVER_FILES = "/usr/bin/nvidia-smi", "/etc/OpenCL/vendors/nvidia.icd"
_MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"
# Under WSL2, every card is reached through this one node.
_WSL_NODE = "/dev/dxg"
# The libraries in `lib` only ask libdxcore where in `drivers` the real ones are, so both keep their paths.
_WSL_MOUNTS = (
    *(f"/usr/lib/wsl/lib/{name}" for name in (*_DRIVER_LIBRARIES, "libdxcore.so", "nvidia-smi")),
    "/usr/lib/wsl/lib",
    "/usr/lib/wsl/drivers",
)


class Nvidia(Vendor):
    mask_variables = ("CUDA_VISIBLE_DEVICES",)

    def __init__(self, environ: Mapping[str, str], settings: DevicesSection) -> None:
        super().__init__(environ, settings)
        self._library: Nvml | None = None
        self._libraries: str | None = None
        self._handles: dict[str, tuple[Any, Any]] = {}
        self._braked: set[str] = set()

    def absence(self) -> str | None:
        # On a batch node this path is the submitter's, which our own loader has never seen.
        folders = self.environ.get("LD_LIBRARY_PATH", "").split(":")
        if any(os.path.exists(f"{folder}/{LIBRARY}") for folder in folders if folder):
            return None
        try:
            ctypes.CDLL(LIBRARY)
        except OSError:
            # In a container, sysfs shows the host's cards, whose driver is no business of ours.
            for card in drm.cards(sysfs.root(self.environ), _VENDOR_ID):
                if card.driver == "nouveau" and not sysfs.absent_node(
                    self.environ, *drm.render_nodes(card.render_minor)
                ):
                    why = f"NVIDIA's driver is missing: the card at {card.pci} is under nouveau, which has no CUDA"
                    raise NoDriver(f"{why}; install NVIDIA's driver, and reboot", True) from None
            return NO_LIBRARY
        return None

    @property
    def started(self) -> bool:
        return self._library is not None

    def start(self) -> None:
        self._library = Nvml()
        self._libraries = self._libraries or _library_folder()

    def let_go(self) -> None:
        if self._library is not None:
            self._library.close()
        self._library, self._handles = None, {}

    def count(self) -> int:
        # Handles go stale when a card is partitioned anew.
        self._handles.clear()
        return self._nvml.count()

    def describe(self, index: int) -> list[Device]:
        nvml, uuid = self._nvml, f"?nvidia-{index}"
        try:
            handle = nvml.need("GetHandleByIndex", index)
            uuid = nvml.need("GetUUID", handle)
            pci = nvml.ask(uuid, "GetPciInfo", handle)
            details = {"minor": nvml.ask(uuid, "GetMinorNumber", handle), "libraries": self._libraries}
            if self._under_wsl:
                details["wsl"] = True
            model = nvml.ask(uuid, "GetName", handle)
            card = Device("nvidia", index, uuid, model, pci=pci and pci.busId[-12:].lower(), details=details)
            if self._is_split(uuid, handle):
                fault = "MIG is on and it has no slices; make some with `nvidia-smi mig`, or turn MIG off"
                return self._slices(card, handle) or [card._replace(solo=True, fault=fault)]
            unified = sysfs.host_memory() if _is_one_of(_UNIFIED_MEMORY, card) else None
            return [card._replace(memory_bytes=self._memory(uuid, handle)[0] or unified)]
        except CardFault as fault:
            return [Device("nvidia", index, uuid, fault=str(fault))]

    def read(self, device: Device) -> Reading:
        try:
            return self._read(device)
        except CardFault as fault:
            self._handles.pop(device.uuid, None)
            # CUDA leaves out a card that it cannot open.
            return Reading(fault=str(fault), renumbered=True)

    def process_loads(self, device: Device) -> list[tuple[int, float]] | None:
        since = int((time.time() - 2) * 1e6)
        try:
            samples = self._nvml.need("GetProcessUtilization", self._open(device)[0], since) or []
        except CardFault:
            return None
        latest = {
            sample.pid: sample.smUtil / 100 for sample in sorted(samples, key=lambda one: one.timeStamp)
        }
        return list(latest.items())

    def set_mode(self, device: Device, mode: str) -> str | None:
        number = next(number for number, name in MODES.items() if name == mode)
        binding = self._nvml.binding
        try:
            binding.nvmlDeviceSetComputeMode(self._open(device)[0], number)
        except CardFault as fault:
            return str(fault)
        except binding.NVMLError as error:
            return _MODE_REFUSALS.get(error.value, f"NVML failed: {error}")
        return None

    def record(self, index: int | None) -> dict[str, Any]:
        from gpuce.devices import nvml_recording

        if index is not None:
            return nvml_recording.of_card(self._nvml, index)
        return {**nvml_recording.of_driver(self._nvml), "wsl": self._under_wsl}

    def device_file(self, device: Device) -> str | None:
        return _WSL_NODE if device.details.get("wsl") else f"/dev/nvidia{device.details.get('minor')}"

    def visible(self, devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
        if "CUDA_VISIBLE_DEVICES" not in environ:
            return list(devices)
        found: list[Device] = []
        for entry in environ["CUDA_VISIBLE_DEVICES"].split(","):
            named = [device for device in devices if _names(entry.strip(), device)]
            if len({device.index for device in named}) != 1:
                break  # As in CUDA, an entry that is invalid or ambiguous ends the list.
            found += [device for device in named if device not in found]
        return found

    def grant(self, granted: Sequence[Device], devices: Sequence[Device]) -> Grant:
        if not granted:
            return Grant({"CUDA_VISIBLE_DEVICES": ""})
        # CUDA leaves out a card that it cannot open, and counts differently once MIG or MPS is on.
        last = max(device.index for device in granted)
        by_uuid = (
            self.settings.get("by_uuid")
            or granted[0].details.get("mps")
            or any(device.solo or (device.fault and device.index < last) for device in devices)
        )
        names = ",".join(device.uuid if by_uuid else str(device.index) for device in granted)
        variables: dict[str, str | None] = {"CUDA_VISIBLE_DEVICES": names, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        if granted[0].details.get("wsl"):
            return Grant(variables, (_WSL_NODE,), _WSL_MOUNTS, ("nvidia.com/gpu=all",))
        folder = granted[0].details.get("libraries")
        beside = (*_DRIVER_LIBRARIES, "../bin/nvidia-smi")
        mounts = (*(os.path.normpath(f"{folder}/{name}") for name in beside if folder), *_DRIVER_FILES)
        nodes = [f"/dev/nvidia{device.details.get('minor')}" for device in granted]
        return Grant(
            variables,
            ("/dev/nvidiactl", "/dev/nvidia-uvm", *nodes, *_slice_nodes(granted[0])),
            mounts,
            tuple(f"nvidia.com/gpu={device.uuid}" for device in granted),
        )

    @property
    def _under_wsl(self) -> bool:
        return os.path.exists(sysfs.node(self.environ, _WSL_NODE))

    @property
    def _nvml(self) -> Nvml:
        assert self._library is not None
        return self._library

    def _open(self, device: Device) -> tuple[Any, Any]:
        """The handles of a device and of its card, which differ for a slice."""
        if device.uuid not in self._handles:
            card = self._find_card(device.details.get("card", device.uuid), device.index)
            handle = self._nvml.slices(card).get(device.uuid) if device.solo else card
            if handle is None:
                raise CardFault("its card has been partitioned anew; `gpuce gpus` lists the new slices")
            self._handles[device.uuid] = handle, card
        return self._handles[device.uuid]

    def _find_card(self, uuid: str, likely: int) -> Any:
        """Not by NVML's own search, which opens the other cards and fails if any of them is lost."""
        nvml, fault = self._nvml, CardFault(sysfs.LOST)
        for index in sorted(range(nvml.count()), key=lambda index: index != likely):
            try:
                if nvml.need("GetUUID", handle := nvml.need("GetHandleByIndex", index)) == uuid:
                    return handle
            except CardFault as error:
                fault = error if index == likely else fault
        raise fault

    def _is_split(self, uuid: str, handle: Any) -> bool:
        nvml = self._nvml
        nvml.failed.clear()
        if (modes := nvml.ask(uuid, "GetMigMode", handle)) is not None:
            return bool(modes[0])
        # Taken for whole, a split card would be given out over the jobs that have its slices.
        try:
            return bool(nvml.failed and nvml.slices(handle))
        except CardFault:
            return False

    def _slices(self, card: Device, handle: Any) -> list[Device]:
        ask = self._nvml.ask
        return [
            card._replace(
                uuid=uuid,
                model=ask(uuid, "GetName", part),
                memory_bytes=self._memory(uuid, part)[0],
                solo=True,
                details={
                    **card.details,
                    "card": card.uuid,
                    "instance": [ask(uuid, f"Get{kind}InstanceId", part) for kind in ("Gpu", "Compute")],
                },
            )
            for uuid, part in self._nvml.slices(handle).items()
        ]

    def _read(self, device: Device) -> Reading:
        nvml, uuid = self._nvml, device.uuid
        handle, card = self._open(device)
        nvml.failed.clear()
        computing, processes = self._processes(uuid, handle)
        _, used, background = self._memory(uuid, handle)
        if used is None and not computing:
            why = ", ".join(dict.fromkeys(nvml.failed)) or "the driver offers neither"
            return Reading(fault=f"neither its memory nor its processes can be read: {why}; {SEE_WHY}")
        if device.details.get("wsl"):
            background = WINDOWS
        elif _is_one_of(_KERNEL_MEMORY, device) and not device.solo:
            background = KERNEL
        load = nvml.ask(uuid, "GetUtilizationRates", handle)
        energy = nvml.ask(uuid, "GetTotalEnergyConsumption", handle)
        power = nvml.ask(uuid, "GetPowerUsage", handle) if energy is None else None
        temperature = nvml.either(uuid, ["GetTemperatureV", "GetTemperature"], card, 0)
        fault, warning = (None, None) if self.settings.get("ignore_ecc") else self._memory_health(uuid, card)
        return Reading(
            processes=processes,
            memory_used=used,
            utilization=None if load is None else load.gpu / 100,
            temperature=temperature,
            throttle=self._throttle(uuid, card, temperature),
            fault=fault,
            energy_joules=None if energy is None else energy / 1000,
            power_watts=None if power is None else power / 1000,
            mode=MODES.get(nvml.ask(uuid, "GetComputeMode", handle)),
            background=background,
            context_bytes=_SMALLEST_CONTEXT,
            warning=warning,
            renumbered=nvml.ask(uuid, "GetIndex", card) not in (None, device.index),
            failed=list(dict.fromkeys(nvml.failed)),
        )

    def _memory(self, uuid: str, handle: Any) -> tuple[int | None, int | None, str | None]:
        """Total and used bytes, and who is counted in the latter without being a user."""
        nvml = self._nvml
        if (memory := nvml.ask(uuid, "GetMemoryInfo", handle, nvml.binding.nvmlMemory_v2)) is not None:
            # NVIDIA's header is of two minds about whether `used` includes `reserved`; this holds either way.
            return memory.total, max(memory.total - memory.free - memory.reserved, 0), None
        if (memory := nvml.ask(uuid, "GetMemoryInfo", handle)) is not None:
            return memory.total, memory.used, DRIVER
        return None, None, None

    def _processes(self, uuid: str, handle: Any) -> tuple[bool, list[DeviceProcess] | None]:
        """Whether those that compute could be listed, and all that were."""
        ask = self._nvml.ask
        drawing, clients, direct = [ask(uuid, call, handle) for call in _LISTS]
        computing = {**(clients or {}), **(direct or {})}
        listed = [
            DeviceProcess(pid, memory, pid in computing, pid in (drawing or ()))
            for pid, memory in {**(drawing or {}), **computing}.items()
        ]
        return direct is not None, listed if listed or direct is not None else None

    def _throttle(self, uuid: str, card: Any, temperature: float | None) -> str | None:
        nvml = self._nvml
        calls = ["GetCurrentClocksEventReasons", "GetCurrentClocksThrottleReasons"]
        reasons = (nvml.either(uuid, calls, card) or 0) & sum(_THROTTLES)
        if not reasons:
            self._braked.discard(uuid)
            return None
        if not self._is_hot(uuid, card, temperature):
            reasons &= _HARDWARE_CAUSES
            if reasons and uuid not in self._braked:
                time.sleep(_SECOND_LOOK_SECONDS)
                reasons &= nvml.either(uuid, calls, card) or 0
        (self._braked.add if reasons else self._braked.discard)(uuid)
        return next((name for bit, name in _THROTTLES.items() if reasons & bit), None)

    def _is_hot(self, uuid: str, card: Any, temperature: float | None) -> bool:
        limits = (
            self._nvml.ask(uuid, "GetTemperatureThreshold", card, n) for n in (_SLOWDOWN, _HOTTEST_NORMAL)
        )
        return bool((temperature or 0) >= min(filter(None, limits), default=_USUAL_LIMIT) - _NEAR_DEGREES)

    def _memory_health(self, uuid: str, card: Any) -> tuple[str | None, str | None]:
        """A fault and a warning."""
        nvml, binding = self._nvml, self._nvml.binding
        remedy = "reset it with nvidia-smi --gpu-reset, or set devices.ignore_ecc"
        uncorrected, since_reset = binding.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, binding.NVML_VOLATILE_ECC
        if errors := nvml.ask(uuid, "GetTotalEccErrors", card, uncorrected, since_reset):
            return f"uncorrected ECC errors ({errors}); {remedy}", None
        _, uncorrected_rows, pending, failed = nvml.ask(uuid, "GetRemappedRows", card) or (0, 0, 0, 0)
        if failed:
            return (
                "ECC: remapping a faulty memory row has failed; have it serviced, or set devices.ignore_ecc",
                None,
            )
        if (pending and uncorrected_rows) or nvml.ask(uuid, "GetRetiredPagesPendingStatus", card):
            return f"ECC: faulty memory waits to be retired; {remedy}", None
        if pending:
            return None, "a memory row with corrected errors will be remapped at the card's next reset"
        return None, None


def _is_one_of(models: Sequence[str], device: Device) -> bool:
    return any(model_matches(model, device.model) for model in models)


def _library_folder() -> str | None:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return next(
            (line[line.index("/") : line.rindex("/")] for line in maps if "/libnvidia-ml.so" in line), None
        )


def _slice_nodes(device: Device) -> list[str]:
    """The files that admit a process to a MIG slice."""
    if not device.solo or not os.path.exists(_MIG_MINORS):
        return []
    instance, compute = device.details.get("instance", (None, None))
    prefix = f"gpu{device.details.get('minor')}/gi{instance}"
    with open(_MIG_MINORS) as file:
        minors = dict(map(str.split, file))
    names = f"{prefix}/access", f"{prefix}/ci{compute}/access"
    return [f"/dev/nvidia-caps/nvidia-cap{minors[name]}" for name in names if name in minors]


def _names(entry: str, device: Device) -> bool:
    """Whether an entry of CUDA_VISIBLE_DEVICES means this device."""
    card = device.details.get("card", device.uuid)
    if entry.isdecimal():
        return int(entry) == device.index
    if entry.startswith("MIG-GPU-"):
        return entry == "/".join(map(str, [f"MIG-{card}", *device.details.get("instance", ())]))
    return len(entry) > 4 and (device.uuid.startswith(entry) or card.startswith(entry))
