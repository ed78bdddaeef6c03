"""Reading jobs from one store: this daemon's, or a copy of another host's."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gpuce.api.types import JobHistory, JobView
from gpuce.daemon.access import Caller
from gpuce.daemon.selection import whose_jobs
from gpuce.daemon.views import job_view, timestamp
from gpuce.home import Home
from gpuce.model.job import StoredJob, Wait
from gpuce.model.receipts import checked
from gpuce.model.states import FINAL, State
from gpuce.shepherd import files
from gpuce.store.store import Store
from gpuce.system import owners
from gpuce.system.slices import in_slices
from gpuce.targets.jobfiles import files_of

LISTED = 200
_RECENT_SECONDS = 24 * 3600


class Recent(NamedTuple):
    """Up to `LISTED` of each kind, and how many jobs there are in all."""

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

    async def recent(self, caller: Caller) -> Recent:
        whose, jobs, since = whose_jobs(caller, looking=True), self.store.jobs, time.time() - _RECENT_SECONDS
        recent = Recent([], [], self.store.tallies.total(whose))
        async for state in in_slices(recent.counts):
            if state in FINAL:
                recent.ended.extend(jobs.latest(state, whose, since, LISTED))
            else:
                recent.unfinished.extend(jobs.oldest(state, whose, LISTED))
        return recent

    async def show(self, caller: Caller, job: StoredJob) -> JobHistory:
        token, progress = job.token, None
        if job.life is not None:
            with owners.on_behalf_of(job.submission.owner.uid), suppress(OSError):
                progress = checked(
                    await asyncio.to_thread(files.read_progress, files_of(job, self._home), token)
                )
        receipts = self.store.history.receipts(job)
        if progress and job.life is not None and receipts and token == job.token:
            receipts[-1] = {**receipts[-1], **progress}
        view = job_view(job, self._home, receipts, self._host_shown)
        if wait := self._explain(job):
            view["reason_code"], view["reason"] = wait
        events = [(job.submission.submitted_at, "submitted"), *self.store.history.events(job)]
        return {
            **caller.redacted(job, view),
            "events": [{"at": timestamp(at), "event": event} for at, event in events],
        }

    async def views(self, caller: Caller, jobs: list[StoredJob]) -> list[JobView]:
        views = []
        # The jobs of a submission that wait with no attempt all do so for the same reason.
        waits: dict[int, Wait | None] = {}
        async for job in in_slices(jobs):
            view = job_view(
                job, self._home, self.store.history.receipts(job) if job.attempts else [], self._host_shown
            )
            if job.state is State.WAITING and job.life is None:
                if job.submission.id not in waits:
                    waits[job.submission.id] = self._explain(job)
                if wait := waits[job.submission.id]:
                    view["reason_code"], view["reason"] = wait
            views.append(caller.redacted(job, view))
        return views

    @property
    def _host_shown(self) -> str | None:
        return None if self.host == self._home.instance else self.host
