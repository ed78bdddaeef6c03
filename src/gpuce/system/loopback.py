"""Whose a TCP connection or server on this machine is. Unlike a Unix socket's, its other end does not say."""

from __future__ import annotations

import os
import socket
import struct
import subprocess
from collections.abc import Iterator
from contextlib import suppress

from gpuce.system.portability import is_linux

ADDRESS = "127.0.0.1"
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF
# Linux's `nlmsghdr`; `inet_diag_req_v2` around the socket's name; and of `inet_diag_msg` the name, uid and inode.
_HEADER = struct.Struct("=IHHII")
_QUESTION = struct.Struct("=BBxxI36sIII")
_ANSWER = struct.Struct("=4x4s56xII")
_LSOF_SECONDS = 60
_LISTENING = "0A"
_OF_ANY = {"0.0.0.0": ADDRESS, "::": "::1"}


def is_own(connection: socket.socket) -> bool:
    """Whether a process of our own user's holds its other end. In any doubt, it does not."""
    try:
        theirs, ours = connection.getpeername(), connection.getsockname()
        with suppress(OSError):
            if is_linux():
                return _by_kernel(theirs, ours)
        return _by_lsof(theirs, ours)
    except (OSError, subprocess.SubprocessError):
        return False


def servers(port: int) -> Iterator[tuple[str, int]]:
    """For each socket that listens on it, an address that reaches it, and its uid. For Linux."""
    for family, table in (socket.AF_INET, "tcp"), (socket.AF_INET6, "tcp6"):
        with suppress(OSError), open(f"/proc/self/net/{table}") as rows:
            rows.readline()
            for _, local, _, state, _, _, _, uid, *_ in map(str.split, rows):
                if state != _LISTENING:
                    break  # Those come first, and the rest are slow to list.
                digits, _, number = local.partition(":")
                if int(number, 16) == port:
                    words = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
                    host = socket.inet_ntop(family, struct.pack(f"={len(words)}I", *words))
                    yield _OF_ANY.get(host, host), int(uid)


def _by_kernel(theirs: tuple[str, int], ours: tuple[str, int]) -> bool:
    ports = struct.pack("!HH", theirs[1], ours[1])
    name = ports + b"".join(socket.inet_aton(host).ljust(16, b"\0") for host, _ in (theirs, ours))
    question = _QUESTION.pack(socket.AF_INET, socket.IPPROTO_TCP, _ANY, name, 0, _ANY, _ANY)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        size = _HEADER.size + len(question)
        kernel.send(_HEADER.pack(size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + question)
        answer = kernel.recv(4096)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        raise OSError("the kernel has no such socket, or no tcp_diag")
    found, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # A listener may answer in a connection's place. One that has been closed has no inode, and counts as root's.
    return bool(found == ports and inode and uid == os.geteuid())


def _by_lsof(theirs: tuple[str, int], ours: tuple[str, int]) -> bool:
    """For a system with no call for this, such as macOS."""
    wanted = "-a", f"-u{os.geteuid()}", f"-iTCP:{theirs[1]}"
    listing = subprocess.run(
        ["lsof", "-nPwb", "-Fn", *wanted],
        env={"PATH": "/usr/sbin:/usr/bin:/usr/local/sbin:/usr/local/bin"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_LSOF_SECONDS,
    )
    return "n{}:{}->{}:{}".format(*theirs, *ours).encode() in listing.stdout.splitlines()
