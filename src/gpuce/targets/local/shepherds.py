"""The daemon's side of its shepherds: starting them, hearing from them, and keeping idle ones for reuse."""

from __future__ import annotations

import asyncio
import logging
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from typing import cast

from gpuce.connections.channel import SHEPHERD_BYTES, Channel, encode
from gpuce.devices.claims import Claim
from gpuce.model.attempt import FromShepherd, ToShepherd
from gpuce.system import cgroups, owners, tree
from gpuce.system.cgroups import Cgroup
from gpuce.system.interpreter import missing_installation, python_command
from gpuce.system.limits import give_usual_file_limit
from gpuce.targets.target import Site

log = logging.getLogger(__name__)

_IDLE_SECONDS = 3.0
_PAUSE_SECONDS = 1.0
_SWEEP_SECONDS = 300
_STARTING_SECONDS = 0.05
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
        # It got as far as serving somebody, so its death does not show that shepherds cannot start.
        self.has_spoken = False
        # The job that it runs or, behind `gpuce run`, waits for.
        self.job: int | None = None
        # Set if this daemon started it, and so may give it other jobs.
        self.process: subprocess.Popen[bytes] | None = None
        # Whose it is. Under the system daemon, None until its first job.
        self.identity: object = None
        # Under the system daemon: its cgroup, and the move into it, which gives the error if it fails.
        self.cgroup: Cgroup | None = None
        self.enclosed: asyncio.Future[str | None] | None = None
        self.dismissed_at = inf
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

    def enclose(self) -> None:
        if self.cgroup is None and self.birth is not None:
            self.cgroup = Cgroup.of_shepherd(self.pid, self.birth)
            if self.cgroup is not None:
                with owners.on_behalf_of(0):
                    self.enclosed = asyncio.get_running_loop().run_in_executor(None, self._move, self.cgroup)

    def dismiss(self) -> None:
        self.job, self.dismissed_at = None, min(self.dismissed_at, time.monotonic())
        self.tell({"do": "leave"})

    def _move(self, cgroup: Cgroup) -> str | None:
        try:
            if tree.birth(self.pid) == self.birth:
                cgroup.enclose(self.pid)
        except OSError as error:
            return str(error)
        return None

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
                self.has_spoken = True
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
    """One shepherd is always kept: it makes the next start quick, and restarts a daemon that is killed.

    Under the system daemon that one is nobody's yet, and is in its cgroup already.
    """

    def __init__(self, site: Site, heard: Callable[[ShepherdProcess, FromShepherd | None], None]) -> None:
        self._site = site
        self._heard = heard
        self._all: list[ShepherdProcess] = []
        self._idle: list[ShepherdProcess] = []
        self._guarding = False
        self._swept_at = self._taken_at = -inf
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

    def take(self, uid: int, limited: bool = False) -> ShepherdProcess:
        """A job whose memory is `limited` gets no cgroup to which an earlier job's shared memory is still charged."""
        # A shepherd keeps the groups that it started with, so it does not serve a user whose groups have changed.
        identity = uid, owners.spawn_options(uid)
        ready = [
            one
            for wanted in (None, identity)
            for one in self._idle
            if one.connected and one.identity == wanted
        ]
        clean = (
            one for one in reversed(ready) if not (limited and one.cgroup and one.cgroup.shared_memory())
        )
        shepherd = next(clean, None) or self._spawn()
        self._idle = [one for one in self._idle if one is not shepherd]
        if shepherd.identity is None and owners.is_other(uid):
            user, environ = owners.account(uid), owners.login_environment(uid, self._site.environ)
            shepherd.tell(
                {"do": "become", "uid": uid, "gid": user.gid, "groups": user.groups, "environ": environ}
            )
        shepherd.identity, self._taken_at = identity, time.monotonic()
        return shepherd

    def give_back(self, shepherd: ShepherdProcess) -> None:
        shepherd.job = None
        if shepherd.process is None:
            shepherd.dismiss()
        elif shepherd.connected and shepherd.dismissed_at == inf and shepherd not in self._idle:
            shepherd.idle_since = time.monotonic()
            self._idle.append(shepherd)

    def guard(self) -> None:
        """Tells the shepherds whether there is work that would need another daemon."""
        # Starting a new one at once would slow the job that has just taken the last.
        busy = self._site.home.system and time.monotonic() < self._taken_at + _STARTING_SECONDS
        if not busy and not any(one.connected and one.process and self._is_spare(one) for one in self._all):
            with suppress(OSError):
                self._idle.append(self._spawn())
        if (on := self._site.queue.has_unfinished()) != self._guarding:
            self._guarding = on
            for shepherd in self._all:
                shepherd.tell({"do": "guard", "on": on})

    async def tidy(self, in_use: set[str]) -> None:
        """`in_use` are the folders of the open attempts' cgroups."""
        now, idle = time.monotonic(), [one for one in self._idle if one.connected]
        kept = [one for one in idle if self._is_spare(one)][-1:]
        self._idle = [one for one in idle if one in kept or now - one.idle_since <= _IDLE_SECONDS]
        for shepherd in set(idle) - set(self._idle):
            shepherd.dismiss()
        for shepherd in list(self._all):
            gone = not shepherd.connected and not (shepherd.process and shepherd.process.poll() is None)
            if (cgroup := shepherd.cgroup) and in_use.isdisjoint(cgroup.folders.values()):
                if not shepherd.connected:
                    shepherd.dismiss()
                outstays = now - shepherd.dismissed_at > _IDLE_SECONDS
                if (gone or outstays) and await asyncio.to_thread(_remove, cgroup, outstays):
                    shepherd.cgroup = None
            if gone and shepherd.cgroup is None:
                self._all.remove(shepherd)
        if self._site.home.system and now - self._swept_at > _SWEEP_SECONDS:
            self._swept_at = now
            await asyncio.to_thread(cgroups.remove_abandoned, in_use)

    def _is_spare(self, shepherd: ShepherdProcess) -> bool:
        return shepherd.identity is None or not self._site.home.system

    def _spawn(self) -> ShepherdProcess:
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                process = subprocess.Popen(
                    python_command("gpuce.shepherd.local"),
                    stdin=theirs.fileno(),
                    env=self._site.environ,
                    start_new_session=True,
                )
                shepherd = self.adopt(
                    Channel(socket.socket(fileno=ours.detach()), SHEPHERD_BYTES), process.pid
                )
        except OSError as error:
            self.failed(f"cannot start a shepherd: {error.strerror}")
            raise
        give_usual_file_limit(process.pid)
        shepherd.process = process
        if self._site.home.system:
            shepherd.enclose()
        shepherd.tell({"do": "guard", "on": self._guarding})
        return shepherd


def _remove(cgroup: Cgroup, by_force: bool) -> bool:
    if by_force:
        cgroup.kill(spare=None)
    return cgroup.remove()
