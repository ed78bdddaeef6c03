"""Telling systemd that a service is ready, as sd_notify(3) does."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from functools import cache


@cache
def take_notify_socket() -> str | None:
    """Takes it out of the environment. Call this before copying that or starting a child, so no job inherits it."""
    return os.environ.pop("NOTIFY_SOCKET", None)


def notify_ready() -> None:
    """Does nothing unless whoever started this process is waiting for the notice."""
    if address := take_notify_socket():
        # They may have given up waiting, which is no reason to stop serving.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, suppress(OSError):
            sock.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)
