"""NVIDIA cards and their MIG slices, through NVML."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from gpuce.devices.vendor import NoDriver, Vendor
from gpuce.model.device import Device, Grant, Process, Reading

_NOT_SUPPORTED, _NO_PERMISSION, _NOT_FOUND, _NO_FUNCTION, _OLD_STRUCTURE, _UNKNOWN = 3, 4, 6, 13, 25, 999
_NO_LIBRARY = (
    "no NVIDIA driver was found (libnvidia-ml.so.1); install it, or add its folder to LD_LIBRARY_PATH"
)
_START_FAULTS = {
    4: "NVIDIA's driver refuses this user; check the permissions of /dev/nvidiactl",
    9: "NVIDIA's driver is installed but not loaded; run `modprobe nvidia` as root, or reboot",
    18: "NVIDIA's driver does not match its library, as after an upgrade; reboot, or reload the kernel module",
}
_CARD_FAULTS = {
    4: "this user may not open it",
    15: "lost: it has fallen off the bus, and needs a reset or a reboot",
    16: "it needs a reset (nvidia-smi --gpu-reset)",
}
_MODE_REFUSALS = {
    3: "the device does not support it",
    4: "only root may set it; the site can name a command that does, as mode_helper under [devices]",
}
# Being idle or at the power cap is no fault.
_THROTTLES = {0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
MODES = {0: "default", 1: "exclusive_thread", 2: "prohibited", 3: "exclusive_process"}
# These belong to the host's driver, so a container cannot bring its own.
_DRIVER_LIBRARIES = "libcuda.so*", "libnvidia-*.so.*", "libnvcuvid.so.1", "libnvoptix.so.1"
_DRIVER_FILES = "/usr/bin/nvidia-smi", "/etc/OpenCL/vendors/nvidia.icd"
_MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"
# Old drivers count their own memory as used. Recorded cards show up to 869 MiB of it.
_RESERVED_AT_MOST = 900 << 20


class Nvidia(Vendor):
    mask_variables = ("CUDA_VISIBLE_DEVICES",)

    def __init__(self, environ: Mapping[str, str], settings: Mapping[str, Any]) -> None:
        super().__init__(environ, settings)
        self._nvml: Any = None
        self._libraries: str | None = None
        self._handles: dict[str, tuple[Any, Any]] = {}
        self._unsupported: set[tuple[object, ...]] = set()

    def absence(self) -> str | None:
        import ctypes

        # On a batch node this path is the submitter's, which our own loader has never seen.
        folders = self.environ.get("LD_LIBRARY_PATH", "").split(":")
        if any(os.path.exists(f"{folder}/libnvidia-ml.so.1") for folder in folders if folder):
            return None
        try:
            ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            return _NO_LIBRARY
        return None

    def count(self) -> int:
        self._start()
        # Handles go stale when a card is partitioned anew.
        self._handles.clear()
        self._unsupported.clear()
        try:
            return int(self._nvml.nvmlDeviceGetCount())
        except self._nvml.NVMLError as error:
            raise NoDriver(_START_FAULTS.get(error.value, f"NVML failed: {error}"), True) from None

    def describe(self, index: int) -> list[Device]:
        self._start()
        nvml = self._nvml
        uuid = f"?nvidia-{index}"
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid = nvml.nvmlDeviceGetUUID(handle)
            pci = self._ask(uuid, "GetPciInfo", handle)
            card = Device(
                "nvidia",
                index,
                uuid,
                nvml.nvmlDeviceGetName(handle),
                pci=pci and pci.busId[-12:].lower(),
                details={"minor": self._ask(uuid, "GetMinorNumber", handle), "libraries": self._libraries},
            )
            if (self._ask(uuid, "GetMigMode", handle) or [0])[0]:
                fault = "MIG is on and it has no slices; make some with `nvidia-smi mig`, or turn MIG off"
                return self._slices(card, handle) or [card._replace(solo=True, fault=fault)]
            return [card._replace(memory_bytes=self._memory(uuid, handle)[0])]
        except nvml.NVMLError as error:
            return [Device("nvidia", index, uuid, fault=_card_fault(error))]

    def read(self, device: Device) -> Reading:
        self._start()
        uuid = device.uuid
        try:
            handle, card = self._open(device)
            load = self._ask(uuid, "GetUtilizationRates", handle)
            energy = self._ask(uuid, "GetTotalEnergyConsumption", handle)
            power = self._ask(uuid, "GetPowerUsage", handle) if energy is None else None
            throttles = self._either(
                uuid, card, ["GetCurrentClocksEventReasons", "GetCurrentClocksThrottleReasons"]
            )
            return Reading(
                processes=self._processes(uuid, handle),
                memory_used=self._memory(uuid, handle)[1],
                utilization=None if load is None else load.gpu / 100,
                temperature=self._either(uuid, card, ["GetTemperatureV", "GetTemperature"], 0),
                throttle=next((name for bit, name in _THROTTLES.items() if (throttles or 0) & bit), None),
                fault=None if self.settings.get("ignore_ecc") else self._memory_fault(uuid, card),
                energy_joules=None if energy is None else energy / 1000,
                power_watts=None if power is None else power / 1000,
                mode=MODES.get(self._ask(uuid, "GetComputeMode", handle)),
            )
        except self._nvml.NVMLError as error:
            self._handles.pop(uuid, None)
            return Reading(fault=_card_fault(error))

    def process_loads(self, device: Device) -> list[tuple[int, float]] | None:
        self._start()
        since = int((time.time() - 2) * 1e6)
        try:
            samples = self._nvml.nvmlDeviceGetProcessUtilization(self._open(device)[0], since)
        except self._nvml.NVMLError as error:
            return [] if error.value == _NOT_FOUND else None
        latest = {
            sample.pid: sample.smUtil / 100 for sample in sorted(samples, key=lambda one: one.timeStamp)
        }
        return list(latest.items())

    def set_mode(self, device: Device, mode: str) -> str | None:
        self._start()
        number = next(number for number, name in MODES.items() if name == mode)
        try:
            self._nvml.nvmlDeviceSetComputeMode(self._open(device)[0], number)
        except self._nvml.NVMLError as error:
            return _MODE_REFUSALS.get(error.value, f"NVML failed: {error}")
        return None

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
            or "CUDA_MPS_PIPE_DIRECTORY" in self.environ
            or any(device.solo or (device.fault and device.index < last) for device in devices)
        )
        names = ",".join(device.uuid if by_uuid else str(device.index) for device in granted)
        nodes = [f"/dev/nvidia{device.details.get('minor')}" for device in granted]
        folder = granted[0].details.get("libraries")
        return Grant(
            {"CUDA_VISIBLE_DEVICES": names, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
            ("/dev/nvidiactl", "/dev/nvidia-uvm", *nodes, *_slice_nodes(granted[0])),
            (*(f"{folder}/{name}" for name in _DRIVER_LIBRARIES if folder), *_DRIVER_FILES),
            tuple(f"nvidia.com/gpu={device.uuid}" for device in granted),
        )

    def _start(self) -> None:
        if self._nvml is None:
            import pynvml

            try:
                pynvml.nvmlInit()
            except pynvml.NVMLError as error:
                if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                    raise NoDriver(_NO_LIBRARY, False) from None
                raise NoDriver(_START_FAULTS.get(error.value, f"NVML failed: {error}"), True) from None
            self._nvml, self._libraries = pynvml, _library_folder()

    def _open(self, device: Device) -> tuple[Any, Any]:
        """The handles of a device and of its card, which differ for a slice."""
        if device.uuid not in self._handles:
            card = self._nvml.nvmlDeviceGetHandleByUUID(device.details.get("card", device.uuid))
            handle = self._nvml.nvmlDeviceGetHandleByUUID(device.uuid) if device.solo else card
            self._handles[device.uuid] = handle, card
        return self._handles[device.uuid]

    def _ask(self, uuid: str, call: str, handle: Any, *arguments: int, excused: int | None = None) -> Any:
        """The answer to a call, or None if this device, driver or binding does not have it."""
        key = (uuid, call, *arguments)
        function = getattr(self._nvml, "nvmlDevice" + call, None)
        if function is None or key in self._unsupported:
            return None
        try:
            return function(handle, *arguments)
        except self._nvml.NVMLError as error:
            # Under MIG, much of the card is for privileged eyes only.
            private = error.value == _NO_PERMISSION and uuid.startswith("MIG-")
            if error.value not in (_NOT_SUPPORTED, _NO_FUNCTION, _OLD_STRUCTURE, excused) and not private:
                raise
            self._unsupported.add(key)
            return None

    def _either(self, uuid: str, handle: Any, calls: list[str], *arguments: int) -> Any:
        answers = (self._ask(uuid, call, handle, *arguments) for call in calls)
        return next((answer for answer in answers if answer is not None), None)

    def _slices(self, card: Device, handle: Any) -> list[Device]:
        nvml = self._nvml
        slices = []
        for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            try:
                part = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            except nvml.NVMLError as error:
                if error.value == _NOT_FOUND:
                    continue
                raise
            uuid = nvml.nvmlDeviceGetUUID(part)
            instance = [self._ask(uuid, call, part) for call in ("GetGpuInstanceId", "GetComputeInstanceId")]
            slices.append(
                card._replace(
                    uuid=uuid,
                    model=nvml.nvmlDeviceGetName(part),
                    memory_bytes=self._memory(uuid, part)[0],
                    solo=True,
                    details={**card.details, "card": card.uuid, "instance": instance},
                )
            )
        return slices

    def _memory(self, uuid: str, handle: Any) -> tuple[int | None, int | None]:
        """Total and used bytes."""
        # Some WSL2 drivers answer the second version with UNKNOWN.
        memory = self._ask(uuid, "GetMemoryInfo", handle, self._nvml.nvmlMemory_v2, excused=_UNKNOWN)
        if memory is not None:
            # NVIDIA's header is of two minds about whether `used` includes `reserved`; this holds either way.
            return memory.total, max(memory.total - memory.free - memory.reserved, 0)
        memory = self._ask(uuid, "GetMemoryInfo", handle)
        return (None, None) if memory is None else (memory.total, max(memory.used - _RESERVED_AT_MOST, 0))

    def _processes(self, uuid: str, handle: Any) -> list[Process] | None:
        found: dict[int, Process] = {}
        supported = False
        for kind in "Graphics", "MPSCompute", "Compute":
            listed = self._ask(uuid, f"Get{kind}RunningProcesses", handle)
            supported = supported or listed is not None
            for process in listed or ():
                found[process.pid] = Process(process.pid, process.usedGpuMemory, kind != "Graphics")
        return list(found.values()) if supported else None

    def _memory_fault(self, uuid: str, card: Any) -> str | None:
        nvml = self._nvml
        uncorrected, since_reset = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        if errors := self._ask(uuid, "GetTotalEccErrors", card, uncorrected, since_reset):
            return f"uncorrected ECC errors ({errors}); reset it with nvidia-smi --gpu-reset"
        _, _, pending, failed = self._ask(uuid, "GetRemappedRows", card) or (0, 0, 0, 0)
        if failed:
            return "ECC: remapping a faulty memory row has failed; the card needs service"
        if pending or self._ask(uuid, "GetRetiredPagesPendingStatus", card):
            return "ECC: faulty memory waits to be retired; reset it with nvidia-smi --gpu-reset"
        return None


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


def _card_fault(error: Any) -> str:
    return _CARD_FAULTS.get(error.value, f"a reading failed: {error} (NVML error {error.value})")


def _names(entry: str, device: Device) -> bool:
    """Whether an entry of CUDA_VISIBLE_DEVICES means this device."""
    card = device.details.get("card", device.uuid)
    if entry.isdecimal():
        return int(entry) == device.index
    if entry.startswith("MIG-GPU-"):
        return entry == "/".join(map(str, [f"MIG-{card}", *device.details.get("instance", ())]))
    return len(entry) > 4 and (device.uuid.startswith(entry) or card.startswith(entry))
