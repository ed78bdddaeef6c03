"""Xeon Phi coprocessors (Knights Corner), from sysfs, which says whether a card is up but not who uses it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gpuce.devices import sysfs
from gpuce.devices.vendor import ListingVendor
from gpuce.model.device import Device, Grant, Reading


class XeonPhi(ListingVendor):
    mask_variables = ("OFFLOAD_DEVICES",)

    def absence(self) -> str | None:
        return None if self._folders() else "no Xeon Phi driver was found (mic)"

    def find(self) -> list[Device]:
        devices = []
        for index, folder in self._folders().items():
            kibibytes = sysfs.number_or_none(f"{folder}/memsize", 16)
            devices.append(
                Device(
                    "xeonphi",
                    index,
                    # The serial number cannot be read until the card has booted.
                    f"MIC-{index}",
                    f"Intel Xeon Phi {sysfs.text_or_none(f'{folder}/sku') or ''}".strip(),
                    kibibytes << 10 if kibibytes else None,
                    kind="mic",
                    details={"folder": folder},
                )
            )
        return devices

    def read(self, device: Device) -> Reading:
        if device.index not in self._folders():
            return Reading(fault=sysfs.LOST)
        try:
            state = sysfs.text(device.details["folder"] + "/state")
        except sysfs.BadValue as error:
            return Reading(failed=[str(error)])
        if state is None or state == "online":
            return Reading()
        return Reading(
            fault=f"its state is {state[:20]!r}, not online; boot it with micctrl -b mic{device.index}"
        )

    def visible(self, devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
        if "OFFLOAD_DEVICES" not in environ:
            return list(devices)
        named = {entry.strip() for entry in environ["OFFLOAD_DEVICES"].split(",")}
        return [device for device in devices if str(device.index) in named]

    def grant(self, granted: Sequence[Device], devices: Sequence[Device]) -> Grant:
        if not granted:
            return Grant({"OFFLOAD_DEVICES": "-1"} if devices else {})
        # Offload reaches every card through one shared node, so the host's numbers hold in a container too.
        numbers = [device.uuid.rpartition("-")[2] for device in granted]
        nodes = "/dev/mic/scif", *(f"/dev/mic{number}" for number in numbers)
        return Grant({"OFFLOAD_DEVICES": ",".join(numbers)}, nodes)

    def _folders(self) -> dict[int, str]:
        return sysfs.numbered(f"{sysfs.root(self.environ)}/class/mic", "mic")
