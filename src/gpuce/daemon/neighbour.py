"""The batch jobs of another daemon that shares the state folder: on another login node, or in an allocation.

They are read from a copy of its store. If that daemon has gone, the jobs' own files bring the copy up to date.
"""

from __future__ import annotations

import asyncio
import copy
import os
import tempfile
import time
from collections.abc import Iterable
from math import inf
from typing import NoReturn

from gpuce.api.calls import JobFilter
from gpuce.api.types import Changed
from gpuce.daemon.access import Caller
from gpuce.daemon.jobreader import JobReader
from gpuce.model.errors import GpuceError
from gpuce.model.ids import to_ranges
from gpuce.model.job import Job
from gpuce.model.states import ON_REQUEST, State
from gpuce.shepherd import files
from gpuce.store import snapshots
from gpuce.store.database import Database
from gpuce.store.ledger import IS_UNFINISHED, Ledger
from gpuce.store.receipts import checked
from gpuce.system import disk
from gpuce.targets.orders import files_of
from gpuce.targets.target import Site

# In a daemon's own folder: an empty file, named by its id, for each job that another asks it to cancel.
CANCELS = "cancel"
_FRESH_SECONDS = 1.0


class Neighbour:
    """`reader` is there once `refresh` has found a copy to read."""

    reader: JobReader

    def __init__(self, site: Site, instance: str) -> None:
        self._site = site
        self.instance = instance
        self._folder = f"{site.home.root}/hosts/{instance}"
        self._copy: tempfile.TemporaryDirectory[str] | None = None
        self._stamp: object = None
        self._looked_at = -inf
        self._refreshing = asyncio.Lock()

    async def refresh(self) -> bool:
        """Whether there is a copy to read."""
        async with self._refreshing:
            if time.monotonic() - self._looked_at > _FRESH_SECONDS:
                if scratch := await asyncio.to_thread(self._copy_if_changed):
                    self._open(scratch)
                if self._copy is not None and self.reader.ledger.open and not self._is_served():
                    self._catch_up()
                self._looked_at = time.monotonic()
        return self._copy is not None

    def cancel(self, caller: Caller, wanted: JobFilter) -> Changed:
        asked, problems = [], []
        served = self._is_served()
        os.makedirs(f"{self._folder}/{CANCELS}", exist_ok=True)
        for job in self._jobs(
            self.reader.select(caller, wanted, looking=False, strict=False).ids(IS_UNFINISHED)
        ):
            open(f"{self._folder}/{CANCELS}/{job.id}", "w").close()
            if served or not job.open:
                asked.append(job.id)
            elif job.submission.terms.get("shepherd_in_sight"):
                # A shepherd that runs sees this file, and one that is still to start finds the attempt void.
                files.void(path := files_of(job, self._site.home))
                files.ask_to_cancel(path)
                asked.append(job.id)
            else:
                problems.append(f"job {job.id} is cancelled only once gpuce runs on {self.instance} again")
        self._looked_at = -inf
        return {"changed": to_ranges(asked), "count": len(asked), "problems": problems}

    def _jobs(self, ids: Iterable[int]) -> list[Job]:
        return [job for job_id in ids if (job := self.reader.ledger.jobs.get(job_id))]

    def _explain(self, job: Job) -> tuple[str, str]:
        return "elsewhere", f"gpuce on {self.instance} has not handed it over yet"

    def _copy_if_changed(self) -> tempfile.TemporaryDirectory[str] | None:
        store = f"{self._folder}/store.db"
        if (stamp := snapshots.version(store)) == self._stamp:
            return None
        scratch = tempfile.TemporaryDirectory(dir=snapshots.scratch_folder(self._site.home))
        if snapshots.copy(store, scratch.name) is None:
            return None
        self._stamp = stamp
        return scratch

    def _open(self, scratch: tempfile.TemporaryDirectory[str]) -> None:
        database = Database(f"{scratch.name}/store.db", _fail)
        # Its local jobs are on another machine, and none of this one's business.
        database.write("DELETE FROM jobs WHERE target = 'local'")
        if self._copy is not None:
            self.reader.ledger.database.close()
            self._copy.cleanup()
        home = copy.copy(self._site.home)
        home.instance = self.instance
        self._copy, self.reader = scratch, JobReader(Ledger(database, home), self._site.home, self._explain)

    def _is_served(self) -> bool:
        with open(f"{self._folder}/lock", "r+") as lock:
            return not disk.try_lock(lock.fileno(), shared=True)

    def _catch_up(self) -> None:
        for job in list(self.reader.ledger.open.values()):
            path = files_of(job, self._site.home)
            if receipt := files.read_receipt(path, job.token):
                self.reader.ledger.finish(job, receipt)
            elif progress := checked(files.read_progress(path, job.token)):
                self.reader.ledger.note(job, progress)
                self.reader.ledger.move(job, State.RUNNING)
            elif files.is_asked_to_cancel(path) and files.void(path):
                self.reader.ledger.finish(job, {"cause": "cancelled", "message": ON_REQUEST})
            # Nobody is asking its scheduler.
            job.stale = job.open


def _fail(message: str) -> NoReturn:
    raise GpuceError(message)
