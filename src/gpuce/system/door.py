"""A running job's door: an abstract socket on its node, at which its shepherd listens for the job's owner.

Each end has the kernel's word for the other's user. From another machine, the door is reached by a scheduler's
command that runs `relay` on the node.
"""

from __future__ import annotations

import errno
import os
import re
import signal
import socket
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress

from gpuce.system import tree
from gpuce.system.sockets import peer

# The shepherd's zipapp takes this and a door's name, as one word, in place of a task's number.
ENTER = "enter:"
# The relay's first bytes are one of these. A site's prolog or a line of `setup` may print before it.
OPENED, SHUT = b"\0gpuce: door open\0", b"\0gpuce: door shut\0"
# Each try costs the scheduler a step, so the relay waits a little for a job that is just starting.
_RELAYS_PATIENCE = 10.0
_PIECE = 1 << 18
_BACKLOG = 128


def name_of(token: str, which: str) -> str:
    """It is no secret, since anyone on the node can list these."""
    return f"{zlib.crc32(token.encode()):08x}.{token.partition('.')[2]}.{which}"


def place() -> str:
    """It is the same for two processes that have one loopback. Empty where there is no telling, as on a Mac."""
    try:
        return f"{tree.boot_id()} {os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return ""


def listen(name: str) -> socket.socket:
    """It does not block. Anyone can take a name first, and then it has one that starts so and cannot be foreseen."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        try:
            listener.bind(_address(name))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            listener.bind(_address(f"{name}/{os.urandom(8).hex()}"))
        listener.listen(_BACKLOG)
    except OSError:
        listener.close()
        raise
    return listener


def admit(listener: socket.socket) -> socket.socket | None:
    """The next of our own user's connections, if one is waiting. Anyone else's is closed, even root's."""
    with suppress(OSError):
        # No more than can have been waiting, or a stream of strangers would keep the shepherd from its job.
        for _ in range(_BACKLOG + 1):
            if _is_own(visitor := listener.accept()[0]):
                return visitor
            visitor.close()
    return None


def knock(name: str) -> socket.socket | None:
    """None unless a process of our own user's listens there."""
    for candidate in _names_like(name):
        # A stranger's socket might never answer.
        door = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if door.connect_ex(_address(candidate)) == 0 and _is_own(door):
            door.setblocking(True)
            return door
        door.close()
    return None


def relay(name: str) -> None:
    """Joins standard input and output to the door, until that closes. It does not return."""
    # A scheduler may send its warning of the time limit to every step of the job.
    for warning in signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(warning, signal.SIG_IGN)
    give_up = time.monotonic() + _RELAYS_PATIENCE
    while (door := knock(name)) is None and time.monotonic() < give_up:
        time.sleep(0.1)
    os.write(1, OPENED if door else SHUT)
    if door:
        # When the job is cancelled, its last words are still to come. The door closes after them.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        threading.Thread(target=_copy_input, args=[door], daemon=True).start()
        with suppress(OSError), open(1, "wb") as output:
            while data := door.recv(_PIECE):
                output.write(data)
                output.flush()
    os._exit(0)


def _copy_input(door: socket.socket) -> None:
    with suppress(OSError):
        while data := os.read(0, _PIECE):
            door.sendall(data)
    with suppress(OSError):
        door.shutdown(socket.SHUT_RDWR)


def _names_like(name: str) -> Iterator[str]:
    """Those that `listen` may have taken for it."""
    yield name
    with suppress(OSError), open("/proc/self/net/unix", encoding="latin-1") as table:
        yield from set(re.findall(rf"/({re.escape(name)}/[0-9a-f]{{16}})$", table.read(), re.M))


def _address(name: str) -> str:
    return f"\0gpuce-door/{name}"


def _is_own(connection: socket.socket) -> bool:
    return peer(connection)[1] == os.geteuid()
