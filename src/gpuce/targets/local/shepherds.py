"""The daemon's side of its shepherds: starting them, hearing from them, and keeping idle ones for reuse."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from typing import cast

from gpuce.connections.channel import Channel, encode
from gpuce.devices.claims import Claim
from gpuce.model.attempt import FromShepherd, ToShepherd
from gpuce.system import owners, tree
from gpuce.system.interpreter import missing_installation, python_command
from gpuce.system.limits import give_usual_file_limit
from gpuce.targets.target import Site

log = logging.getLogger(__name__)

_IDLE_SECONDS = 3.0
_PAUSE_SECONDS = 1.0
# After a failure, waiting jobs give it as their reason until another has been tried.
_REMEMBER_SECONDS = 3.0
# An order that does not fit in the socket's buffer may have to wait for the shepherd to start.
_READ_SECONDS = 5.0


class ShepherdProcess:
    """`heard` gets each of its messages, and None when its connection has ended."""

    def __init__(
        self, channel: Channel, pid: int, heard: Callable[[ShepherdProcess, FromShepherd | None], None]
    ) -> None:
        self.pid = pid
        self.birth = tree.birth(pid)
        self.connected = True
        # The job that it runs or, behind `gpuce run`, waits for.
        self.job: int | None = None
        # Set if this daemon started it, and so may give it other jobs.
        self.process: subprocess.Popen[bytes] | None = None
        self.identity: object = None
        self.idle_since = time.monotonic()
        self._channel = channel
        self._heard = heard
        # What the socket had no room for. The loop must not wait for a process that its owner can stop.
        self._unsent = bytearray()
        self._patience: asyncio.TimerHandle | None = None
        channel.socket.setblocking(False)
        asyncio.get_running_loop().add_reader(channel.socket.fileno(), self._read)

    def tell(self, message: ToShepherd, claims: Sequence[Claim] = ()) -> None:
        if not self.connected:
            return
        data = encode(message)
        sent = 0 if self._unsent else self._send(data, [claim.fileno() for claim in claims])
        if claims and not sent:
            self._disconnect()  # It has left a whole buffer unread, and the claims cannot wait.
        elif sent < len(data):
            if not self._unsent:
                loop = asyncio.get_running_loop()
                loop.add_writer(self._channel.socket.fileno(), self._write)
                self._patience = loop.call_later(_READ_SECONDS, self._disconnect)
            self._unsent += data[sent:]

    def _send(self, data: bytes | bytearray, descriptors: Sequence[int] = ()) -> int:
        """How many of the bytes are dealt with."""
        try:
            return socket.send_fds(self._channel.socket, [data], descriptors)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)  # It has gone, and `_read` will say so after its last words.

    def _write(self) -> None:
        del self._unsent[: self._send(self._unsent)]
        if not self._unsent:
            self._stop_writing()

    def _stop_writing(self) -> None:
        asyncio.get_running_loop().remove_writer(self._channel.socket.fileno())
        if self._patience is not None:
            self._patience.cancel()

    def _read(self) -> None:
        try:
            for message in self._channel.read():
                self._heard(self, cast(FromShepherd, message))
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            self._disconnect()  # It has gone, or is some other program of its owner's.

    def _disconnect(self) -> None:
        if self.connected:
            self.connected = False
            self._stop_writing()
            asyncio.get_running_loop().remove_reader(self._channel.socket.fileno())
            self._channel.close()
            self._heard(self, None)


class ShepherdPool:
    """One shepherd is always kept: it makes the next start quick, and restarts a daemon that is killed."""

    def __init__(self, site: Site, heard: Callable[[ShepherdProcess, FromShepherd | None], None]) -> None:
        self._site = site
        self._heard = heard
        self._all: list[ShepherdProcess] = []
        self._idle: list[ShepherdProcess] = []
        self._guarding = False
        self._failure, self._failed_at = "", -inf

    @property
    def trouble(self) -> str | None:
        """Why shepherds have lately failed to start jobs."""
        return self._failure if time.monotonic() - self._failed_at < _REMEMBER_SECONDS else None

    @property
    def paused(self) -> bool:
        return time.monotonic() - self._failed_at < _PAUSE_SECONDS

    def failed(self, reason: str) -> None:
        if (reason := missing_installation() or reason) != self.trouble:
            log.warning("jobs cannot start: %s", reason)
        self._failure, self._failed_at = reason, time.monotonic()

    def adopt(self, channel: Channel, pid: int) -> ShepherdProcess:
        self._all.append(ShepherdProcess(channel, pid, self._heard))
        return self._all[-1]

    def take(self, uid: int) -> ShepherdProcess:
        identity = _identity(uid)
        for shepherd in reversed(self._idle):
            if shepherd.connected and shepherd.identity == identity:
                self._idle.remove(shepherd)
                return shepherd
        return self._spawn(uid)

    def give_back(self, shepherd: ShepherdProcess) -> None:
        shepherd.job = None
        if shepherd.process is None:
            shepherd.tell({"do": "leave"})
        elif shepherd.connected and shepherd not in self._idle:
            shepherd.idle_since = time.monotonic()
            self._idle.append(shepherd)

    def guard(self) -> None:
        """Tells the shepherds whether there is work that would need another daemon."""
        if not any(shepherd.connected and shepherd.process for shepherd in self._all):
            with suppress(OSError):
                self._idle.append(self._spawn(os.getuid()))
        if (on := self._site.queue.has_unfinished()) != self._guarding:
            self._guarding = on
            for shepherd in self._all:
                shepherd.tell({"do": "guard", "on": on})

    def tidy(self) -> None:
        self._idle = [shepherd for shepherd in self._idle if shepherd.connected]
        while len(self._idle) > 1 and time.monotonic() - self._idle[0].idle_since > _IDLE_SECONDS:
            self._idle.pop(0).tell({"do": "leave"})
        self._all = [
            one for one in self._all if one.connected or (one.process and one.process.poll() is None)
        ]

    def _spawn(self, uid: int) -> ShepherdProcess:
        identity = _identity(uid)
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                process = subprocess.Popen(
                    python_command("gpuce.shepherd.local"),
                    stdin=theirs.fileno(),
                    env=owners.login_environment(uid, self._site.environ),
                    **owners.spawn_options(uid),
                    start_new_session=True,
                )
                shepherd = self.adopt(Channel(socket.socket(fileno=ours.detach())), process.pid)
        except OSError as error:
            self.failed(f"cannot start a shepherd: {error.strerror}")
            raise
        give_usual_file_limit(process.pid)
        shepherd.process, shepherd.identity = process, identity
        shepherd.tell({"do": "guard", "on": self._guarding})
        return shepherd


def _identity(uid: int) -> object:
    """A shepherd keeps the groups that it started with, so it does not serve a user whose groups have changed."""
    return uid, owners.spawn_options(uid)
