"""Who is at the other end of a Unix socket."""

from __future__ import annotations

import socket
import sys


def peer(connection: socket.socket) -> tuple[int, int]:
    """The pid and uid at the other end, on the kernel's word."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int.from_bytes(credentials[:4], sys.byteorder), int.from_bytes(credentials[4:8], sys.byteorder)
