"""A queue inside a batch job, which shares out that job's cards. The job lasts until the queue is empty.

The shepherd listens on an abstract socket, and the inner daemon connects to it. Once the program has ended, the
shepherd sends one line. It is empty if the queue may finish, and otherwise says why its jobs are to be cancelled.
The daemon answers with an empty line when none of them is left.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from math import inf

from gpuce.shepherd.supervisor import Supervisor
from gpuce.system.sockets import peer

VARIABLE = "GPUCE_OUTER_SHEPHERD"
# How long a daemon that has died is given to be restarted, and one that cancels its jobs is given after their grace.
_PATIENCE_SECONDS = 3.0
_BY_SIGNAL = "its scheduler stopped it, at its time limit or on request"


def outer_address(environ: Mapping[str, str]) -> str | None:
    """None unless the variable was set on this node, where the socket can be reached."""
    place, _, name = environ.get(VARIABLE, "").rpartition(" ")
    return "\0" + name if place == _place() else None


class InnerQueues:
    def __init__(self) -> None:
        name = f"gpuce-outer/{os.urandom(8).hex()}"
        # For the job's `VARIABLE`.
        self.value = f"{_place()} {name}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._listener.bind("\0" + name)
        self._listener.listen(socket.SOMAXCONN)
        # What each daemon has been told, if anything.
        self._daemons: dict[socket.socket, str | None] = {}
        self._died_at = -inf

    def wait(self, supervisor: Supervisor, job: int, grace: float) -> None:
        """The time limit and a cancel apply meanwhile."""
        give_up = inf
        while time.monotonic() < give_up:
            reason = ""
            if supervisor.cause is not None:
                why = _BY_SIGNAL if supervisor.cause == "terminated" else supervisor.message
                reason = f"it ran inside job {job}, which has ended: {why}"
                give_up = min(give_up, time.monotonic() + grace + _PATIENCE_SECONDS)
            self._accept()
            for daemon in list(self._daemons):
                self._converse(daemon, reason)
            if not self._daemons and time.monotonic() - self._died_at > _PATIENCE_SECONDS:
                break
            supervisor.pause(0.1)
        for connection in self._listener, *self._daemons:
            connection.close()

    def _accept(self) -> None:
        with suppress(BlockingIOError):
            while True:
                daemon = self._listener.accept()[0]
                if peer(daemon)[1] == os.geteuid():
                    daemon.setblocking(False)
                    self._daemons[daemon] = None
                else:
                    daemon.close()

    def _converse(self, daemon: socket.socket, reason: str) -> None:
        if self._daemons[daemon] != reason:
            self._daemons[daemon] = reason
            with suppress(OSError):
                daemon.send(reason.encode(errors="replace") + b"\n", socket.MSG_NOSIGNAL)
        try:
            answer = daemon.recv(1)
        except BlockingIOError:
            return
        except OSError:
            answer = b""
        self._died_at = -inf if answer else time.monotonic()
        del self._daemons[daemon]
        daemon.close()


def _place() -> str:
    return f"{os.uname().nodename} {os.stat('/proc/self/ns/net').st_ino}"
