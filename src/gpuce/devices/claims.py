"""Claims: how gpuce's users keep off one another's devices, with no file, no root and nothing stale.

A claim is a listening abstract Unix socket named by the device's UUID. The kernel frees the name when
the last holder ends, tells anyone who connects who holds it, and wakes them by closing the connection.

Such names do not cross network namespaces, so a job also locks one byte of the device's file. Each device has
a range of bytes, with one for each namespace. A claimant locks its own, and then looks for a lock on any other.
"""

from __future__ import annotations

import errno
import fcntl
import io
import os
import re
import socket
import stat
import struct
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple, Union

from gpuce.model.device import MAX_SHARES, Device
from gpuce.model.users import user_name
from gpuce.system.sockets import peer

# Set for a batch job whose shepherd holds the claims, so that a gpuce inside it can share them out again.
SCOPE_VARIABLE = "GPUCE_CLAIM_SCOPE"
OTHER_NAMESPACE = "a gpuce job in another network namespace, such as another container"
# The kernel's `struct flock`: type, whence, start, length and pid.
_FLOCK = struct.Struct("hhqqi4x")
_NAMESPACES = 1 << 32

# A listening socket, or a device's file with its lock. Either lasts until its last descriptor is closed.
Claim = Union[socket.socket, io.FileIO]


class Share(NamedTuple):
    pid: int
    uid: int
    bytes: int


class ForeignLock(NamedTuple):
    """A device that a job in another network namespace has. Its file is open until the caller closes it."""

    device: Device
    file: io.FileIO

    def stands(self) -> bool:
        own = _own_byte(self.device)
        first = own - own % _NAMESPACES
        sides = (first, own - first), (own + 1, first + _NAMESPACES - own - 1)
        found = (_lock(self.file, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, *side) for side in sides if side[1])
        return any(kind != fcntl.F_UNLCK for kind in found)


def _address(name: str) -> bytes:
    return os.fsencode(f"\0gpuce/{os.environ.get(SCOPE_VARIABLE, '')}/{name}")[:108]


def take(name: str) -> socket.socket | None:
    """The claim, or None if someone holds it."""
    claim = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        claim.bind(_address(name))
    except OSError as error:
        claim.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    claim.listen(socket.SOMAXCONN)
    return claim


def is_bound(name: str) -> bool:
    """Also if its holder was stopped before it began to listen, and so cannot be asked or waited for."""
    probe = take(name)
    release([probe] if probe else [])
    return probe is None


def take_all(uuids: Iterable[str]) -> list[Claim] | None:
    """The whole of all these devices, or nothing."""
    claims: list[Claim] = []
    for uuid in uuids:
        if (claim := take(uuid)) is not None:
            claims.append(claim)
        if claim is None or _taken_slots(uuid):
            release(claims)
            return None
    return claims


def take_shares(capacities: Mapping[str, int], size: int) -> list[Claim] | None:
    """`size` bytes of each device, or nothing.

    A share is one of a fixed few slots, which are quick to probe, and a second name that holds its size.
    The device's whole claim is held while they are counted, so that no two takers both find room.
    """
    claims: list[Claim] = []
    for uuid, capacity in sorted(capacities.items()):
        slot = None
        if (whole := take(uuid)) is not None:
            free = sorted(set(range(MAX_SHARES)) - _taken_slots(uuid).keys())
            declared = sum(share.bytes for share in shares(uuid))
            if free and (not declared or declared + size <= capacity):
                slot = [take(f"{uuid}/{free[0]}"), take(f"{uuid}/{free[0]}/{size}")]
                claims += filter(None, slot)
            whole.close()
        if slot is None or None in slot:
            release(claims)
            return None
    return claims


def shares(uuid: str) -> list[Share]:
    if not (slots := _taken_slots(uuid)):
        return []
    with open("/proc/net/unix", "rb") as table:
        named = re.findall(b" @" + re.escape(_address(uuid)[1:]) + rb"/(\d+)/(\d+)$", table.read(), re.M)
    sizes = {int(slot): int(size) for slot, size in named}
    return [Share(*slots[slot], sizes[slot]) for slot in slots if slot in sizes]


def _taken_slots(uuid: str) -> dict[int, tuple[int, int]]:
    """The pid and uid that holds each."""
    found, prefix, probe = {}, _address(uuid), None
    for slot in range(MAX_SHARES):
        probe = probe or socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if (error := probe.connect_ex(b"%s/%d" % (prefix, slot))) != errno.ECONNREFUSED:
            found[slot] = (0, 0) if error else peer(probe)
            probe.close()
            probe = None
    release([probe] if probe else [])
    return found


def lock_files(devices: Iterable[Device], held: list[Claim]) -> ForeignLock | None:
    """Adds to `held` what keeps off other network namespaces, unless one of those has a device.

    A device whose file cannot be locked is passed over. Opening one is quick only once it has been read.
    """
    for device in devices:
        try:
            file = io.FileIO(os.open(device.details.get("device_file", ""), os.O_RDONLY | os.O_NONBLOCK))
        except OSError:
            continue
        with suppress(OSError):
            _lock(file, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, _own_byte(device), 1)
            if (foreign := ForeignLock(device, file)).stands():
                _lock(file, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)
                return foreign
        held.append(file)
    return None


def _own_byte(device: Device) -> int:
    """One file may serve several devices, such as a card's MIG slices."""
    return (zlib.crc32(_address(device.uuid)) >> 2) * _NAMESPACES + os.stat(
        "/proc/self/ns/net"
    ).st_ino % _NAMESPACES


def _lock(file: Claim, command: int, kind: int, start: int, length: int) -> int:
    """Returns the kind of lock that the kernel answers with."""
    return int(_FLOCK.unpack(fcntl.fcntl(file, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)))[0])


def release(claims: Iterable[Claim]) -> None:
    for claim in claims:
        claim.close()


def watch(name: str) -> socket.socket | None:
    """A connection that becomes readable when the claim is released, or None if there is no claim.

    Raises BlockingIOError if there is one whose holder has stopped draining it.
    """
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        connection.connect(_address(name))
    except ConnectionRefusedError:
        connection.close()
        return None
    except BaseException:
        connection.close()
        raise
    return connection


def holder(name: str) -> str | None:
    """Who holds a claim, in words, or None if nobody does."""
    try:
        connection = watch(name)
    except BlockingIOError:
        return "another gpuce job"
    if connection is None:
        return None
    pid, uid = peer(connection)
    connection.close()
    return f"a gpuce job of {user_name(uid)}'s (pid {pid})"


def adopt(descriptor: int) -> Claim:
    """Takes over a claim that another process made. Listening again puts our name on it."""
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        return io.FileIO(descriptor)
    claim = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor)
    claim.listen(socket.SOMAXCONN)
    return claim


def drain(claim: Claim) -> None:
    """Closes the connections that have piled up. Those who still wait connect again."""
    try:
        while isinstance(claim, socket.socket):
            claim.accept()[0].close()
    except OSError:
        return
