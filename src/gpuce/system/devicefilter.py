"""Keeping a cgroup's processes from opening some devices, under either version of cgroups."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_BPF_CALL = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
_LOAD, _ATTACH, _DEVICE_PROGRAM, _AT_DEVICES = 5, 8, 15, 6


def deny(cgroup: str, denied: Sequence[str], allowed: Sequence[str] = (), replace: bool = False) -> None:
    """With `replace`, it can be called again for the same cgroup, and `allowed` are then let in again."""
    if not os.path.exists(f"{cgroup}/devices.deny"):
        _attach(cgroup, _program(_numbers(denied)), replace)
        return
    for major, minor in _numbers(denied):
        Path(cgroup, "devices.deny").write_text(f"c {major}:{minor} rwm")
    for major, minor in _numbers(allowed):
        with suppress(PermissionError):  # A cgroup above forbids it.
            Path(cgroup, "devices.allow").write_text(f"c {major}:{minor} rwm")


def _numbers(nodes: Sequence[str]) -> list[tuple[int, int]]:
    devices = [os.stat(node).st_rdev for node in nodes if os.path.exists(node)]
    return [(os.major(device), os.minor(device)) for device in devices]


def _program(denied: Sequence[tuple[int, int]]) -> bytes:
    """BPF that is given a device's type, major and minor number, and returns 0 to deny it or 1 to allow it."""

    def instruction(code: int, target: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
        return struct.pack("<BBhi", code, source << 4 | target, offset, value)

    load, keep_bits, skip_unless, move, leave = 0x61, 0x57, 0x55, 0xB7, 0x95
    kind, major, minor, character_device = 2, 3, 4, 2
    program = [instruction(load, register, 1, 4 * word) for word, register in enumerate((kind, major, minor))]
    program += [instruction(keep_bits, kind, value=0xFFFF), instruction(move, value=0)]
    for numbers in denied:
        program += [
            instruction(skip_unless, kind, offset=3, value=character_device),
            instruction(skip_unless, major, offset=2, value=numbers[0]),
            instruction(skip_unless, minor, offset=1, value=numbers[1]),
            instruction(leave),
        ]
    return b"".join([*program, instruction(move, value=1), instruction(leave)])


def _attach(path: str, program: bytes, replace: bool) -> None:
    code, licence = ctypes.create_string_buffer(program), ctypes.create_string_buffer(b"Apache-2.0")
    addresses = ctypes.addressof(code), ctypes.addressof(licence)
    group = os.open(path, os.O_RDONLY)
    try:
        loaded = _bpf(_LOAD, struct.pack("IIQQ", _DEVICE_PROGRAM, len(program) // 8, *addresses))
        try:
            # The kernel's flag 2 lets cgroups below have programs too. With none, the last one is replaced.
            _bpf(_ATTACH, struct.pack("IIII", group, loaded, _AT_DEVICES, 0 if replace else 2))
        finally:
            os.close(loaded)
    finally:
        os.close(group)


def _bpf(command: int, attributes: bytes) -> int:
    if (call := _BPF_CALL.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, "bpf")
    result = int(ctypes.CDLL(None, use_errno=True).syscall(call, command, attributes, len(attributes)))
    if result < 0:
        raise OSError(ctypes.get_errno(), "bpf")
    return result
