"""The calls that only read jobs, over one ledger: this daemon's, or a copy of a neighbour's."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from gpuce.api.calls import JobFilter, ListParams, WaitParams, job_filter
from gpuce.api.types import JobHistory, JobView, RecentJobs, WaitResult
from gpuce.daemon.access import Caller
from gpuce.daemon.selection import Selection
from gpuce.daemon.views import job_view, timestamp
from gpuce.home import Home
from gpuce.model.errors import NotFound, Refused
from gpuce.model.job import Job
from gpuce.model.states import FINAL, UNFINISHED, VERBS, State
from gpuce.model.units import parse_duration
from gpuce.shepherd import files
from gpuce.store.ledger import IS_UNFINISHED, Ledger
from gpuce.store.receipts import checked
from gpuce.system import owners
from gpuce.targets.orders import files_of

_LISTED = 200
_RECENT_SECONDS = 24 * 3600


class JobReader:
    """`explain` gives the reason code and the reason for a job that waits and has no open attempt."""

    def __init__(self, ledger: Ledger, home: Home, explain: Callable[[Job], tuple[str, str]]) -> None:
        self.ledger = ledger
        self._home = home
        self._explain = explain

    def select(
        self, caller: Caller, wanted: JobFilter, looking: bool = True, strict: bool = True
    ) -> Selection:
        try:
            age = None if wanted["older_than"] is None else parse_duration(wanted["older_than"])
        except ValueError as error:
            raise Refused(f"older_than: {error}") from None
        ended_before = None if age is None else time.time() - age
        return Selection(
            self.ledger,
            caller,
            looking,
            wanted["ids"],
            wanted["name"],
            wanted["states"],
            strict,
            ended_before,
        )

    def one(self, caller: Caller, word: str) -> Job:
        jobs = list(islice(self.select(caller, job_filter([word])).jobs(), 2))
        if len(jobs) > 1:
            raise Refused(f"{word} is several jobs; name one, or list them with `gpuce ls {word}`")
        return jobs[0]

    def has(self, caller: Caller, word: str) -> bool:
        try:
            self.select(caller, job_filter([word]))
        except NotFound:
            return False
        return True

    def recent(self, caller: Caller) -> RecentJobs:
        visible = self.select(caller, job_filter())
        shown = visible.first("state IN ('running', 'suspended') LIMIT ?", _LISTED)
        lately = "state = ? AND ended_at > ? ORDER BY ended_at DESC LIMIT ?"
        since = time.time() - _RECENT_SECONDS
        ended = [job for state in FINAL for job in visible.first(lately, state, since, _LISTED)]
        ended.sort(key=lambda job: job.ended_at or 0, reverse=True)
        for state in State.WAITING, State.HELD:
            room = max(_LISTED - len(shown) - min(len(ended), 20), 0)
            shown += visible.first("state = ? AND ended_at IS NULL ORDER BY id LIMIT ?", state, room)
        shown += ended[: _LISTED - len(shown)]
        others = visible.counts() - Counter(job.state for job in shown)
        return {"jobs": self._views(caller, sorted(shown, key=lambda job: job.id)), "others": others}

    def page(self, caller: Caller, params: ListParams, strict: bool) -> list[JobView]:
        jobs = self.select(caller, params, strict=strict).jobs(params["after"])
        return self._views(caller, list(islice(jobs, params["limit"])))

    async def show(self, caller: Caller, word: str) -> JobHistory:
        job = self.one(caller, word)
        path = files_of(job, self._home)
        progress = None
        with owners.on_behalf_of(job.submission.owner.uid), suppress(OSError):
            progress = (
                checked(await asyncio.to_thread(files.read_progress, path, job.token)) if job.open else None
            )
        receipts = self.ledger.receipts(job)
        if progress and job.open and receipts and path == files_of(job, self._home):
            receipts[-1] = {**receipts[-1], **progress}
        view = job_view(job, self._home, receipts)
        if job.state is State.WAITING and not job.open:
            view["reason_code"], view["reason"] = self._explain(job)
        events = [(job.submission.submitted_at, "submitted"), *self.ledger.events(job)]
        return {
            **caller.redacted(job, view),
            "events": [{"at": timestamp(at), "event": event} for at, event in events],
        }

    async def wait(self, caller: Caller, params: WaitParams) -> WaitResult:
        selection = self.select(caller, job_filter(params["ids"]), strict=params["strict"])
        pending = set(selection.ids(IS_UNFINISHED))
        all_ended = asyncio.Event()

        def note(job: Job) -> None:
            if job.state in FINAL:
                pending.discard(job.id)
                if not pending:
                    all_ended.set()

        if pending:
            self.ledger.listeners.append(note)
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(all_ended.wait(), params["timeout"])
            finally:
                self.ledger.listeners.remove(note)
        counts: Counter[str] = Counter()
        for state, count in selection.rows("state, count(*)", "GROUP BY state"):
            counts[state] += count
        done = not any(counts[state] for state in UNFINISHED)
        failures = self.select(caller, job_filter(params["ids"], states=sorted(VERBS["retry"])), strict=False)
        return {
            "done": done,
            "counts": counts,
            "failures": self._views(caller, list(islice(failures.jobs(), 10 * done))),
        }

    def _views(self, caller: Caller, jobs: list[Job]) -> list[JobView]:
        views = []
        # The ready jobs of a submission all wait for the same reason.
        reasons: dict[int, tuple[str, str]] = {}
        for job in jobs:
            view = job_view(job, self._home, self.ledger.receipts(job) if job.attempts else [])
            if job.state is State.WAITING and not job.open:
                if job.submission.id not in reasons:
                    reasons[job.submission.id] = self._explain(job)
                view["reason_code"], view["reason"] = reasons[job.submission.id]
            views.append(caller.redacted(job, view))
        return views
