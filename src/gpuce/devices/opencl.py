"""OpenCL devices that no other module has, through pyopencl. OpenCL says nothing of a device's use."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any
from zlib import crc32

from gpuce.devices import sysfs
from gpuce.devices.vendor import ListingVendor, NoDriver, counting
from gpuce.model.attempt import DevicesSection
from gpuce.model.device import Device, Grant, Reading
from gpuce.system.interpreter import python_command

# The drivers and PCI ids of NVIDIA, AMD and Intel, whose own modules know more of their cards.
_OTHERS_LIBRARIES = "libnvidia-opencl", "libamdocl", "libigdrcl"
_OTHERS_IDS = 0x10DE, 0x1002, 0x8086
_CPU_LIBRARIES = "libpocl", "libintelocl"
_PCI_BUS_INFO = 0x410F
_NO_PYOPENCL = "OpenCL devices need pyopencl; install gpuce[opencl]"
_POCL = "Portable Computing Language"


class OpenCL(ListingVendor):
    def __init__(self, environ: Mapping[str, str], settings: DevicesSection) -> None:
        super().__init__(environ, settings)
        self._probed: dict[str, list[dict[str, Any]]] = {}

    def absence(self) -> str | None:
        if not self._own_drivers():
            return "no other OpenCL driver was found; `[devices] opencl_cpus = true` offers those for CPUs"
        # A batch shepherd starts without its Python's packages, so there only the probe can tell.
        worth_a_probe = sys.flags.no_site or self.settings.get("opencl_cpus") or find_spec("pyopencl")
        return None if worth_a_probe else _NO_PYOPENCL

    def find(self) -> list[Device]:
        devices: list[Device] = []
        for file, library in self._own_drivers().items():
            stem = f"OPENCL-{crc32(os.fsencode(os.path.basename(file))):08x}"
            if (found := self._probe(file)) is None:
                fault = f"the OpenCL driver {library} failed; check it with clinfo, or remove {file}"
                devices.append(Device("opencl", len(devices), stem, fault=fault))
            for number, one in enumerate(found or ()):
                # With no address, a card that another module has could not be told from one that it lacks.
                doubtful = one["gpu"] and one["pci"] is None and one["vendor_id"] in _OTHERS_IDS
                if self.settings.get("opencl_cpus") if one["cpu"] else not doubtful:
                    devices.append(
                        Device(
                            *("opencl", len(devices), f"{stem}-{number}", one["name"], one["memory"]),
                            pci=one["pci"],
                            details={"file": file, "number": number, "pocl": one["pocl"]},
                        )
                    )
        return devices

    def read(self, device: Device) -> Reading:
        return Reading()

    def visible(self, devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
        return list(devices)

    def grant(self, granted: Sequence[Device], devices: Sequence[Device]) -> Grant:
        details = [device.details for device in granted if device.details]
        variables: dict[str, str | None] = {}
        if any(device.details.get("pocl") for device in devices):
            variables["POCL_DEVICES"] = " ".join(one["pocl"] for one in details if one["pocl"]) or "none"
        if details:
            files = {one["file"] for one in details}
            numbers = ",".join(str(one["number"]) for one in details)
            if len(files) == 1:
                variables["PYOPENCL_CTX"] = "0:" + (counting(granted) if details[0]["pocl"] else numbers)
        elif any(not device.details.get("pocl") for device in devices):
            # Other vendors' jobs keep their OpenCL, which their own variables narrow.
            files = {file for file, library in self._drivers().items() if _is(library, _OTHERS_LIBRARIES)}
        else:
            return Grant(variables)
        # The loader can be kept to one driver or to none, but not to several.
        if len(files) > 1 or (files == set(self._drivers()) and "OCL_ICD_VENDORS" not in self.environ):
            return Grant(variables)
        variables["OCL_ICD_VENDORS"] = min(files, default=os.devnull)
        return Grant(variables)

    def _drivers(self) -> dict[str, str]:
        """Each installed driver's file, and the library that it names."""
        folder = self.environ.get("OPENCL_VENDOR_PATH") or "/etc/OpenCL/vendors"
        place = os.path.join(folder, self.environ.get("OCL_ICD_VENDORS", ""))
        try:
            files = [os.path.join(place, name) for name in sorted(os.listdir(place))]
        except OSError:
            files = [place]
        return {file: name for file in files if file.endswith(".icd") and (name := sysfs.text_or_none(file))}

    def _own_drivers(self) -> dict[str, str]:
        """Loading a driver takes a second, so those that could offer nothing are left alone."""
        skipped = _OTHERS_LIBRARIES + (() if self.settings.get("opencl_cpus") else _CPU_LIBRARIES)
        return {file: library for file, library in self._drivers().items() if not _is(library, skipped)}

    def _probe(self, file: str) -> list[dict[str, Any]] | None:
        """A process for each driver shows which devices are whose, and lets go of them when it ends."""
        if file not in self._probed:
            environ = {**self.environ, "OCL_ICD_VENDORS": file}
            environ.pop("OCL_ICD_FILENAMES", None)
            command = python_command(__name__, "print_devices")
            result = subprocess.run(command, env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
            if result.returncode != 0:
                return None
            if (found := json.loads(result.stdout)) is None:
                raise NoDriver(_NO_PYOPENCL, installed=bool(self.settings.get("opencl_cpus")))
            self._probed[file] = found
        return self._probed[file]


def _is(library: str, names: tuple[str, ...]) -> bool:
    return os.path.basename(library).startswith(names)


def print_devices() -> None:
    """The probe's side."""
    # Drivers print warnings, which must not mix with the reply.
    reply = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with reply:
        json.dump(_devices(), reply)


def _devices() -> list[dict[str, Any]] | None:
    import site

    site.main()
    try:
        import pyopencl as cl
    except ModuleNotFoundError:
        return None
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error as error:
        if error.code not in (cl.status_code.PLATFORM_NOT_FOUND_KHR, cl.status_code.DEVICE_NOT_FOUND):
            raise
        devices = []
    return [
        {
            "name": device.name.strip(),
            "memory": device.global_mem_size,
            "cpu": bool(device.type & cl.device_type.CPU),
            "gpu": bool(device.type & cl.device_type.GPU),
            "vendor_id": device.vendor_id,
            "pci": _pci(device),
            "pocl": _pocl_driver(device.name) if device.platform.name == _POCL else None,
        }
        for device in devices
    ]


def _pci(device: Any) -> str | None:
    if "cl_khr_pci_bus_info" not in device.extensions.split():
        return None
    import ctypes

    import pyopencl

    # pyopencl does not wrap this query, so it goes straight to the loader that pyopencl uses.
    query = ctypes.CDLL(pyopencl._cl.__file__).clGetDeviceInfo
    address = (ctypes.c_uint32 * 4)()
    size = ctypes.c_size_t(ctypes.sizeof(address))
    failed = query(ctypes.c_void_p(device.int_ptr), _PCI_BUS_INFO, size, address, None)
    return None if failed else "{:04x}:{:02x}:{:02x}.{}".format(*address)


def _pocl_driver(name: str) -> str:
    """The word for a device in POCL_DEVICES, with which its name starts."""
    return "cpu-minimal" if name.startswith("cpu-minimal") else name.partition("-")[0]
