"""Pretend GPUs, for trying gpuce on any machine. They are always idle, and nothing can be read of them."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping, Sequence

from gpuce.devices.vendor import NoDriver, Vendor
from gpuce.model.device import Device, Grant, Reading

MAX_PRETEND = 64


class Pretend(Vendor):
    def count(self) -> int:
        wanted = self.environ["GPUCE_PRETEND"]
        if not wanted.isdecimal() or int(wanted) > MAX_PRETEND:
            raise NoDriver(f"pretend GPUs are counted from 1 to {MAX_PRETEND}, not as {wanted!r}", True)
        return int(wanted)

    def describe(self, index: int) -> list[Device]:
        # Each state folder has pretend cards of its own.
        owner = zlib.crc32(os.fsencode(self.environ.get("GPUCE_HOME", "")))
        return [Device("pretend", index, f"PRETEND-{owner:08x}-{index}", "Pretend GPU", 24 << 30)]

    def read(self, device: Device) -> Reading:
        return Reading()

    def visible(self, devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
        return list(devices)

    def grant(self, granted: Sequence[Device], devices: Sequence[Device]) -> Grant:
        # Beside real cards, an index would open one that nobody has claimed. CUDA ignores these UUIDs.
        real = os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd")
        names = ",".join(device.uuid if real else str(device.index) for device in granted)
        return Grant({"CUDA_VISIBLE_DEVICES": names, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
