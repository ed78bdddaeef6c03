"""Opening the daemon's sockets. `connections.starting` says which there are, and why."""

from __future__ import annotations

import os
import socket
from contextlib import suppress

from gpuce.connections.starting import abstract_name, socket_address
from gpuce.home import ON_NETWORK, Home
from gpuce.system import disk


def listen(home: Home) -> list[socket.socket]:
    """For the holder of the queue's lock."""
    folder = os.open(home.local, os.O_PATH | os.O_DIRECTORY)
    try:
        return _listen(home, socket_address(folder))
    finally:
        os.close(folder)


def _listen(home: Home, address: str) -> list[socket.socket]:
    # The file is replaced in one step, since shepherds take its absence for a stop on purpose.
    draft = address + ".new"
    with suppress(FileNotFoundError):
        os.unlink(draft)
    try:
        listeners = [_bound(draft)]
    except OSError:
        # The file system holds no sockets. If the cause is another, writing a plain file fails too.
        listeners = [_abstract(home)]
        with suppress(FileNotFoundError):
            os.unlink(draft)
        with open(draft, "w") as file:
            file.write(listeners[0].getsockname()[1:].decode())
    else:
        if disk.on_network(home.local):
            listeners.append(_abstract(home))
    if home.system:
        os.chmod(draft, 0o666 if not os.path.isfile(draft) else 0o644)
    os.rename(draft, address)
    if disk.on_network(home.local):
        with suppress(OSError):
            open(f"{home.local}/{ON_NETWORK}", "a").close()
    return listeners


def _abstract(home: Home) -> socket.socket:
    try:
        return _bound("\0" + abstract_name(home))
    except OSError:
        return _bound("")  # Another user has taken the name, so the kernel chooses one.


def _bound(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener
