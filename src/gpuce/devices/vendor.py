"""What a vendor's module provides, and the table of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from gpuce.devices import sysfs
from gpuce.model.attempt import DevicesSection
from gpuce.model.device import Device, Grant, Reading
from gpuce.model.loading import load

# Where two modules find the same card, the earlier one has it.
VENDORS = {
    "nvidia": "gpuce.devices.nvidia:Nvidia",
    "amd": "gpuce.devices.amd:Amd",
    "intel": "gpuce.devices.intel:Intel",
    "xeonphi": "gpuce.devices.xeonphi:XeonPhi",
    "opencl": "gpuce.devices.opencl:OpenCL",
}
_PRETEND = {"pretend": "gpuce.devices.pretend:Pretend"}


class NoDriver(Exception):
    """This vendor's devices cannot be listed. The message gives the remedy."""

    def __init__(self, message: str, installed: bool) -> None:
        super().__init__(message)
        # False where the machine simply has nothing of this vendor's.
        self.installed = installed


class Vendor(ABC):
    """Methods that ask the device may hang, so they run in a reader process. `visible` and `grant` do not."""

    # The variables by which a parent process narrows this vendor's devices.
    mask_variables: ClassVar[tuple[str, ...]] = ()

    def __init__(self, environ: Mapping[str, str], settings: DevicesSection) -> None:
        self.environ = environ
        self.settings = settings

    def absence(self) -> str | None:
        """Says so if the machine plainly has no such driver, which spares starting a reader. Never hangs.

        Raises NoDriver if it has such cards all the same.
        """
        return None

    @property
    def started(self) -> bool:
        return True

    def start(self) -> None:  # noqa: B027
        """Loads a driver that is not `started`, which may take long, or raises NoDriver."""

    def let_go(self) -> None:  # noqa: B027
        """Closes the cards, since one that is open cannot be reset. The driver is then not `started`."""

    @abstractmethod
    def count(self) -> int:
        """The number of cards, or raises NoDriver."""

    @abstractmethod
    def describe(self, index: int) -> list[Device]:
        """A card, or its partitions. A card that does not answer is one device with a `fault`."""

    @abstractmethod
    def read(self, device: Device) -> Reading: ...

    def process_loads(self, device: Device) -> list[tuple[int, float]] | None:
        """Each process's recent utilisation, from 0 to 1, or None if the device cannot say."""
        return None

    def set_mode(self, device: Device, mode: str) -> str | None:
        """Sets the compute mode, or returns why it could not."""
        return "the device has no compute modes"

    def record(self, index: int | None) -> dict[str, Any]:
        """What its driver answers, for `devices.recording`. With a `count`, each card is then asked for."""
        with sysfs.noted(self.environ) as files:
            for number in range(self.count()):
                for device in self.describe(number):
                    if not device.fault:
                        self.read(device)
        return {"sysfs": files}

    def device_file(self, device: Device) -> str | None:
        """The file through which programs reach this device, where that is known."""
        return next((node for node in device.details.get("nodes", ()) if "/renderD" in node), None)

    def mask(self, environ: Mapping[str, str]) -> str | None:
        """The list by which this environment names some of this vendor's devices, if it does."""
        return next(filter(None, map(environ.get, self.mask_variables)), None)

    @abstractmethod
    def visible(self, devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
        """Those of this vendor's devices that a process with this environment may use."""

    @abstractmethod
    def grant(self, granted: Sequence[Device], devices: Sequence[Device]) -> Grant:
        """Shows a program `granted` out of this vendor's `devices`, as 0 to N-1. With none, hides them."""


class ListingVendor(Vendor):
    """A vendor whose devices are all found at one go."""

    _found: list[Device] | None = None

    @abstractmethod
    def find(self) -> list[Device]: ...

    def count(self) -> int:
        self._found = self.find()
        return len(self._found)

    def describe(self, index: int) -> list[Device]:
        return (self._found or self.find())[index : index + 1]


def counting(devices: Sequence[Device]) -> str:
    """`0,1,2` for three devices."""
    return ",".join(map(str, range(len(devices))))


def load_vendors(environ: Mapping[str, str], settings: DevicesSection) -> dict[str, Vendor]:
    table = _PRETEND if environ.get("GPUCE_PRETEND", "") not in ("", "0") else VENDORS
    return {name: load(path)(environ, settings) for name, path in table.items()}


def mask_variables() -> set[str]:
    return {name for path in VENDORS.values() for name in load(path).mask_variables}
