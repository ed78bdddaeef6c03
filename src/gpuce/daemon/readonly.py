"""What stands in for a daemon where the state folder cannot be written.

It serves the one client that started it, and runs nothing. Its own store is empty, and it reads this host's jobs as a
daemon reads another host's: from a copy.
"""

from __future__ import annotations

import asyncio
import socket
import tempfile
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from gpuce.api import calls
from gpuce.connections.starting import read_only_cause
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, RestartNeeded
from gpuce.daemon.hosts.neighbourhood import Neighbourhood
from gpuce.daemon.jobs import JobHandlers
from gpuce.daemon.server import SocketServer
from gpuce.daemon.service import all_bindings
from gpuce.daemon.settings import SettingsFollower
from gpuce.daemon.submitting import Submitting
from gpuce.home import Home
from gpuce.model.errors import GpuceError
from gpuce.queue.queue import Queue
from gpuce.store.store import Store
from gpuce.system import context
from gpuce.system.reserve import DiskReserve

_READING = (
    *(calls.RECENT, calls.JOBS, calls.SHOW, calls.WHY, calls.WAIT),
    *(calls.OPEN_LOG, calls.OUTPUTS, calls.OPEN_OUTPUT, calls.USAGE),
)


async def serve_reads(home: Home, client: socket.socket, ready: Callable[[], None]) -> None:
    """Returns when the client has gone."""

    async def refuse(caller: Caller, params: object) -> NoReturn:
        if cause := await asyncio.to_thread(read_only_cause, home):
            raise cause
        raise RestartNeeded("the state folder can be written again")

    # The store stays open, and nothing is left of it when this process is killed.
    with tempfile.TemporaryDirectory(prefix="gpuce-") as scratch:
        store = Store(f"{scratch}/store.db", _fail)
        queue = Queue(home, store, DiskReserve(scratch, home.base, keep_file=False), _run_nothing)
    settings = SettingsFollower(queue)
    submitting = Submitting(queue, settings, context.capture())
    jobs = JobHandlers(queue, submitting, Neighbourhood(queue, read_only=True))
    bindings = [
        one if one.call in _READING else Binding(one.call, refuse)
        for one in all_bindings(queue, settings, jobs)
    ]
    ready()
    await SocketServer(queue, settings, bindings, _stop).converse(client)


def _run_nothing(work: Coroutine[Any, Any, None]) -> None:
    work.close()


def _fail(message: str) -> NoReturn:
    raise GpuceError(message)


def _stop(why: str, last_words: Callable[[], None]) -> NoReturn:
    last_words()
    raise SystemExit
