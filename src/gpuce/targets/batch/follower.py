"""Following the jobs that a scheduler has, with one status call an interval for all of them.

Shepherds leave a note when they start and end. A receipt prompts a status call, and the attempt is over
once the scheduler agrees or has forgotten the job.
"""

from __future__ import annotations

import asyncio
import glob
import logging
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from gpuce.model.attempt import Receipt
from gpuce.model.errors import GpuceError
from gpuce.model.job import Job
from gpuce.model.states import State
from gpuce.shepherd import files
from gpuce.store.receipts import checked
from gpuce.targets.batch.cluster import Cluster, Session
from gpuce.targets.batch.endings import REQUEUED, Evidence, ending
from gpuce.targets.batch.scheduler import Status, Tracked
from gpuce.targets.orders import files_of, order_for

log = logging.getLogger(__name__)

_GLANCE_SECONDS = 0.2
# However many receipts arrive, the scheduler is not asked more often than this.
_LEAST_GAP = 1.0
_MAX_INTERVALS = 12
# How long a job that is back in the queue gets for its receipt to appear.
_RECEIPT_SECONDS = 3.0
# How long after its grace a shepherd has to finish a cancel before the scheduler is told to.
_CANCEL_MARGIN = 5.0


@dataclass
class _Watch:
    """What is remembered of an attempt between polls. None of it need survive the daemon."""

    token: str
    started: bool = False
    has_receipt: bool = False
    # The scheduler itself has listed it as running, and since when it has listed it as queued again.
    listed_running: bool = False
    requeued_at: float = inf
    # Since when it has been over, as far as the scheduler knows, with no sign of life.
    over_since: float = inf
    last_seconds: float | None = None
    controlled_at: float = -inf
    cancel_at: float | None = None


class Follower:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._ledger = cluster.site.ledger
        self._home = cluster.site.home
        self._watches: dict[int, _Watch] = {}
        self._polled_at = -inf
        self._gap = 0.0
        self._failing = False

    def hurry(self) -> None:
        """Something is about to change, so the next status call should come soon."""
        if not self._failing:
            self._gap = min(self._gap, _LEAST_GAP)

    def expect_news(self) -> None:
        """Ends the back-off."""
        if not self._failing:
            self._gap = min(self._gap, self._cluster.settings.poll_interval)

    def controlled(self, jobs: Sequence[Job]) -> None:
        """A status call that is under way may not know of what was just done to these."""
        for job in jobs:
            self._watch(job).controlled_at = time.monotonic()
        self.hurry()

    async def refresh(self) -> None:
        """For a person who asks why: waits a little for a status that is not old."""
        polled_at = self._polled_at
        if self._jobs() and time.monotonic() - polled_at > self._cluster.settings.poll_interval:
            self.hurry()
            for _ in range(30):
                await asyncio.sleep(0.1)
                if self._polled_at != polled_at:
                    break

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_GLANCE_SECONDS)
            if jobs := self._jobs():
                with suppress(GpuceError):
                    await self._read_inbox()
                await self._cancel(jobs)
                if time.monotonic() >= self._polled_at + self._gap:
                    await self._poll()

    def _jobs(self) -> list[Job]:
        return [job for job in self._cluster.site.open_jobs(self._cluster.name) if job.native_id is not None]

    def _watch(self, job: Job) -> _Watch:
        if job.id not in self._watches or self._watches[job.id].token != job.token:
            self._watches[job.id] = _Watch(job.token)
        return self._watches[job.id]

    async def _read_inbox(self) -> None:
        for note in await self._cluster.call(_empty_inbox, self._cluster.inbox):
            job_id, _, event = note.partition(".")
            job = self._ledger.open.get(int(job_id)) if job_id.isascii() and job_id.isdecimal() else None
            if job is not None and job.native_id is not None:
                watch = self._watch(job)
                if event == "ended":
                    watch.has_receipt = True
                    self.hurry()
                elif job.state is State.WAITING:
                    progress = await self._cluster.call_for(
                        job, files.read_progress, files_of(job, self._home), job.token
                    )
                    if progress and job.open and job.token == watch.token:
                        self._started(job, progress)

    def _started(self, job: Job, progress: Receipt) -> None:
        self._watch(job).started = True
        self._ledger.note(job, progress)
        if job.state in (State.WAITING, State.HELD):
            self._ledger.move(job, State.RUNNING)

    async def _cancel(self, jobs: list[Job]) -> None:
        """A running shepherd is asked first, since it keeps to the job's grace and schedulers do not."""
        due = []
        for job in jobs:
            if job.open and job.cancelling:
                watch = self._watch(job)
                if watch.cancel_at is None:
                    watch.cancel_at = 0
                    with suppress(GpuceError):
                        if job.state is not State.SUSPENDED and await self._cluster.call_for(
                            job, self._ask_to_stop, job
                        ):
                            watch.cancel_at = time.monotonic() + job.spec.grace + _CANCEL_MARGIN
                if time.monotonic() >= watch.cancel_at and job.native_id:
                    # Repeated for as long as the job is there, in case the request was lost.
                    watch.cancel_at = time.monotonic() + 6 * self._cluster.settings.poll_interval
                    due.append(job)
        for group in by_cluster(due):
            try:
                await self._cluster.call_for(group[0], self.control, "cancel", group)
            except GpuceError as error:
                log.warning("cannot cancel on %s yet: %s", self._cluster.name, error)
            self.hurry()

    def _ask_to_stop(self, job: Job) -> bool:
        """Returns whether there is a shepherd to hear it."""
        path = files_of(job, self._home)
        if not job.submission.terms["shepherd_in_sight"] or files.void(path):
            return False
        files.ask_to_cancel(path)
        return True

    def control(self, verb: str, jobs: Sequence[Job]) -> None:
        scheduler, shell = self._cluster.session_of(jobs[-1].submission)
        ids = [job.native_id for job in jobs if job.native_id]
        for first in range(0, len(ids), 500):
            scheduler.control(shell, verb, ids[first : first + 500])

    async def _poll(self) -> None:
        asked_at = time.monotonic()
        changed = unsettled = copying_logs = self._failing = False
        for jobs in by_cluster(self._jobs()):
            watches = [self._watch(job) for job in jobs]
            try:
                session = await self._cluster.call_for(jobs[0], self._cluster.session_of, jobs[-1].submission)
                gathered = await self._cluster.call_for(jobs[0], self._gather, session, jobs, watches)
            except GpuceError as error:
                log.warning("no status from %s: %s", self._cluster.name, error)
                self._failing = True
                for job in jobs:
                    job.stale = job.open
                continue
            ended = []
            for job, watch, evidence in zip(jobs, watches, gathered, strict=True):
                before = job.state, job.reason, job.native_id
                if job.open and job.token == watch.token and self._apply(job, watch, evidence, asked_at):
                    ended.append((before[2] or "", evidence.status))
                changed = changed or (job.state, job.reason) != before[:2]
                copying_logs = copying_logs or (
                    watch.started and not job.submission.terms["shepherd_in_sight"]
                )
                unsettled = unsettled or (
                    job.open and (watch.has_receipt or watch.over_since < inf or job.cancelling)
                )
            if ended:
                await self._ledger.database.durable()
                with suppress(GpuceError):
                    await self._cluster.call_for(jobs[0], _clear_away, session, ended)
        self._polled_at = time.monotonic()
        interval = self._cluster.settings.poll_interval
        if unsettled and not self._failing:
            self._gap = min(max(self._gap * 1.5, _LEAST_GAP) if not changed else _LEAST_GAP, interval)
        elif changed or copying_logs:
            self._gap = interval
        else:
            self._gap = min(max(self._gap * 1.5, interval), _MAX_INTERVALS * interval)

    def _gather(self, session: Session, jobs: list[Job], watches: list[_Watch]) -> list[Evidence]:
        scheduler, shell = session
        had_receipt = [watch.has_receipt for watch in watches]
        ids = [job.native_id for job in jobs if job.native_id]
        statuses = scheduler.status(shell, ids) if ids else {}
        unlisted = [job for job in jobs if job.native_id and job.native_id not in statuses]
        if not scheduler.history_overrules_exits:
            unlisted = [job for job in unlisted if not self._exited_by_itself(job)]
        if absent := [job.native_id for job in unlisted if job.native_id]:
            # Many sites keep no accounting that users may read.
            with suppress(GpuceError):
                statuses = {**scheduler.history(shell, absent), **statuses}
        if not jobs[0].submission.terms["shepherd_in_sight"]:
            # The files of a job that the scheduler has forgotten may have come back all the same.
            known = [(job, statuses.get(job.native_id or "", Status("unknown"))) for job in jobs]
            scheduler.collect(shell, [self._tracked(job, status) for job, status in known])
        return [
            self._evidence(job, statuses.get(job.native_id or ""), watch, came_first)
            for job, watch, came_first in zip(jobs, watches, had_receipt, strict=True)
        ]

    def _exited_by_itself(self, job: Job) -> bool:
        receipt = checked(files.read_receipt(files_of(job, self._home), job.token)) or {}
        return receipt.get("exit_code") is not None and not receipt.get("cause")

    def _tracked(self, job: Job, status: Status) -> Tracked:
        order = order_for(job, self._home, self._cluster.site.settings)
        return Tracked(
            job.native_id or "", self._cluster.batch_folder(job), job.handle["task"], order, status
        )

    def _evidence(self, job: Job, status: Status | None, watch: _Watch, had_receipt: bool) -> Evidence:
        """Files are read only for the few jobs that they can say something new about."""
        evidence = Evidence(status=status, receipt_came_first=had_receipt)
        over = status is None or status.state == "ended"
        queued = status is not None and status.state in ("waiting", "held")
        if over or had_receipt or watch.started == queued:
            path = files_of(job, self._home)
            progress = files.read_progress(path, job.token)
            evidence.receipt = checked(files.read_receipt(path, job.token) or progress) or {}
            if over and not evidence.receipt:
                evidence.log = _tail(
                    f"{glob.escape(self._cluster.batch_folder(job))}/log.{job.handle['task']}"
                )
                if job.submission.terms["shepherd_in_sight"]:
                    # Once it is given up, it must not start after all.
                    giving_up = evidence.log or status is not None or self._patience_spent(watch)
                    evidence.untaken = files.void(path) if giving_up else files.taker(path) is None
        return evidence

    def _patience_spent(self, watch: _Watch) -> bool:
        return bool(time.monotonic() - watch.over_since > self._cluster.settings.patience)

    def _apply(self, job: Job, watch: _Watch, evidence: Evidence, asked_at: float) -> bool:
        """Returns whether the attempt has ended."""
        status, terms = evidence.status, job.submission.terms
        queued = status is not None and status.state in ("waiting", "held")
        if queued and job.state is State.RUNNING and not terms["runs_shepherd"]:
            # No shepherd would keep it from running a second time.
            status = evidence.status = REQUEUED
        elif queued and watch.listed_running and watch.started:
            # A shepherd that was killed outright leaves no receipt to show that its run is over.
            watch.requeued_at = min(watch.requeued_at, asked_at)
            if asked_at - watch.requeued_at > _RECEIPT_SECONDS:
                evidence.receipt = evidence.receipt or self._ledger.receipts(job)[-1]
                status = evidence.status = replace(REQUEUED, parked=True)
        elif status is not None and status.state in ("running", "suspended"):
            watch.listed_running, watch.requeued_at = True, inf
        over = status is None or status.state == "ended"
        watch.has_receipt = watch.has_receipt or "ended_at" in evidence.receipt
        if not over or evidence.receipt.get("seconds") != watch.last_seconds:
            watch.over_since, watch.last_seconds = inf, evidence.receipt.get("seconds")
        spent = time.monotonic() - watch.over_since > self._cluster.settings.patience + (
            time.monotonic() - asked_at
        )
        if over:
            watch.over_since = min(watch.over_since, asked_at)
            evidence.receipt = evidence.receipt or self._ledger.receipts(job)[-1]
        gpus = None if terms["runs_shepherd"] else job.spec.gpus
        if (receipt := ending(evidence, self._cluster.name, gpus, job.cancelling, spent)) is not None:
            if receipt.get("started_at") and receipt.get("seconds") is None:
                receipt["seconds"] = max(time.time() - (receipt["started_at"] or 0), 0)
            del self._watches[job.id]
            self._ledger.finish(job, receipt)
            return True

        job.stale = status is None or status.state == "unknown"
        if evidence.receipt and not watch.started and not watch.has_receipt:
            self._started(job, evidence.receipt)
        if status is None or status.state in ("ended", "unknown") or watch.controlled_at > asked_at:
            return False
        state = State(status.state)
        if state is State.RUNNING and not watch.started and not terms["shepherd_in_sight"]:
            started_at = status.started_at or time.time()
            self._started(
                job, {"node": status.node, "started_at": started_at, "devices": [{}] * job.spec.gpus}
            )
        if state in (State.RUNNING, State.SUSPENDED):
            self._ledger.move(job, state)
        elif not watch.started:
            code = "held" if state is State.HELD else "queued"
            self._ledger.move(
                job,
                state,
                f"{code} on {self._cluster.name}" + (f": {status.reason}" if status.reason else ""),
                code,
            )
        return False


def by_cluster(jobs: Sequence[Job]) -> list[list[Job]]:
    groups: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        groups[job.submission.terms["cluster"]].append(job)
    return list(groups.values())


def _clear_away(session: Session, ended: list[tuple[str, Status | None]]) -> None:
    scheduler, shell = session
    if parked := [name for name, status in ended if status and (status.parked or status.state != "ended")]:
        scheduler.control(shell, "cancel", parked)
    scheduler.forget(shell, [name for name, _ in ended if name])


def _empty_inbox(inbox: str) -> list[str]:
    notes = os.listdir(inbox)
    for note in notes:
        with suppress(IsADirectoryError):
            os.unlink(f"{inbox}/{note}")
    return notes


def _tail(pattern: str) -> str:
    text = ""
    for path in filter(os.path.isfile, sorted(glob.glob(pattern) + glob.glob(pattern + ".*"))):
        with open(path, errors="replace") as file:
            text += file.read(1 << 16)
    return "; ".join(text.strip().splitlines()[-3:])[-600:]
