"""A cgroup that denies some devices. It is made below our own, so a batch system's limits still hold."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from collections.abc import Sequence

_BPF_CALL = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
_LOAD, _ATTACH, _DEVICE_PROGRAM, _AT_DEVICES, _BESIDE_OTHERS = 5, 8, 15, 6, 2


def child_path(name: str) -> str | None:
    """Where such a cgroup can go: under version 1's `devices` controller, or else under version 2."""
    with open("/proc/self/cgroup") as file:
        own = dict(line.rstrip("\n").split(":", 2)[1:] for line in file)
    for controller, mount in ("devices", "/devices"), ("", ""), ("", "/unified"):
        parent = os.path.normpath(f"/sys/fs/cgroup{mount}{own.get(controller)}")
        if controller in own and os.access(f"{parent}/cgroup.procs", os.W_OK):
            return f"{parent}/{name}"
    return None


def create(path: str, denied: Sequence[str]) -> None:
    numbers = [(os.major(device), os.minor(device)) for device in (os.stat(node).st_rdev for node in denied)]
    os.mkdir(path)
    if os.path.exists(f"{path}/devices.deny"):
        for major, minor in numbers:
            _write(f"{path}/devices.deny", f"c {major}:{minor} rwm")
    else:
        _attach(path, _program(numbers))


def join(path: str, pid: int = 0) -> None:
    _write(f"{path}/cgroup.procs", str(pid))


def remove(path: str) -> list[str]:
    try:
        # The job has gone, so these are services that it started, such as a gpuce daemon.
        with open(f"{path}/cgroup.procs") as file:
            for pid in file.read().split():
                join(os.path.dirname(path), int(pid))
        os.rmdir(path)
    except FileNotFoundError:
        pass
    except OSError as error:
        return [f"cannot remove the job's cgroup {path}: {error.strerror}"]
    return []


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


def _attach(path: str, program: bytes) -> None:
    code, licence = ctypes.create_string_buffer(program), ctypes.create_string_buffer(b"Apache-2.0")
    addresses = ctypes.addressof(code), ctypes.addressof(licence)
    loaded = _bpf(_LOAD, struct.pack("IIQQ", _DEVICE_PROGRAM, len(program) // 8, *addresses))
    group = os.open(path, os.O_RDONLY)
    try:
        _bpf(_ATTACH, struct.pack("IIII", group, loaded, _AT_DEVICES, _BESIDE_OTHERS))
    finally:
        os.close(group)
        os.close(loaded)


def _bpf(command: int, attributes: bytes) -> int:
    if (call := _BPF_CALL.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, "bpf")
    result = int(ctypes.CDLL(None, use_errno=True).syscall(call, command, attributes, len(attributes)))
    if result < 0:
        raise OSError(ctypes.get_errno(), "bpf")
    return result


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
