"""Another host's jobs, read from a copy of its store, since SQLite cannot be shared between hosts.

If its daemon has gone, the jobs' own files bring the copy up to date.
"""

from __future__ import annotations

import asyncio
import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from math import inf
from typing import NamedTuple, NoReturn

from gpuce.daemon.hosts import messages, presence
from gpuce.daemon.jobreader import JobReader
from gpuce.home import Home
from gpuce.model.errors import GpuceError
from gpuce.model.job import StoredJob, Wait
from gpuce.model.life import Ended, OutOfTouch, Report, Started, Timing
from gpuce.model.states import UNFINISHED, State
from gpuce.queue.ledger import Ledger
from gpuce.shepherd import files
from gpuce.store import snapshots
from gpuce.store.migration import migrate
from gpuce.store.repair import is_sound
from gpuce.store.store import Store
from gpuce.system.slices import in_slices
from gpuce.targets.jobfiles import files_of

_FRESH_SECONDS = 1.0


class _Copy(NamedTuple):
    reader: JobReader
    ledger: Ledger
    unfinished: set[int]


class Neighbour:
    def __init__(self, home: Home, instance: str) -> None:
        self.instance = instance
        self.gone = False
        # The submissions that its own store, and not only our copy, has as unfinished.
        self.unfinished: set[int] = set()
        self._home = home
        self._reader: JobReader | None = None
        self._ledger: Ledger | None = None
        self._version: object = None
        self._looked_at = -inf
        self._refreshing = asyncio.Lock()

    async def reader(self, fresh: bool = False) -> JobReader | None:
        """As things were at most a second ago. None if its store cannot be copied.

        With `fresh`, it is a copy for the caller alone, with exactly what the store has now.
        """
        if fresh:
            *_, taken = await asyncio.to_thread(self._look)
            # Damage would stop a take-over halfway, with only some of the jobs in our store.
            copy = await self._copy(taken, checked=self.instance != self._home.instance)
            return copy.reader if copy else None
        async with self._refreshing:
            if time.monotonic() - self._looked_at > _FRESH_SECONDS:
                self.gone, version, taken = await asyncio.to_thread(self._look)
                if version != self._version and (copy := await self._copy(taken, checked=False)):
                    self._version = version
                    self._reader, self._ledger, self.unfinished = copy
                if self.gone and self._ledger is not None:
                    await self._catch_up(self._ledger)
                self._looked_at = time.monotonic()
        return self._reader

    def expect_change(self) -> None:
        self._looked_at = -inf

    def expect_job(self, job_id: int) -> None:
        """One that is newer than the copy must not be taken for purged."""
        if self._reader is not None and job_id >= self._reader.store.next_id.get():
            self.expect_change()

    def _look(self) -> tuple[bool, object, list[int]]:
        gone = self.instance == self._home.instance or presence.is_gone(self._home, self.instance)
        taken = messages.read(self._home, self.instance).taken
        return gone, (gone, taken, snapshots.version(self._store_path)), taken

    @property
    def _store_path(self) -> str:
        return f"{self._home.hosts}/{self.instance}/store.db"

    async def _copy(self, taken: list[int], checked: bool) -> _Copy | None:
        def copy() -> str | None:
            if copied := snapshots.copy(self._store_path, folder):
                if checked and not is_sound(copied):
                    raise GpuceError(f"{self._store_path} is damaged; run `gpuce repair` on {self.instance}")
                migrate(copied)
            return copied

        folder = await asyncio.to_thread(tempfile.mkdtemp, prefix="gpuce-")
        try:
            if (copied := await asyncio.to_thread(copy)) is None:
                return None
            store = Store(copied, _fail)
            store.database.path = self._store_path  # For messages about damage.
        finally:
            # It stays open, and nothing is left of it when the daemon is killed.
            await asyncio.to_thread(shutil.rmtree, folder)
        ledger = Ledger(store, str, shared=False)
        for submission in filter(None, map(store.submissions.containing, taken)):
            async for _ in in_slices(ledger.let_go(submission)):
                pass
        in_part = {submission.id for submission in store.submissions.in_part()}
        reader = JobReader(store, self._home, self.instance, self._explain)
        weakref.finalize(reader, _close_on, asyncio.get_running_loop(), store)
        return _Copy(reader, ledger, set(store.tallies.submissions(UNFINISHED)) - in_part)

    def _explain(self, job: StoredJob) -> Wait | None:
        if job.state is not State.WAITING or job.life is not None:
            return None
        return Wait(
            "elsewhere",
            f"it waits in the queue of {self.instance}" + ", where no daemon is running" * self.gone,
        )

    async def _catch_up(self, ledger: Ledger) -> None:
        jobs = list(ledger.open.values())
        reports = await asyncio.to_thread(lambda: [_shown_by_files(job, self._home) for job in jobs])
        async for job, report in in_slices(zip(jobs, reports, strict=True)):
            if report is not None:
                ledger.apply(job, report, Timing())
            if job.life is not None:
                ledger.apply(job, OutOfTouch(), Timing())


def _close_on(loop: asyncio.AbstractEventLoop, store: Store) -> None:
    """Any thread may drop the last reference, and SQLite can be closed only in the one that opened it."""
    with suppress(RuntimeError):  # The loop has ended.
        loop.call_soon_threadsafe(store.database.close)


def _shown_by_files(job: StoredJob, home: Home) -> Report | None:
    path = files_of(job, home)
    progress = files.read_progress(path, job.token)
    if receipt := files.read_receipt(path, job.token):
        return Ended(receipt)
    return Started(progress) if progress else None


def _fail(message: str) -> NoReturn:
    raise GpuceError(message)
