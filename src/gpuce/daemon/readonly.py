"""What stands in for a daemon where the state folder cannot be written.

It serves the one client that started it, and runs nothing. Its own store is empty, and it reads this host's jobs as a
daemon reads another host's: from a copy. Where the trouble is a lack of room, it also deletes the files of a purge.
"""

from __future__ import annotations

import asyncio
import os
import socket
import tempfile
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NoReturn

from gpuce.api import calls
from gpuce.connections.starting import read_only_cause
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, RestartNeeded, bind
from gpuce.daemon.hosts.neighbour import Neighbour
from gpuce.daemon.hosts.neighbourhood import Neighbourhood
from gpuce.daemon.jobs import JobHandlers
from gpuce.daemon.selection import select
from gpuce.daemon.server import SocketServer
from gpuce.daemon.service import all_bindings
from gpuce.daemon.settings import SettingsFollower
from gpuce.daemon.submitting import Submitting
from gpuce.home import Home
from gpuce.model.errors import GpuceError
from gpuce.model.job import StoredJob
from gpuce.model.states import FINAL
from gpuce.queue.queue import Queue
from gpuce.store.store import Store
from gpuce.system import context
from gpuce.system.reserve import DiskReserve
from gpuce.targets import jobfiles
from gpuce.targets.host.batches import was_sent

_READING = (
    *(calls.RECENT, calls.JOBS, calls.LISTING, calls.SHOW, calls.WHY, calls.WAIT),
    *(calls.WHY_JOBS, calls.TAILS, calls.JOB_FILE, calls.LATEST),
    *(calls.OPEN_LOG, calls.OUTPUTS, calls.OPEN_OUTPUT, calls.USAGE),
)


async def serve_reads(home: Home, client: socket.socket, ready: Callable[[], None]) -> None:
    """Returns when the client has gone."""

    async def refuse(caller: Caller, params: object) -> NoReturn:
        if cause := await asyncio.to_thread(read_only_cause, home):
            raise cause
        raise RestartNeeded("the state folder can be written again")

    async def delete_files(caller: Caller, params: calls.ControlParams) -> NoReturn:
        """The client then has a daemon purge the same jobs, as if the last one had been killed halfway."""
        cause = await asyncio.to_thread(read_only_cause, home)
        if cause or params["verb"] != "purge":
            await refuse(caller, params)
        # A fresh copy has no job as ended whose receipt the store still needs.
        if reader := await Neighbour(home, home.instance).reader(fresh=True):
            cleaner = Queue(home, reader.store, reserve, _run_nothing).cleaner
            async for page in (await select(reader.store, caller, params, looking=False)).only(FINAL).pages():
                await cleaner.purge(await asyncio.to_thread(_set_apart_handed, page, home))
        raise RestartNeeded("there may be room now")

    # The store stays open, and nothing is left of it when this process is killed.
    with tempfile.TemporaryDirectory(prefix="gpuce-") as scratch:
        store = Store(f"{scratch}/store.db", _fail)
        reserve = DiskReserve(scratch, home.base, keep_file=False)
    queue = Queue(home, store, reserve, _run_nothing)
    settings = SettingsFollower(queue)
    submitting = Submitting(queue, settings, context.capture())
    jobs = JobHandlers(queue, settings, submitting, Neighbourhood(queue, settings, read_only=True))
    bindings = [Binding(call, refuse) for call in calls.CALLS]
    bindings += [one for one in all_bindings(queue, settings, jobs) if one.call in _READING]
    bindings.append(bind(calls.CONTROL, delete_files))
    ready()
    await SocketServer(queue, settings, bindings, _stop).converse(client)


def _set_apart_handed(jobs: Sequence[StoredJob], home: Home) -> list[StoredJob]:
    """Returns the others. It blocks.

    Only a daemon can bring a host's results home, and it needs the submission's files for that. So of a submission
    that a host has, only the copies of the host's logs go.
    """
    folders = {job.submission.id: home.submission_folder(job.submission.id) for job in jobs}
    handed = {first for first, folder in folders.items() if os.path.isdir(f"{folder}/{jobfiles.HANDED}")}
    jobfiles.remove(
        [job for job in jobs if job.submission.id in handed and was_sent(job.submission, home)], home
    )
    return [job for job in jobs if job.submission.id not in handed]


def _run_nothing(work: Coroutine[Any, Any, None]) -> None:
    work.close()


def _fail(message: str) -> NoReturn:
    raise GpuceError(message)


def _stop(why: str, last_words: Callable[[], None]) -> NoReturn:
    last_words()
    raise SystemExit
