"""A daemon from its start to its end. It has nothing to save when it stops, so it may be killed at any moment."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

from gpuce import __version__
from gpuce.connections.channel import Channel
from gpuce.daemon.allocation import OuterJob, note_outer_job
from gpuce.daemon.hosts import messages, presence, takeover
from gpuce.daemon.hosts.neighbourhood import Neighbourhood
from gpuce.daemon.jobs import JobHandlers
from gpuce.daemon.notifying import Notifier
from gpuce.daemon.server import SocketServer
from gpuce.daemon.service import all_bindings, for_other_hosts
from gpuce.daemon.settings import SettingsFollower
from gpuce.daemon.submitting import Submitting
from gpuce.home import Home
from gpuce.model.context import Context
from gpuce.model.errors import GpuceError
from gpuce.queue import recovery
from gpuce.queue.queue import Queue
from gpuce.store.store import Store
from gpuce.system import owners
from gpuce.system.notify import notify_ready
from gpuce.system.reserve import DiskReserve

log = logging.getLogger(__name__)

# A thread that computes keeps the loop waiting this long each time that the loop has called the system.
_SWITCH_SECONDS = 0.0001
_PAUSE_SECONDS = 1


def serve(home: Home, listeners: list[socket.socket], context: Context, ready: Callable[[], None]) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if home.system:
        # Its standard error goes to systemd, and messages send people to the same file as for any daemon.
        from logging.handlers import RotatingFileHandler

        handlers.append(RotatingFileHandler(home.log, maxBytes=1 << 20, backupCount=1, delay=True))
    logging.basicConfig(
        level=logging.INFO, handlers=handlers, format="%(asctime)s [%(process)d] %(levelname)s %(message)s"
    )
    sys.setswitchinterval(_SWITCH_SECONDS)

    async def run() -> None:
        asyncio.get_running_loop().set_default_executor(owners.OwnerPool(32))
        await Daemon(home, listeners, context).run(ready)

    asyncio.run(run())


class Daemon:
    def __init__(self, home: Home, listeners: list[socket.socket], context: Context) -> None:
        self._home, self._listeners = home, listeners
        self._ready_at = time.monotonic()
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_begun = False
        # Each allocation would leave its reserve behind, since it is seldom given the time to stop.
        self._reserve = DiskReserve(home.local, home.base, keep_file=not home.in_allocation)
        try:
            self._store = Store(home.store, self._fail)
        except GpuceError:
            self._reserve.give_up()
            self._store = Store(home.store, self._fail)
        self._store_file = os.stat(home.store)
        self._store.journal.catch_up()
        self._queue = queue = Queue(home, self._store, self._reserve, self._spawn)
        self._outer_job = OuterJob(queue, self._stop)
        self._settings = SettingsFollower(queue)
        self._neighbourhood = Neighbourhood(queue, self._settings)
        self._jobs = JobHandlers(
            queue, self._settings, Submitting(queue, self._settings, context), self._neighbourhood
        )
        self._server = SocketServer(
            queue, self._settings, all_bindings(queue, self._settings, self._jobs), self._stop
        )

    async def run(self, ready: Callable[[], None]) -> NoReturn:
        self._has_begun = True
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, self._stop, "signalled")
        note_outer_job(self._home, os.environ)
        self._reserve.check()
        if not self._home.system:
            presence.arrive(self._home)
            messages.prepare(self._home)
            await takeover.settle_at_start(self._queue)
        ready()
        self._ready_at = time.monotonic()
        log.info("gpuce %s serves %s", __version__, self._home.local)
        await self._settings.restore()
        try:
            await recovery.recover(self._queue)
        except GpuceError as error:
            self._fail(str(error))
        if not self._home.system:
            await takeover.cancel_as_asked(self._queue)
        if self._home.in_allocation:
            await self._outer_job.join()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._outer_job.end)
        self._queue.start()
        self._spawn(Notifier(self._queue, self._jobs.own, self._server.gate.is_banned).run())
        self._spawn(self._neighbourhood.run(for_other_hosts(self._queue, self._jobs)))
        for listener in self._listeners:
            self._spawn(self._server.accept(listener))
        if self._home.system:
            notify_ready()

        needed_at = time.monotonic()
        while True:
            await asyncio.sleep(1)
            if self._home.system or self._server.unanswered or self._queue.has_unfinished():
                needed_at = time.monotonic()
            elif (
                time.monotonic() - max(needed_at, self._server.answered_at)
                > self._queue.site.settings.daemon.idle_exit
            ):
                self._stop("idle")
            if not await asyncio.to_thread(self._has_its_store):
                self._stop("its store was removed")

    def _has_its_store(self) -> bool:
        try:
            return os.path.samestat(self._store_file, os.stat(self._home.store))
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
            time.sleep(_PAUSE_SECONDS)
            if isinstance(error, GpuceError):
                self._tell_clients(str(error))
            os._exit(1)

    def _stop(self, why: str, last_words: Callable[[], None] = lambda: None) -> NoReturn:
        """Running jobs go on."""
        log.info("stopping: %s", why)
        for listener in self._listeners:
            listener.close()
        ours = self._has_its_store()  # Otherwise the folder may be another daemon's by now.
        if ours:
            with suppress(OSError):
                os.unlink(self._home.socket)
        self._outer_job.leave()
        self._store.database.close()
        if ours and not self._home.system:
            presence.leave(self._home)
        with suppress(OSError):
            last_words()
        os._exit(0)

    def _fail(self, message: str) -> NoReturn:
        """The store has failed. Nothing uncommitted was acknowledged or started, so the next daemon can go on."""
        self._reserve.give_up()
        if not self._has_begun:
            # Whoever started us is told, as of a store that does not open.
            raise GpuceError(message)
        log.error("%s", message)
        # The client that started us may have yet to ask.
        time.sleep(max(self._ready_at + _PAUSE_SECONDS - time.monotonic(), 0))
        self._tell_clients(message)
        os._exit(1)

    def _tell_clients(self, message: str) -> None:
        """Those that have not been let in yet too, since a daemon that fails early would never tell anyone."""
        channels = [*self._server.unanswered, *self._server.unheard]
        for listener in self._listeners:
            with suppress(OSError):  # There are no more.
                while True:
                    channels.append(Channel(listener.accept()[0]))
        for channel in channels:
            with suppress(OSError):
                channel.socket.setblocking(False)
                # A shepherd looks only at `do`.
                channel.send({"failing": message, "do": "nothing"})
