"""Reading jobs from one store: this daemon's, or a copy of another host's."""

from __future__ import annotations

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from itertools import chain, repeat
from typing import NamedTuple

from gpuce.api.types import JobHistory, JobView
from gpuce.daemon.access import Caller
from gpuce.daemon.selection import whose_jobs
from gpuce.daemon.views import job_view, timestamp
from gpuce.home import Home
from gpuce.model.attempt import DeviceUse, Receipt
from gpuce.model.job import StoredJob, Wait
from gpuce.model.receipts import checked, within_holdings
from gpuce.model.states import FINAL, State
from gpuce.shepherd import files
from gpuce.store.dependencies import Waiter
from gpuce.store.store import Store
from gpuce.system import owners
from gpuce.system.slices import in_slices
from gpuce.targets.jobfiles import files_of

LISTED = 200
_RECENT_SECONDS = 24 * 3600
_PROGRESS_SECONDS = 2
_READ_AT_ONCE = 2


class Recent(NamedTuple):
    """Outlines of up to `LISTED` of each kind, and how many jobs there are in all."""

    unfinished: list[StoredJob]
    ended: list[StoredJob]
    counts: Counter[State]


class JobReader:
    """`host` names the queue. `explain` says why a job waits, if it has no reason stored."""

    def __init__(
        self, store: Store, home: Home, host: str, explain: Callable[[StoredJob], Wait | None]
    ) -> None:
        self.store = store
        self.host = host
        self._home = home
        self._explain = explain
        # For each owner, since parsing what they wrote slows the loop.
        self._reading: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_READ_AT_ONCE))

    async def recent(self, caller: Caller) -> Recent:
        whose, jobs, since = whose_jobs(caller, looking=True), self.store.jobs, time.time() - _RECENT_SECONDS
        recent = Recent([], [], self.store.tallies.total(whose))
        for state in recent.counts:
            ended = state in FINAL
            pages = jobs.latest(state, whose, since, LISTED) if ended else jobs.oldest(state, whose, LISTED)
            async for page in in_slices(pages):
                (recent.ended if ended else recent.unfinished).extend(page)
        return recent

    def as_seen_by(self, caller: Caller, outline: StoredJob) -> StoredJob | None:
        """The whole job for those who may see it. None if it has been purged meanwhile."""
        return self.store.jobs.get(outline.id) if _may_see(caller, outline) else outline

    async def show(self, caller: Caller, job: StoredJob) -> JobHistory:
        token = job.token
        progress = await self._progress(job) if job.life is not None and _may_see(caller, job) else None
        events = [(job.submission.submitted_at, "submitted"), *self.store.history.events(job)]
        receipts = await self._receipts(caller, job)
        if progress and job.life is not None and receipts and token == job.token:
            # Its owner wrote it, so on a shared queue it only adds readings to what the daemon knows.
            receipts[-1] = (
                _with_readings(receipts[-1], progress) if self._home.system else receipts[-1] | progress
            )
        return {
            **self._view(caller, job, receipts, self._explain(job)),
            "events": [{"at": timestamp(at), "event": event} for at, event in events],
        }

    async def views(self, caller: Caller, outlines: Iterable[StoredJob]) -> AsyncIterator[JobView]:
        """Each is made only when it is asked for."""
        waits: dict[object, Wait | None] = {}
        async for outline in in_slices(outlines):
            if (job := self.as_seen_by(caller, outline)) is None:
                continue
            receipts = await self._receipts(caller, job) if job.attempts else []
            wait = None
            if job.state is State.WAITING and job.life is None:
                if (alike := self._alike_in_waiting(job)) not in waits:
                    waits[alike] = self._explain(job)
                wait = waits[alike]
            yield self._view(caller, job, receipts, wait)

    def _alike_in_waiting(self, job: StoredJob) -> object:
        """The same for jobs that wait for the same reason."""
        if job.due_at or (job.blocked and self.store.dependencies.waits(Waiter(job.submission.id, job.id))):
            return job.id
        return job.submission.id, job.submission.revision, job.blocked

    def _view(self, caller: Caller, job: StoredJob, receipts: list[Receipt], wait: Wait | None) -> JobView:
        shown = job if _may_see(caller, job) else self.store.jobs.outline(job)
        view = job_view(shown, self._home, receipts, self._host_shown)
        if wait:
            view["reason_code"], view["reason"] = wait
        return caller.redacted(job, view)

    async def _receipts(self, caller: Caller, job: StoredJob) -> list[Receipt]:
        """Others are shown only where and when the latest attempt ran."""
        if job.attempts > 1 and _may_see(caller, job):
            return [receipt async for receipt in in_slices(self.store.history.each_receipt(job))]
        return [] if (last := self.store.history.last_receipt(job)) is None else [last]

    async def _progress(self, job: StoredJob) -> Receipt | None:
        """It is read as the job's owner, whose files and threads may hang. The job is then shown without it."""
        path, token, uid = files_of(job, self._home), job.token, job.submission.owner.uid
        with owners.on_behalf_of(uid), suppress(OSError):  # A time-out is one too.
            async with asyncio.timeout(_PROGRESS_SECONDS if self._home.system else None), self._reading[uid]:
                return await asyncio.to_thread(lambda: checked(files.read_progress(path, token)))
        return None

    @property
    def _host_shown(self) -> str | None:
        return None if self.host == self._home.instance else self.host


def _with_readings(known: Receipt, progress: Receipt) -> Receipt:
    if (started_at := known.get("started_at")) is None:
        return known
    merged = known | progress
    merged |= {
        "started_at": started_at,
        "ended_at": None,
        "seconds": time.time() - started_at,
        "node": known.get("node"),
    }
    if devices := known.get("devices"):
        merged["devices"] = [
            held | read | {"index": held.get("index"), "uuid": held.get("uuid"), "model": held.get("model")}
            for held, read in zip(
                devices, chain(progress.get("devices", []), repeat(DeviceUse())), strict=False
            )
        ]
    return within_holdings(merged)


def _may_see(caller: Caller, job: StoredJob) -> bool:
    return caller.admin or caller.owns(job)
