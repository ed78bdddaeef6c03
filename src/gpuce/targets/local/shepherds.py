"""The daemon's side of its shepherds: starting them, hearing from them, and keeping idle ones for reuse."""

from __future__ import annotations

import asyncio
import os
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any

from gpuce.connections.channel import Channel
from gpuce.devices.claims import Claim
from gpuce.system import owners, tree
from gpuce.system.interpreter import python_command
from gpuce.targets.target import Site

_IDLE_SECONDS = 3.0


class Shepherd:
    """`heard` gets each of its messages, and None when its connection has ended."""

    def __init__(self, channel: Channel, pid: int, heard: Callable[[Shepherd, Any], None]) -> None:
        self.pid = pid
        self.birth = tree.birth(pid)
        self.connected = True
        # The job that it runs or, behind `gpuce run`, waits for.
        self.job: int | None = None
        # Set if this daemon started it, and so may give it other jobs.
        self.process: subprocess.Popen[bytes] | None = None
        self.uid = -1
        self.idle_since = time.monotonic()
        self._channel = channel
        self._heard = heard
        # An order that does not fit in the socket's buffer may have to wait for the shepherd to start.
        channel.socket.settimeout(5)
        asyncio.get_running_loop().add_reader(channel.socket.fileno(), self._read)

    def tell(self, verb: str, claims: Sequence[Claim] = (), **fields: object) -> None:
        if self.connected:
            try:
                self._channel.send({"do": verb, **fields}, [claim.fileno() for claim in claims])
            except TimeoutError:
                self._disconnect()
            except OSError:
                pass  # It has gone, and `_read` will say so after its last words.

    def _read(self) -> None:
        try:
            messages = self._channel.read()
        except (OSError, ValueError, RecursionError):
            self._disconnect()
        else:
            for message in messages:
                if not isinstance(message, dict):
                    self._disconnect()
                    return
                self._heard(self, message)

    def _disconnect(self) -> None:
        self.connected = False
        asyncio.get_running_loop().remove_reader(self._channel.socket.fileno())
        self._channel.close()
        self._heard(self, None)


class Pool:
    """One shepherd is always kept: it makes the next start quick, and restarts a daemon that is killed."""

    def __init__(self, site: Site, heard: Callable[[Shepherd, Any], None]) -> None:
        self._site = site
        self._heard = heard
        self._all: list[Shepherd] = []
        self._idle: list[Shepherd] = []
        self._guarding = False

    def adopt(self, channel: Channel, pid: int) -> Shepherd:
        self._all.append(Shepherd(channel, pid, self._heard))
        return self._all[-1]

    def take(self, uid: int) -> Shepherd:
        for shepherd in reversed(self._idle):
            if shepherd.connected and shepherd.uid == uid:
                self._idle.remove(shepherd)
                return shepherd
        return self._spawn(uid)

    def give_back(self, shepherd: Shepherd) -> None:
        shepherd.job = None
        if shepherd.process is None:
            shepherd.tell("leave")
        elif shepherd.connected and shepherd not in self._idle:
            shepherd.idle_since = time.monotonic()
            self._idle.append(shepherd)

    def guard(self, on: bool) -> None:
        """Says whether there is work that would need another daemon."""
        if not any(shepherd.connected and shepherd.process for shepherd in self._all):
            self._idle.append(self._spawn(os.getuid()))
        if on != self._guarding:
            self._guarding = on
            for shepherd in self._all:
                shepherd.tell("guard", on=on)

    def tidy(self) -> None:
        self._idle = [shepherd for shepherd in self._idle if shepherd.connected]
        while len(self._idle) > 1 and time.monotonic() - self._idle[0].idle_since > _IDLE_SECONDS:
            self._idle.pop(0).tell("leave")
        self._all = [
            one for one in self._all if one.connected or (one.process and one.process.poll() is None)
        ]

    def _spawn(self, uid: int) -> Shepherd:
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
        shepherd.process, shepherd.uid = process, uid
        shepherd.tell("guard", on=self._guarding)
        return shepherd
