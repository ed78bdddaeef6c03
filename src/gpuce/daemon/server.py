"""The daemon's socket and its life: requests in, replies out once they are on the disk."""

from __future__ import annotations

import asyncio
import contextvars
import io
import logging
import os
import re
import signal
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import msgspec

from gpuce import __version__
from gpuce.api import calls
from gpuce.connections.channel import Channel, encode
from gpuce.connections.envelope import DaemonReply, Envelope
from gpuce.connections.validation import checked_params
from gpuce.daemon.access import Caller
from gpuce.daemon.allocation import note_outer_job
from gpuce.daemon.binding import RestartNeeded, bind
from gpuce.daemon.neighbourhood import heed_neighbours
from gpuce.daemon.overdue import Overdue
from gpuce.daemon.remote.gate import Gate
from gpuce.daemon.service import all_bindings
from gpuce.daemon.site import Targets
from gpuce.home import Home
from gpuce.model.attempt import Context
from gpuce.model.errors import KINDS, GpuceError, Refused
from gpuce.store.database import Database
from gpuce.store.ledger import Ledger
from gpuce.store.room import Room
from gpuce.system import owners
from gpuce.system.sockets import peer
from gpuce.targets.target import tell_caller

log = logging.getLogger(__name__)

# A request that takes more reads than this, of 64 KiB each, is a large one.
_SMALL_READS = 4


def serve(home: Home, listeners: list[socket.socket], context: Context, ready: Callable[[], None]) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s [%(process)d] %(levelname)s %(message)s")

    async def run() -> None:
        asyncio.get_running_loop().set_default_executor(owners.OwnerPool(32))
        server = SocketServer(home, listeners, context)
        ready()
        await server.run()

    asyncio.run(run())


class SocketServer:
    def __init__(self, home: Home, listeners: list[socket.socket], context: Context) -> None:
        self._home = home
        self._listeners = listeners
        self._tasks: set[asyncio.Task[None]] = set()
        self._unanswered: set[Channel] = set()
        self._connections: Counter[int] = Counter()
        # A user sends one large request at a time, which bounds the memory that they can fill.
        self._sending_much: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._last_needed = time.monotonic()
        self._room = Room(home)
        try:
            self._database = Database(home.store, self._fail)
        except GpuceError:
            self._room.give_up_reserve()
            self._database = Database(home.store, self._fail)
        self._store = os.stat(home.store)
        note_outer_job(home, os.environ)
        self._ledger = Ledger(self._database, home)
        self._targets = Targets(home, self._ledger, self._room, self._spawn)
        self._bindings = {one.call.name: one for one in all_bindings(self._targets, context)}
        self._gate = Gate(self._targets)

    async def run(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        for number in signal.SIGTERM, signal.SIGINT:
            loop.add_signal_handler(number, self._stop, "signalled")
        for listener in self._listeners:
            self._spawn(self._accept(listener))
        log.info("gpuce %s serves %s", __version__, self._home.local)
        overdue = Overdue(self._targets.local)
        while True:
            await asyncio.sleep(1)
            await heed_neighbours(self._targets)
            if self._home.system:
                overdue.enforce()
            if self._home.system or self._unanswered or self._ledger.has_unfinished():
                self._last_needed = time.monotonic()
            elif time.monotonic() - self._last_needed > self._targets.site.settings.daemon.idle_exit:
                self._stop("idle")
            if not self._has_its_store():
                self._stop("its store was removed")

    def _has_its_store(self) -> bool:
        try:
            return os.path.samestat(self._store, os.stat(self._home.store))
        except FileNotFoundError:
            return False

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            # Recovery is the one tested way back to a sound state. The pause keeps a lasting fault from spinning.
            log.error("stopping, to be restarted", exc_info=error)
            time.sleep(1)
            os._exit(1)

    def _stop(self, why: str, asker: Channel | None = None) -> NoReturn:
        log.info("stopping: %s", why)
        for listener in self._listeners:
            listener.close()
        if self._has_its_store():  # Otherwise the folder may be another daemon's by now.
            with suppress(OSError):
                os.unlink(self._home.socket)
        self._database.close()
        self._targets.close()
        if asker is not None:
            with suppress(OSError):
                asker.send({"result": os.getpid()})
        os._exit(0)

    def _fail(self, message: str) -> NoReturn:
        """A write has failed. Nothing uncommitted was acknowledged or started, so the next daemon can go on."""
        self._room.give_up_reserve()
        log.error("%s", message)
        for channel in self._unanswered:
            with suppress(OSError):
                channel.send({"failing": message})
        os._exit(1)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(0.2)
            else:
                self._spawn(self._converse(connection))
                await asyncio.sleep(0)

    async def _converse(self, connection: socket.socket) -> None:
        channel = Channel(connection)
        pid, uid = peer(connection)
        self._connections[uid] += 1
        most = self._targets.site.settings.system.max_connections
        try:
            if owners.is_other(uid) and self._connections[uid] > most:
                # A shepherd looks only at `do`, and will try again.
                complaint = f"you have {most:,} connections to the queue open; close some"
                channel.send({"error": complaint, "version": __version__, "do": "nothing"})
                raise ConnectionRefusedError
            while self._home.system or uid in (os.getuid(), 0):
                request, *rest = await _receive(channel, self._sending_much[uid])
                if "attach" in request:
                    await self._attach(channel, pid, uid, request, rest)
                    return
                self._unanswered.add(channel)
                reply = await self._answer(channel, msgspec.convert(request, Envelope), uid)
                await self._database.durable()
                self._unanswered.discard(channel)
                self._last_needed = time.monotonic()
                await _send(channel, connection, reply)
        except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError, GpuceError):
            self._unanswered.discard(channel)  # The client has gone, or does not speak our protocol.
        finally:
            self._connections[uid] -= 1
        channel.close()

    async def _attach(
        self, channel: Channel, pid: int, uid: int, greeting: dict[str, Any], said: list[Any]
    ) -> None:
        """Hands the connection over, for good, as a shepherd's."""
        token, number = greeting["token"], greeting["attach"]
        job = None if number is None else self._ledger.jobs.get(number)
        job = job if job and uid in (job.submission.owner.uid, 0) else None
        try:
            self._targets.local.attempts.attach(channel, pid, job, token, said)
        except (AttributeError, KeyError, TypeError) as error:
            log.warning("process %d of uid %d is no shepherd: %r", pid, uid, error)
        # It counts among its user's connections for as long as it is open.
        while channel.socket.fileno() >= 0:
            await asyncio.sleep(1)

    async def _answer(self, channel: Channel, request: Envelope, uid: int) -> DaemonReply:
        method = request["method"]
        try:
            if self._home.system:
                with suppress(Refused):  # Who is an administrator must not rest on old settings.
                    self._targets.follow(("", False, ""))
            caller = await self._gate.identify(uid, request)
            if method == calls.STOP.name:
                binding = bind(calls.STOP, partial(self._stop_on_request, channel))
            elif self._is_outdated_by(request):
                raise RestartNeeded(f"gpuce {request['version']} is installed")
            elif method in self._bindings:
                binding = self._bindings[method]
            else:
                raise Refused(f"the daemon has no call {method[:60]!r}{_other_release(request)}")
            try:
                params = checked_params(binding.call.params, request["arguments"])
            except Refused as error:
                raise Refused(
                    f"this is not a valid {method} call: {error}{_other_release(request)}"
                ) from None
            caller.must_have(binding.call.scope(params))
            tell_caller.set(partial(_tell, channel) if request.get("notes") else None)
            with owners.on_behalf_of(caller.principal.uid):
                return {"result": await binding.handler(caller, params)}
        except RestartNeeded as reason:
            self._stop(f"making way for another daemon: {reason}")
        except GpuceError as error:
            kind = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in KINDS)
            return {"error": str(error), "kind": kind, "version": __version__}
        except Exception as error:
            log.exception("a request failed")
            message = f"the daemon failed ({error!r}); the details are in {self._home.log}"
            return {"error": message, "version": __version__}

    def _is_outdated_by(self, request: Envelope) -> bool:
        """Only root can restart the system daemon, and asking how a daemon is must not replace it."""
        if self._home.system or request["repeats"] or request["method"] == calls.STATUS.name:
            return False
        return _release(request["version"]) > _release(__version__)

    async def _stop_on_request(self, asker: Channel, caller: Caller, params: calls.NoParams) -> int:
        caller.must_be_admin("stop the system daemon")
        with owners.on_behalf_of(os.geteuid()):
            self._stop("asked to", asker)


def _other_release(request: Envelope) -> str:
    if request["version"] == __version__:
        return ""
    return f". This client is gpuce {request['version'][:20]} and the daemon is {__version__}; restart the older one"


def _tell(channel: Channel, note: str) -> None:
    with suppress(OSError):
        channel.send({"note": note})


async def _send(channel: Channel, connection: socket.socket, reply: DaemonReply) -> None:
    if not isinstance(file := reply.get("result"), io.IOBase):
        await asyncio.get_running_loop().sock_sendall(connection, encode(reply))
        return
    with file:
        opened: DaemonReply = {"result": None, "mode": "wb" if file.writable() else "rb"}
        channel.send(opened, [file.fileno()])


async def _receive(channel: Channel, sending_much: asyncio.Lock) -> list[Any]:
    for _ in range(_SMALL_READS):
        if messages := await _read(channel):
            return messages
    async with sending_much:
        while not (messages := await _read(channel)):
            pass
    return messages


async def _read(channel: Channel) -> list[Any]:
    """Always waits for the loop's next turn, so that a client that never pauses cannot keep it."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(channel.socket.fileno(), readable.set)
    await readable.wait()
    loop.remove_reader(channel.socket.fileno())
    messages = channel.read()
    if channel.descriptors:
        raise ValueError("no request comes with a descriptor")
    return messages


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
