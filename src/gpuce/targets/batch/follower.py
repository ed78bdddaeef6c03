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
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from gpuce.model.attempt import Receipt
from gpuce.model.errors import GpuceError
from gpuce.model.life import (
    Ended,
    Held,
    InTouch,
    Missing,
    OutOfTouch,
    Phase,
    Queued,
    Running,
    Started,
    Suspended,
)
from gpuce.model.receipts import checked
from gpuce.model.states import State
from gpuce.shepherd import files
from gpuce.system.slices import in_slices
from gpuce.targets.batch.attempts import BatchHandle, ScheduledAttempt, by_cluster, terms_of
from gpuce.targets.batch.cluster import Cluster, Session
from gpuce.targets.batch.endings import REQUEUED, Evidence, ending
from gpuce.targets.batch.scheduler import Status, Tracked
from gpuce.targets.orders import order_for
from gpuce.targets.target import Target

log = logging.getLogger(__name__)

_GLANCE_SECONDS = 0.2
# However many receipts arrive, the scheduler is not asked more often than this.
_LEAST_GAP = 1.0
_MAX_INTERVALS = 12
# How long a job that is back in the queue gets for its receipt to appear.
_RECEIPT_SECONDS = 3.0


@dataclass
class _Watch:
    """What is remembered of an attempt between polls. None of it need survive the daemon."""

    has_receipt: bool = False
    # The scheduler itself has listed it as running, and since when it has listed it as queued again.
    listed_running: bool = False
    requeued_at: float = inf
    last_seconds: float | None = None
    controlled_at: float = -inf


class _Question(NamedTuple):
    """How an attempt stood before its scheduler was asked about it."""

    attempt: ScheduledAttempt
    native_id: str
    started: bool
    has_receipt: bool
    given_up: bool


class _Over(NamedTuple):
    question: _Question
    status: Status | None
    receipt: Receipt


class Follower:
    def __init__(self, target: Target[BatchHandle], cluster: Cluster) -> None:
        self._target, self._cluster = target, cluster
        self._watches: WeakKeyDictionary[ScheduledAttempt, _Watch] = WeakKeyDictionary()
        # The attempts to stop, and whether by force.
        self._to_stop: dict[ScheduledAttempt, bool] = {}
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

    def controlled(self, attempts: Sequence[ScheduledAttempt]) -> None:
        """A status call that is under way may not know of what was just done to these."""
        for attempt in attempts:
            self._watch(attempt).controlled_at = time.monotonic()
        self.hurry()

    def stop(self, attempt: ScheduledAttempt, force: bool) -> None:
        if attempt.job.native_id is not None:
            self._to_stop[attempt] = force

    async def refresh(self) -> None:
        """For a person who asks why: waits a little for a status that is not old."""
        polled_at = self._polled_at
        if self._accepted() and time.monotonic() - polled_at > self._cluster.settings.poll_interval:
            self.hurry()
            for _ in range(30):
                await asyncio.sleep(0.1)
                if self._polled_at != polled_at:
                    break

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_GLANCE_SECONDS)
            if self._target.attempts:
                with suppress(GpuceError):
                    await self._read_inbox()
                await self._stop_those_due()
                if time.monotonic() >= self._polled_at + self._gap and self._accepted():
                    await self._poll()

    def control(self, verb: str, attempts: Sequence[ScheduledAttempt]) -> None:
        """It blocks."""
        scheduler, shell = self._cluster.session_of(attempts[-1].job.submission)
        ids = [attempt.job.native_id for attempt in attempts if attempt.job.native_id]
        for first in range(0, len(ids), 500):
            scheduler.control(shell, verb, ids[first : first + 500])

    def _accepted(self) -> list[ScheduledAttempt]:
        return [attempt for attempt in self._target.attempts.values() if attempt.job.native_id is not None]

    def _watch(self, attempt: ScheduledAttempt) -> _Watch:
        return self._watches.setdefault(attempt, _Watch())

    async def _read_inbox(self) -> None:
        for note in await self._cluster.call(_empty_inbox, self._cluster.inbox):
            job_id, _, event = note.partition(".")
            attempt = (
                self._target.attempts.get(int(job_id)) if job_id.isascii() and job_id.isdecimal() else None
            )
            if attempt is None or attempt.job.native_id is None:
                continue
            if event == "ended":
                self._watch(attempt).has_receipt = True
                self.hurry()
            elif not _has_started(attempt) and (
                progress := await self._cluster.call_for(
                    attempt.job, files.read_progress, attempt.files, attempt.token
                )
            ):
                attempt.report(Started(progress))

    async def _stop_those_due(self) -> None:
        due, self._to_stop = self._to_stop, {}
        for group in by_cluster(attempt for attempt in due if attempt.life is not None):
            try:
                await self._cluster.call_for(
                    group[0].job, self._stop, {attempt: due[attempt] for attempt in group}
                )
            except GpuceError as error:
                log.warning("cannot cancel on %s yet: %s", self._cluster.name, error)
            self.hurry()

    def _stop(self, attempts: Mapping[ScheduledAttempt, bool]) -> None:
        """A running shepherd is asked first, since it keeps to the job's grace and schedulers do not."""
        if unheard := [attempt for attempt, force in attempts.items() if force or not _ask_to_stop(attempt)]:
            self.control("cancel", unheard)

    async def _poll(self) -> None:
        asked_at = time.monotonic()
        changed = unsettled = copying_logs = self._failing = False
        for attempts in by_cluster(self._accepted()):
            first, questions = attempts[0].job, [self._question(attempt) for attempt in attempts]
            try:
                session = await self._cluster.call_for(
                    first, self._cluster.session_of, attempts[-1].job.submission
                )
                gathered = await self._cluster.call_for(first, self._gather, session, questions)
            except GpuceError as error:
                log.warning("no status from %s: %s", self._cluster.name, error)
                self._failing = True
                async for attempt in in_slices(attempts):
                    attempt.report(OutOfTouch())
                continue
            over = []
            async for question, evidence in in_slices(zip(questions, gathered, strict=True)):
                attempt, job = question.attempt, question.attempt.job
                before = job.state, job.reason
                if (receipt := self._interpret(question, evidence, asked_at)) is not None:
                    over.append(_Over(question, evidence.status, receipt))
                changed |= (job.state, job.reason) != before
                copying_logs |= _has_started(attempt) and not terms_of(job.submission)["shepherd_in_sight"]
                if life := attempt.life:
                    unsettled |= (
                        self._watch(attempt).has_receipt or life.clocks.missing_since < inf or job.cancelling
                    )
            if over:
                await self._target.queue.durable()
                with suppress(GpuceError):
                    await self._cluster.call_for(first, _clear_away, session, over)
        self._polled_at = time.monotonic()
        interval = self._cluster.settings.poll_interval
        if unsettled and not self._failing:
            self._gap = min(max(self._gap * 1.5, _LEAST_GAP) if not changed else _LEAST_GAP, interval)
        elif changed or copying_logs:
            self._gap = interval
        else:
            self._gap = min(max(self._gap * 1.5, interval), _MAX_INTERVALS * interval)

    def _question(self, attempt: ScheduledAttempt) -> _Question:
        given_up = attempt.life is not None and attempt.life.clocks.given_up
        return _Question(
            attempt,
            attempt.job.native_id or "",
            _has_started(attempt),
            self._watch(attempt).has_receipt,
            given_up,
        )

    def _gather(self, session: Session, questions: list[_Question]) -> list[Evidence]:
        scheduler, shell = session
        ids = [question.native_id for question in questions if question.native_id]
        statuses = scheduler.status(shell, ids) if ids else {}
        unlisted = [one for one in questions if one.native_id and one.native_id not in statuses]
        if not scheduler.history_overrules_exits:
            unlisted = [one for one in unlisted if not _exited_by_itself(one.attempt)]
        if unlisted:
            # Many sites keep no accounting that users may read.
            with suppress(GpuceError):
                statuses = {**scheduler.history(shell, [one.native_id for one in unlisted]), **statuses}
        if not terms_of(questions[0].attempt.job.submission)["shepherd_in_sight"]:
            # The files of a job that the scheduler has forgotten may have come back all the same.
            scheduler.collect(
                shell,
                [self._tracked(one, statuses.get(one.native_id, Status("unknown"))) for one in questions],
            )
        return [self._evidence(one, statuses.get(one.native_id)) for one in questions]

    def _tracked(self, question: _Question, status: Status) -> Tracked:
        attempt, site = question.attempt, self._cluster.site
        order = order_for(attempt.job, site.home, site.settings)
        return Tracked(
            question.native_id, self._cluster.batch_folder(attempt), attempt.handle["task"], order, status
        )

    def _evidence(self, question: _Question, status: Status | None) -> Evidence:
        """Files are read only for the few jobs that they can say something new about."""
        attempt, path = question.attempt, question.attempt.files
        evidence = Evidence(status=status, receipt_came_first=question.has_receipt)
        over = status is None or status.state == "ended"
        queued = status is not None and status.state in ("waiting", "held")
        if over or question.has_receipt or question.started == queued:
            progress = files.read_progress(path, attempt.token)
            evidence.receipt = checked(files.read_receipt(path, attempt.token) or progress) or {}
            if over and not evidence.receipt:
                evidence.log = _tail(
                    f"{glob.escape(self._cluster.batch_folder(attempt))}/log.{attempt.handle['task']}"
                )
                if terms_of(attempt.job.submission)["shepherd_in_sight"]:
                    # Once it is given up, it must not start after all.
                    giving_up = evidence.log or status is not None or question.given_up
                    evidence.untaken = files.void(path) if giving_up else files.taker(path) is None
        return evidence

    def _interpret(self, question: _Question, evidence: Evidence, asked_at: float) -> Receipt | None:
        """Reports what the evidence shows. Returns the receipt if the attempt has ended."""
        attempt, job = question.attempt, question.attempt.job
        if attempt.life is None:
            return None
        watch, terms = self._watch(attempt), terms_of(job.submission)
        self._notice_requeueing(attempt, evidence, asked_at)
        status = evidence.status
        over = status is None or status.state == "ended"
        watch.has_receipt |= "ended_at" in evidence.receipt
        # A shepherd that goes on saving its progress is alive, whatever the scheduler says.
        if alive := not over or evidence.receipt.get("seconds") != watch.last_seconds:
            watch.last_seconds = evidence.receipt.get("seconds")
            attempt.report(InTouch())
        if over:
            evidence.receipt = evidence.receipt or self._target.queue.receipt(job)
        gpus = None if terms["runs_shepherd"] else job.spec.gpus
        receipt = ending(evidence, self._cluster.name, gpus, job.cancelling, question.given_up and not alive)
        if receipt is not None:
            if receipt.get("started_at") and receipt.get("seconds") is None:
                receipt["seconds"] = max(time.time() - (receipt["started_at"] or 0), 0)
            attempt.report(Ended(receipt))
            return receipt

        if evidence.receipt and not _has_started(attempt) and not watch.has_receipt:
            attempt.report(Started(evidence.receipt))
        if status is None or status.state == "ended":
            attempt.report(Missing(stale=status is None))
        elif status.state == "unknown":
            attempt.report(OutOfTouch())
        elif watch.controlled_at <= asked_at:
            self._report_status(attempt, status)
        return None

    def _notice_requeueing(self, attempt: ScheduledAttempt, evidence: Evidence, asked_at: float) -> None:
        job, watch, status = attempt.job, self._watch(attempt), evidence.status
        queued = status is not None and status.state in ("waiting", "held")
        if queued and job.state is State.RUNNING and not terms_of(job.submission)["runs_shepherd"]:
            # No shepherd would keep it from running a second time.
            evidence.status = REQUEUED
        elif queued and watch.listed_running and _has_started(attempt):
            # A shepherd that was killed outright leaves no receipt to show that its run is over.
            watch.requeued_at = min(watch.requeued_at, asked_at)
            if asked_at - watch.requeued_at > _RECEIPT_SECONDS:
                evidence.status = replace(REQUEUED, parked=True)
        elif status is not None and status.state in ("running", "suspended"):
            watch.listed_running, watch.requeued_at = True, inf

    def _report_status(self, attempt: ScheduledAttempt, status: Status) -> None:
        job = attempt.job
        where = f"on {self._cluster.name}" + (f": {status.reason}" if status.reason else "")
        if status.state == "waiting":
            attempt.report(Queued(f"queued {where}"))
        elif status.state == "held":
            attempt.report(Held(f"held {where}"))
        elif status.state == "suspended":
            attempt.report(Suspended())
        elif _has_started(attempt) or terms_of(job.submission)["shepherd_in_sight"]:
            attempt.report(Running())
        else:
            started_at = status.started_at or time.time()
            attempt.report(
                Started({"node": status.node, "started_at": started_at, "devices": [{}] * job.spec.gpus})
            )


def _has_started(attempt: ScheduledAttempt) -> bool:
    return attempt.life is not None and attempt.life.phase in (Phase.RUNNING, Phase.SUSPENDED)


def _exited_by_itself(attempt: ScheduledAttempt) -> bool:
    receipt = checked(files.read_receipt(attempt.files, attempt.token)) or {}
    return receipt.get("exit_code") is not None and not receipt.get("cause")


def _ask_to_stop(attempt: ScheduledAttempt) -> bool:
    """Returns whether there is a shepherd to hear it."""
    job = attempt.job
    if job.state is State.SUSPENDED or not terms_of(job.submission)["shepherd_in_sight"]:
        return False
    with suppress(OSError):
        if not files.void(attempt.files):
            files.ask_to_cancel(attempt.files)
            return True
    return False


def _clear_away(session: Session, over: list[_Over]) -> None:
    scheduler, shell = session
    for question, _, receipt in over:
        attempt = question.attempt
        if not terms_of(attempt.job.submission)["shepherd_in_sight"]:
            # Once the scheduler has forgotten it, only this would keep a damaged store from running it again.
            files.write_receipt(
                attempt.files, attempt.token, {**receipt, "ended_at": receipt.get("ended_at") or time.time()}
            )
    if parked := [
        one.question.native_id
        for one in over
        if one.status and (one.status.parked or one.status.state != "ended")
    ]:
        scheduler.control(shell, "cancel", parked)
    scheduler.forget(shell, [one.question.native_id for one in over if one.question.native_id])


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
