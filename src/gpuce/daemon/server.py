"""The daemon's socket: requests in, replies out once they are on the disk."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, cast

import msgspec

from gpuce import __version__
from gpuce.api import calls
from gpuce.connections.channel import SHEPHERD_BYTES, Channel
from gpuce.connections.envelope import DaemonReply, Envelope
from gpuce.connections.validation import checked_params
from gpuce.daemon.access import Caller
from gpuce.daemon.audit import AuditLog, Visit
from gpuce.daemon.binding import Binding, RestartNeeded, bind
from gpuce.daemon.remote.gate import Gate
from gpuce.daemon.remote.socketguard import CallerGone
from gpuce.daemon.settings import SettingsFollower
from gpuce.daemon.traffic import Traffic
from gpuce.model.errors import KINDS, GpuceError, Refused
from gpuce.queue.queue import Queue
from gpuce.system import owners
from gpuce.system.limits import raise_file_limit
from gpuce.system.sockets import peer
from gpuce.targets.target import tell_caller

log = logging.getLogger(__name__)

# What a malformed request raises. msgspec's error is no ValueError in its older releases.
_NONSENSE = ValueError, TypeError, KeyError, OverflowError, RecursionError, msgspec.ValidationError
# So many open files are kept for other things than clients.
_OWN_FILES = 256
_CALLS = {call.name: call for call in calls.CALLS}


class SocketServer:
    """`stop` ends the daemon for the reason given, once it has done the last thing that is given too."""

    def __init__(
        self,
        queue: Queue,
        settings: SettingsFollower,
        bindings: Iterable[Binding],
        stop: Callable[[str, Callable[[], None]], NoReturn],
    ) -> None:
        self.answered_at = time.monotonic()
        self.unanswered: set[Channel] = set()
        # The clients whose next request has not been read yet.
        self.unheard: set[Channel] = set()
        self._queue, self._site, self._home = queue, queue.site, queue.site.home
        self._settings, self._stop = settings, stop
        self.gate, self._audit = Gate(queue, settings), AuditLog(self._home, self._site.reserve)
        own = *self.gate.bindings(), *self._audit.bindings()
        self._bindings = {one.call.name: one for one in (*own, *bindings)}
        self._connections: Counter[int] = Counter()
        self._most_connections = max(raise_file_limit() - _OWN_FILES, _OWN_FILES)
        self._traffic: dict[int, Traffic] = {}

    async def accept(self, listener: socket.socket) -> None:
        await self.gate.start()
        while True:
            if self._is_full():
                await asyncio.sleep(0.05)  # The rest wait in the kernel's queue.
                continue
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(0.2)
            else:
                self._site.spawn(self.converse(connection))
                await asyncio.sleep(0)

    def _is_full(self) -> bool:
        return self._connections.total() >= self._most_connections

    async def converse(self, connection: socket.socket) -> None:
        channel = Channel(connection, SHEPHERD_BYTES)
        pid, uid = peer(connection)
        self._connections[uid] += 1
        most = self._site.settings.system.max_connections
        try:
            if owners.is_other(uid) and self._connections[uid] > most:
                # A shepherd looks only at `do`, and will try again.
                complaint = f"you have {most:,} connections to the queue open; close some"
                channel.send({"error": complaint, "version": __version__, "do": "nothing"})
                raise ConnectionRefusedError
            while self._home.system or uid in (os.getuid(), 0):
                if not await self._serve_next(channel, pid, uid):
                    return
                if self._is_full():
                    break  # It connects again for its next call, behind those that wait.
        except (OSError, GpuceError, *_NONSENSE):
            self.unanswered.discard(channel)  # The client has gone, or does not speak our protocol.
        finally:
            self.unheard.discard(channel)
            self._connections[uid] -= 1
        channel.close()

    async def _serve_next(self, channel: Channel, pid: int, uid: int) -> bool:
        """False once the connection has served as a shepherd's."""
        traffic = self._traffic.get(uid) or self._traffic.setdefault(uid, Traffic(uid))
        self.unheard.add(channel)
        async with traffic.request(channel) as request:
            self.unheard.discard(channel)
            if "attach" in request:
                await self._attach(channel, pid, uid, request)
                return False
            self.unanswered.add(channel)
            reply = await self._answer(channel, msgspec.convert(request, Envelope), Visit(uid, pid))
            await self._queue.durable()
            self.unanswered.discard(channel)
            self.answered_at = time.monotonic()
            await traffic.reply(channel, reply)
        return True

    async def _attach(self, channel: Channel, pid: int, uid: int, greeting: dict[str, Any]) -> None:
        """Hands the connection over, for good, as a shepherd's."""
        token, number, said = greeting["token"], greeting["attach"], cast(list[Any], channel.take_messages())
        job = None if number is None else self._queue.job(number)
        job = job if job and uid in (job.submission.owner.uid, 0) else None
        try:
            self._queue.targets.local.shepherding.attach(channel, pid, job, token, said)
        except (AttributeError, KeyError, TypeError) as error:
            log.warning("process %d of uid %d is no shepherd: %r", pid, uid, error)
        # It counts among its user's connections for as long as it is open.
        while channel.socket.fileno() >= 0:
            await asyncio.sleep(1)

    async def _answer(self, channel: Channel, request: Envelope, visit: Visit) -> DaemonReply:
        method = request["method"]
        visit.call = _CALLS.get(method)
        try:
            if self._home.system:
                with suppress(Refused):  # Who is an administrator must not rest on old settings.
                    await self._settings.follow(("", False, ""))
            caller = await self.gate.identify(visit, request)
            if method == calls.STOP.name:
                binding = bind(calls.STOP, partial(self._stop_on_request, channel, visit))
            elif self._is_outdated_by(request):
                raise RestartNeeded(f"gpuce {request['version']} is installed")
            elif method in self._bindings:
                binding = self._bindings[method]
            else:
                raise Refused(f"the daemon has no call {method[:60]!r}{_other_release(request)}")
            try:
                visit.params = checked_params(binding.call.params, request["arguments"])
            except Refused as error:
                raise Refused(
                    f"this is not a valid {method} call: {error}{_other_release(request)}"
                ) from None
            caller.must_have(binding.call.scope(visit.params))
            tell_caller.set(partial(_tell, channel) if request.get("notes") else None)
            if self._home.system and caller.admin and self._settings.fault and request.get("notes"):
                # In the words of a command that reads the settings itself, which then says it only once.
                _tell(channel, self._settings.fault)
            await self._audit.make_room(visit, caller)
            with owners.on_behalf_of(caller.principal.uid):
                result = await self.gate.escort(caller, visit, binding)
            await self._audit.record(visit, result)
            return {"result": result}
        except RestartNeeded as reason:
            self._stop(f"making way for another daemon: {reason}", lambda: None)
        except CallerGone:
            raise
        except GpuceError as error:
            # The service asks with no token whether the daemon is there.
            if request.get("bearer") != "":
                await self._audit.record(visit, refusal=error)
            kind = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in KINDS)
            return {"error": str(error), "kind": kind, "version": __version__}
        except Exception as error:
            log.exception("a request failed")
            message = f"the daemon failed ({error!r}); the details are in {self._home.log}"
            await self._audit.record(visit, refusal=GpuceError("the daemon failed, perhaps part of the way"))
            return {"error": message, "version": __version__}

    def _is_outdated_by(self, request: Envelope) -> bool:
        """Only root can restart the system daemon, and asking how a daemon is must not replace it."""
        if self._home.system or request["repeats"] or request["method"] == calls.STATUS.name:
            return False
        return _release(request["version"]) > _release(__version__)

    async def _stop_on_request(
        self, asker: Channel, visit: Visit, caller: Caller, params: calls.NoParams
    ) -> int:
        caller.must_be_admin("stop the system daemon")
        await self._audit.record(visit)
        with owners.on_behalf_of(os.geteuid()):
            self._stop("asked to", lambda: asker.send({"result": os.getpid()}))


def _other_release(request: Envelope) -> str:
    if request["version"] == __version__:
        return ""
    return f". This client is gpuce {request['version'][:20]} and the daemon is {__version__}; restart the older one"


def _tell(channel: Channel, note: str) -> None:
    with suppress(OSError):
        channel.send({"note": note})


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
