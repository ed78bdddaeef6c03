"""NVIDIA's management library as its drivers really are: any call may be absent, or may fail."""

from __future__ import annotations

import ctypes
import time
from functools import cache, partial
from typing import Any

from gpuce.devices.vendor import NoDriver

LIBRARY = "libnvidia-ml.so.1"
NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND, TOO_SMALL, NO_FUNCTION, OLD_STRUCTURE = 3, 4, 6, 7, 13, 25
NO_LIBRARY = f"no NVIDIA driver was found ({LIBRARY}); install it, or add its folder to LD_LIBRARY_PATH"
_START_FAULTS = {
    4: "NVIDIA's driver refuses this user; check the permissions of /dev/nvidiactl",
    9: "NVIDIA's driver is installed but not loaded; run `modprobe nvidia` as root, or reboot",
    18: "NVIDIA's driver does not match its library, as after an upgrade; reboot, or reload the kernel module",
}
# These are of the card. Any other error is of one call.
_CARD_FAULTS = {
    15: "lost: it has fallen off the bus, and needs a reset or a reboot",
    16: "it needs a reset (nvidia-smi --gpu-reset)",
}
SEE_WHY = "see what `nvidia-smi` and the kernel's log say, and reset it if need be"
_UNKNOWN_SIZE = (1 << 64) - 1


class CardFault(Exception):
    """The card cannot be used. The message gives the remedy."""


class _ProcessV1(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("memory", ctypes.c_ulonglong))


class _ProcessV2(ctypes.Structure):
    _fields_ = (*_ProcessV1._fields_, ("gpu_instance", ctypes.c_uint), ("compute_instance", ctypes.c_uint))


class Nvml:
    """The library, from its start until `close`."""

    def __init__(self) -> None:
        import pynvml

        self.binding: Any = pynvml
        # The calls that failed, until the caller clears them.
        self.failed: list[str] = []
        self._function = cache(self._find_function)
        self._unsupported: set[tuple[object, ...]] = set()
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError:
            raise NoDriver(NO_LIBRARY, False) from None
        started = time.monotonic()
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            # The binding starts by a call that the oldest drivers lack.
            if error.value != NO_FUNCTION or self._library.nvmlInit_v2():
                raise _no_driver(error) from None
        self.start_seconds = time.monotonic() - started

    def has(self, symbol: str) -> bool:
        return hasattr(self._library, symbol)

    def close(self) -> None:
        """The only way to close a card is to close them all."""
        self._library.nvmlShutdown()

    def count(self) -> int:
        self._unsupported.clear()
        try:
            return int(self.binding.nvmlDeviceGetCount())
        except self.binding.NVMLError as error:
            raise _no_driver(error) from None

    def need(self, call: str, *arguments: object) -> Any:
        """The answer to a call without which a card is of no use, or None if what it names is not there."""
        try:
            return getattr(self.binding, "nvmlDevice" + call)(*arguments)
        except self.binding.NVMLError as error:
            if error.value == NOT_FOUND:
                return None
            if error.value == NO_PERMISSION:
                raise CardFault("this user may not open it; check the permissions of /dev/nvidia*") from None
            raise CardFault(_CARD_FAULTS.get(error.value, f"{_failure(call, error)}; {SEE_WHY}")) from None

    def ask(self, uuid: str, call: str, handle: Any, *arguments: int) -> Any:
        """The answer to a call, or None if it fails or if this device, driver or binding does not have it."""
        key = (uuid, call, arguments)
        if key in self._unsupported or (function := self._function(call)) is None:
            return None
        try:
            return function(handle, *arguments)
        except self.binding.NVMLError as error:
            if error.value in _CARD_FAULTS:
                raise CardFault(_CARD_FAULTS[error.value]) from None
            # Under MIG, much of the card is for privileged eyes only.
            private = error.value == NO_PERMISSION and uuid.startswith("MIG-")
            if error.value in (NOT_SUPPORTED, NO_FUNCTION, OLD_STRUCTURE) or private:
                self._unsupported.add(key)
            else:
                self.failed.append(_failure(call, error))
        except UnicodeDecodeError:
            self.failed.append(f"nvmlDevice{call} gave no text")
        return None

    def either(self, uuid: str, calls: list[str], handle: Any, *arguments: int) -> Any:
        for call in calls:
            if (answer := self.ask(uuid, call, handle, *arguments)) is not None:
                return answer
        return None

    def slices(self, card: Any) -> dict[str, Any]:
        """The handles of a card's MIG slices, by UUID."""
        slots = range(self.need("GetMaxMigDeviceCount", card))
        parts = [self.need("GetMigDeviceHandleByIndex", card, slot) for slot in slots]
        return {self.need("GetUUID", part): part for part in parts if part is not None}

    def list_processes(self, call: str, handle: Any) -> dict[int, int | None] | None:
        """The memory of each, by its pid. Not through the binding, which lacks the calls of driver 470."""
        for version, row in ("_v3", _ProcessV2), ("_v2", _ProcessV2), ("", _ProcessV1):
            if function := getattr(self._library, f"nvmlDevice{call}{version}", None):
                count, rows = ctypes.c_uint(0), None
                while (code := function(handle, ctypes.byref(count), rows)) == TOO_SMALL:
                    count.value += 16
                    rows = (row * count.value)()
                if code:
                    raise self.binding.NVMLError(code)
                listed = rows[: count.value] if rows else ()
                return {one.pid: None if one.memory == _UNKNOWN_SIZE else one.memory for one in listed}
        return None

    def _find_function(self, call: str) -> Any:
        if call.endswith("RunningProcesses"):
            return partial(self.list_processes, call)
        return getattr(self.binding, "nvmlDevice" + call, None)


def _failure(call: str, error: Any) -> str:
    return f"nvmlDevice{call} failed: {error} (NVML error {error.value})"


def _no_driver(error: Any) -> NoDriver:
    other = f"NVML failed: {error}; see what `nvidia-smi` says, and reload the driver if need be"
    return NoDriver(_START_FAULTS.get(error.value, other), True)
