"""All the devices of this machine, of every vendor."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import TYPE_CHECKING, TypeVar

from gpuce.devices import offering, sysfs
from gpuce.devices.reader import Reader, ReaderCall, Unanswered
from gpuce.devices.topology import place_of
from gpuce.devices.vendor import NoDriver, Vendor, load_vendors
from gpuce.model.attempt import DevicesSection
from gpuce.model.device import Device, Grant, Reading

if TYPE_CHECKING:
    from typing import Concatenate, ParamSpec

    P = ParamSpec("P")
T = TypeVar("T")

# A card that hung is left alone this long, since each try costs a reader.
_REST_SECONDS = 120.0
_FRESH_SECONDS = 1.0


class UnknownFiles(Exception):
    """A device whose files gpuce does not know cannot be parted from the others."""


class Machine:
    """Methods that ask a device block for a bounded time, and are for one thread.

    An event loop reads a device in three steps that do not block: `refusal`, `send_read` and `reading_from`.
    """

    def __init__(self, environ: Mapping[str, str], settings: DevicesSection) -> None:
        self.vendors = load_vendors(environ, settings)
        masks = {name for vendor in self.vendors.values() for name in vendor.mask_variables}
        self.reader = Reader({name: environ[name] for name in environ.keys() - masks}, settings)
        self.devices: list[Device] = []
        # Why a vendor has no devices here.
        self.missing: dict[str, NoDriver] = {}
        # The cards that are here and that no job could use, each with the reason.
        self.passed_over: list[str] = []
        # A reading has shown that `devices` is out of date.
        self.renumbered = False
        self._discovered_at = -inf
        # The devices that the reader may be keeping open.
        self.opened: set[str] = set()
        self._prefer = [str(name) for name in settings.get("prefer", ())]
        self._hung: dict[tuple[str, int], tuple[float, str]] = {}

    def discover(self) -> list[Device]:
        devices: list[Device] = []
        missing = {}
        for name, vendor in self.vendors.items():
            try:
                if absence := vendor.absence():
                    raise NoDriver(absence, False)
                count = self._ask(name, -1, Vendor.count)
            except NoDriver as error:
                missing[name] = error
            except Unanswered as error:
                missing[name] = NoDriver(f"{name}: {error}", True)
            else:
                seen = {device.pci for device in devices if device.pci}
                found = [device for index in range(count) for device in self._describe(name, index)]
                devices += [device for device in found if device.pci not in seen]
        self.passed_over = [
            f"{device.model}: {device.details['unusable']}"
            for device in devices
            if device.details.get("unusable")
        ]
        devices = [device for device in devices if not device.details.get("unusable")]
        devices = offering.hold_back(devices, [name for name, error in missing.items() if error.installed])
        # Over ssh a workstation's display card is seldom open to the user, and that is no fault.
        devices = [self._placed(device) for device in devices if not _is_closed_display(device)]
        self.devices, self.missing, self.renumbered = devices, missing, False
        self.opened.update(device.uuid for device in devices)
        self._discovered_at = time.monotonic()
        return devices

    def refresh(self) -> None:
        """Discovers, unless it just has. That would be a third of the cost of a packed job that is over in a moment."""
        if self.renumbered or time.monotonic() > self._discovered_at + _FRESH_SECONDS:
            self.discover()

    def read(self, device: Device) -> Reading:
        if (refusal := self.refusal(device)) is not None:
            return refusal
        return self.reading_from(device, self.reader.wait(self.send_read(device, self.reader)))

    def refusal(self, device: Device) -> Reading | None:
        """The reading of a device that is not to be asked."""
        fault = device.fault or self._resting(device.vendor, device.index)
        return Reading(fault=fault) if fault else None

    def send_read(self, device: Device, reader: Reader) -> ReaderCall[Reading]:
        self.opened.add(device.uuid)
        return reader.send(device.vendor, Vendor.read, device)

    def reading_from(self, device: Device, call: ReaderCall[Reading]) -> Reading:
        try:
            reading = self._result(device.index, call)
        except (NoDriver, Unanswered) as error:
            return Reading(fault=str(error))
        self.renumbered |= reading.renumbered
        return reading

    def process_loads(self, device: Device) -> dict[int, float] | None:
        try:
            loads = self._ask(device.vendor, device.index, Vendor.process_loads, device)
        except (NoDriver, Unanswered):
            return None
        return None if loads is None else dict(loads)

    def set_mode(self, device: Device, mode: str) -> str | None:
        """Returns why it could not, if so."""
        try:
            return self._ask(device.vendor, device.index, Vendor.set_mode, device, mode)
        except (NoDriver, Unanswered) as error:
            return str(error)

    def visible(self, environ: Mapping[str, str]) -> list[Device]:
        """The devices that a process with this environment may use. Those that it names are not held back."""
        devices = [
            device
            for name, vendor in self.vendors.items()
            for device in vendor.visible(_of(name, self.devices), environ)
        ]
        return offering.assign(devices, {name: vendor.mask(environ) for name, vendor in self.vendors.items()})

    def grant(self, granted: Sequence[Device]) -> Grant:
        """Shows a program `granted`, and hides the machine's other devices."""
        variables: dict[str, str | None] = {}
        nodes: list[str] = []
        mounts: list[str] = []
        cdi: list[str] = []
        for name, vendor in self.vendors.items():
            if granted and name in self.missing and not self.missing[name].installed:
                continue  # It has nothing to hide, and another vendor may read its variables.
            part = vendor.grant(_of(name, granted), _of(name, self.devices))
            # Some variables speak to two vendors. One that hides a vendor's devices must stay.
            variables.update(
                {key: value for key, value in part.variables.items() if variables.get(key) is None}
            )
            nodes += part.nodes
            mounts += part.mounts
            cdi += part.cdi
        return Grant(variables, tuple(nodes), tuple(mounts), tuple(cdi))

    def variables_when_alone(self, granted: Sequence[Device]) -> dict[str, str | None]:
        """For a program that can open no other devices than these. Drivers then count only those."""
        variables: dict[str, str | None] = {}
        for name, vendor in self.vendors.items():
            own = [device._replace(index=index) for index, device in enumerate(_of(name, granted))]
            if not own or own[0].details.get("wsl"):
                continue  # Under WSL2 one device file leads to every card, so the host's numbers hold.
            if (grant := vendor.grant(own, own)).nodes:
                variables.update(grant.variables)
            elif name != "pretend" and not own[0].details.get("pocl"):
                raise UnknownFiles(f"gpuce does not know the device files of {own[0].model}")
        return variables

    def let_go(self) -> None:
        """Closes the cards until the next reading, since one that is open cannot be reset."""
        self.reader.let_go()
        self.opened.clear()

    def close(self) -> None:
        self.reader.close()

    def _placed(self, device: Device) -> Device:
        vendor = self.vendors[device.vendor]
        if (name := vendor.device_file(device)) and os.path.exists(file := sysfs.node(vendor.environ, name)):
            device = device._replace(details={**device.details, "device_file": file})
        if place := place_of(device.pci, vendor.environ):
            device = device._replace(details={**device.details, "place": place})
        ranks = (rank for rank, name in enumerate(self._prefer) if _is_called(device, name))
        return device._replace(rank=next(ranks, len(self._prefer)))

    def _describe(self, vendor: str, index: int) -> list[Device]:
        try:
            found = self._ask(vendor, index, Vendor.describe, index)
        except (NoDriver, Unanswered) as error:
            found = [Device(vendor, index, f"?{vendor}-{index}", fault=str(error))]
        if found and found[0].uuid.startswith("?"):
            # Jobs, masks and drains still refer to it by what it was.
            known = [device for device in _of(vendor, self.devices) if device.index == found[0].index]
            return [offering.released(device)._replace(fault=found[0].fault) for device in known] or found
        return found

    def _resting(self, vendor: str, index: int) -> str | None:
        """Why a card is being left alone, if it is."""
        until, complaint = self._hung.get((vendor, index), (0.0, None))
        return complaint if time.monotonic() < until else None

    def _ask(
        self,
        vendor: str,
        index: int,
        method: Callable[Concatenate[Vendor, P], T],
        *arguments: P.args,
        **named: P.kwargs,
    ) -> T:
        if complaint := self._resting(vendor, index):
            raise Unanswered(complaint)
        return self._result(index, self.reader.wait(self.reader.send(vendor, method, *arguments, **named)))

    def _result(self, index: int, call: ReaderCall[T]) -> T:
        try:
            return call.result()
        except Unanswered as error:
            # The rest is in proportion to what the try cost, so a mere crash is soon tried again.
            rest = min(12 * call.seconds, _REST_SECONDS)
            self._hung[call.vendor, index] = time.monotonic() + rest, str(error)
            raise


def _is_called(device: Device, name: str) -> bool:
    return name == str(device.index) if name.isdecimal() else device.uuid.startswith(name)


def _is_closed_display(device: Device) -> bool:
    details = device.details
    return bool(
        details.get("closed") and (device.by_model or (device.on_request and details.get("integrated")))
    )


def _of(vendor: str, devices: Sequence[Device]) -> list[Device]:
    return [device for device in devices if device.vendor == vendor]
