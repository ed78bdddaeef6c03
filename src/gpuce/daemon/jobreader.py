"""Reading jobs from one store: this daemon's, or a copy of another host's."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import partial
from itertools import chain, repeat
from typing import NamedTuple

from gpuce.api.types import AttemptView, JobHistory, JobView
from gpuce.daemon.access import Caller
from gpuce.daemon.failures.logfiles import ATTEMPTS_SHOWN, Testimony, log_starts, testimony
from gpuce.daemon.ownersfiles import OwnersFiles
from gpuce.daemon.selection import whose_jobs
from gpuce.daemon.views import attempt_view, job_view, timestamp
from gpuce.home import Home
from gpuce.model.attempt import DeviceUse, Receipt
from gpuce.model.job import StoredJob, Wait
from gpuce.model.receipts import checked, within_holdings
from gpuce.model.states import FINAL, State
from gpuce.shepherd import files
from gpuce.shepherd.files import LogStart
from gpuce.store.dependencies import Waiter
from gpuce.store.store import Store
from gpuce.system.ownertasks import PATIENCE_SECONDS
from gpuce.system.slices import in_slices
from gpuce.targets.described import options_of
from gpuce.targets.jobfiles import files_of

LISTED = 200
_RECENT_SECONDS = 24 * 3600
_PROGRESS_SECONDS = 2
# Of so many jobs, the logs are read in one go.
_READ_TOGETHER = 20
WITH_A_TAIL = State.FAILED, State.LOST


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
        self.files = OwnersFiles()

    async def recent(self, caller: Caller) -> Recent:
        whose, jobs, since = whose_jobs(caller, looking=True), self.store.jobs, time.time() - _RECENT_SECONDS
        recent = Recent([], [], self.store.tallies.total(whose))
        for state in recent.counts:
            ended = state in FINAL
            pages = jobs.latest(state, whose, since, LISTED) if ended else jobs.oldest(state, whose, LISTED)
            async for page in in_slices(pages):
                (recent.ended if ended else recent.unfinished).extend(page)
        return recent

    def latest(self, caller: Caller) -> int | None:
        """The id of the caller's own."""
        first = self.store.tallies.last_submission(whose_jobs(caller, looking=False))
        return first and self.store.jobs.last_id(below=self.store.submissions.outline(first).ids.stop)

    def as_seen_by(self, caller: Caller, outline: StoredJob) -> StoredJob | None:
        """The whole job for those who may see it. None if it has been purged meanwhile."""
        return self.store.jobs.get(outline.id) if caller.may_see(outline) else outline

    async def show(self, caller: Caller, job: StoredJob) -> JobHistory:
        token = job.token
        progress = await self.progress(job) if job.life is not None and caller.may_see(job) else None
        starts = await self._log_starts(caller, job)
        tail = (await self.tails(caller, [job]))[job.id]
        events = [(job.submission.submitted_at, "submitted"), *self.store.history.events(job)]
        receipts = await self._receipts(caller, job)
        if progress and job.life is not None and receipts and token == job.token:
            # Its owner wrote it, so on a shared queue it only adds readings to what the daemon knows.
            receipts[-1] = (
                _with_readings(receipts[-1], progress) if self._home.system else receipts[-1] | progress
            )
        is_open = caller.may_see(job)
        return {
            **self._view(caller, job, receipts, self._explain(job)),
            "log_tail": tail if token == job.token and job.state in WITH_A_TAIL else None,
            "events": [{"at": timestamp(at), "event": event} for at, event in events],
            "attempt_history": _attempts(job, receipts, starts) if is_open else [],
            "options": options_of(job.submission) if is_open else {},
            "sandbox": is_open and job.spec.sandbox is not None,
            "folder_on_host": receipts[-1].get("folder") if is_open and receipts else None,
        }

    async def views_with_tails(self, caller: Caller, outlines: Sequence[StoredJob]) -> list[JobView]:
        """For a few jobs."""
        tails = await self.tails(
            caller, list(filter(None, (self.as_seen_by(caller, one) for one in outlines)))
        )
        return [{**view, "log_tail": tails.get(view["id"])} async for view in self.views(caller, outlines)]

    async def tails(self, caller: Caller, jobs: Sequence[StoredJob]) -> dict[int, str | None]:
        found = await self.testimonies(caller, [job for job in jobs if job.state in WITH_A_TAIL])
        return {job.id: found[job.id].words.tail if job.id in found else None for job in jobs}

    async def testimonies(self, caller: Caller, jobs: Iterable[StoredJob]) -> dict[int, Testimony]:
        """What each one's latest attempt said last, as far as the caller may know and its logs can be read."""
        by_owner: dict[int, list[StoredJob]] = {}
        async for job in in_slices(jobs):
            if caller.may_see(job) and (self.store.history.last_receipt(job) or {}).get("started_at"):
                by_owner.setdefault(job.submission.owner.uid, []).append(job)

        def read(some: list[StoredJob]) -> dict[int, Testimony]:
            # Subjects may share an account, so for them the account's rights are not enough.
            within = self._home.job_folder if caller.principal.subject is not None else lambda job_id: None
            return {job.id: said for job in some if (said := testimony(job, self._home, within(job.id)))}

        found: dict[int, Testimony] = {}
        for uid, own in by_owner.items():
            for first in range(0, len(own), _READ_TOGETHER):
                work = partial(read, own[first : first + _READ_TOGETHER])
                if (some := await self.files.read(uid, work, _patience(caller, own[0]))) is None:
                    break  # The rest would hang too.
                found |= some
        return found

    async def _log_starts(self, caller: Caller, job: StoredJob) -> dict[int, LogStart]:
        if not caller.may_see(job) or not (job.attempts > 1 or job.spec.stdout or job.spec.stderr):
            return {1: LogStart(1, 0, 0)}
        work = partial(log_starts, job, self._home)
        return await self.files.read(job.submission.owner.uid, work, _patience(caller, job)) or {}

    async def views(self, caller: Caller, outlines: Iterable[StoredJob]) -> AsyncIterator[JobView]:
        """Each is made only when it is asked for."""
        waits: dict[object, Wait | None] = {}
        async for outline in in_slices(outlines):
            if (job := self.as_seen_by(caller, outline)) is None:
                continue
            receipts = await self._receipts(caller, job) if job.attempts else []
            wait = None
            if job.waits_here:
                if (alike := self._alike_in_waiting(job)) not in waits:
                    waits[alike] = self._explain(job)
                wait = waits[alike]
            yield self._view(caller, job, receipts, wait)

    def reason_of(self, caller: Caller, job: StoredJob) -> tuple[str | None, str | None]:
        """With its code first."""
        view = self._view(caller, job, [], self._explain(job))
        return view["reason_code"], view["reason"]

    def _alike_in_waiting(self, job: StoredJob) -> object:
        """The same for jobs that wait for the same reason."""
        if job.due_at or (job.blocked and self.store.dependencies.waits(Waiter(job.submission.id, job.id))):
            return job.id
        return job.submission.id, job.submission.revision, job.blocked, job.life is None

    def _view(self, caller: Caller, job: StoredJob, receipts: list[Receipt], wait: Wait | None) -> JobView:
        shown = job if caller.may_see(job) else self.store.jobs.outline(job)
        view = job_view(shown, self._home, receipts, self._host_shown)
        if wait:
            view["reason_code"], view["reason"] = wait
        return caller.redacted(job, view)

    async def _receipts(self, caller: Caller, job: StoredJob) -> list[Receipt]:
        """Others are shown only where and when the latest attempt ran."""
        if job.attempts > 1 and caller.may_see(job):
            return [receipt async for receipt in in_slices(self.store.history.each_receipt(job))]
        return [] if (last := self.store.history.last_receipt(job)) is None else [last]

    async def progress(self, job: StoredJob) -> Receipt | None:
        """It is read as the job's owner, whose files and threads may hang. The job is then shown without it."""
        path, token, uid = files_of(job, self._home), job.token, job.submission.owner.uid
        seconds = _PROGRESS_SECONDS if self._home.system else PATIENCE_SECONDS
        return await self.files.read(uid, lambda: checked(files.read_progress(path, token)), seconds)

    @property
    def _host_shown(self) -> str | None:
        return None if self.host == self._home.instance else self.host


def _attempts(job: StoredJob, receipts: list[Receipt], starts: dict[int, LogStart]) -> list[AttemptView]:
    """A store that was mended may lack the earlier receipts, so they are numbered from the last."""
    shown = receipts[-ATTEMPTS_SHOWN:]
    numbered = enumerate(shown, job.attempts - len(shown) + 1)
    return [attempt_view(job, number, receipt, starts.get(number)) for number, receipt in numbered]


def _patience(caller: Caller, job: StoredJob) -> float:
    """Only their owner waits long for files that hang."""
    return PATIENCE_SECONDS if caller.owns(job) else _PROGRESS_SECONDS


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
