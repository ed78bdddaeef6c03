"""A visitor's connections to the job's port, which is the only one that they can ask for."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from gpuce.model.users import user_name
from gpuce.model.visits import FromVisit, ToVisit
from gpuce.shepherd.steps import Failure
from gpuce.system import door, loopback
from gpuce.system.splicing import SocketEnd
from gpuce.system.strands import Braid, Strand

if TYPE_CHECKING:
    from gpuce.shepherd.attempt import Attempt

# How long a connection waits for the job's server to start.
_PATIENCE_SECONDS = 120


def serve_port(attempt: Attempt, braid: Braid, messages: Iterable[ToVisit]) -> None:
    if not (port := attempt.receipt.get("port")):
        raise Failure("not_started", "it has no GPUCE_PORT, since no port of its node was free")
    greeting: FromVisit = {"port": port, "place": door.place()}
    braid.say(greeting)
    for message in messages:
        if number := message.get("connect"):
            arguments = port, braid, braid.strand(number), number
            threading.Thread(target=_carry, args=arguments, daemon=True).start()


def _carry(port: int, braid: Braid, strand: Strand, number: int) -> None:
    if (server := _connect(port)) is None:
        waiting: FromVisit = {"unanswered": True}
        braid.say(waiting)
    began = time.monotonic()
    while server is None and (waited := time.monotonic() - began) < _PATIENCE_SECONDS:
        time.sleep(min(0.05 + waited / 10, 1))
        server = _connect(port)
    if server:
        SocketEnd(server).splice(strand)
    else:
        strand.send_from(bytes)
        strand.deliver_to(lambda data: False)
    braid.drop(number)


def _connect(port: int) -> socket.socket | None:
    """Any user of the node can listen on the port, and would be sent the owner's cookies and tokens."""
    for host, uid in loopback.servers(port):
        # A container's server may be root's, or have one of the uids that name nobody.
        if uid in (0, os.geteuid()) or user_name(uid) == str(uid):
            with suppress(OSError):
                return socket.create_connection((host, port))
    return None
