"""What a scheduler's word and a job's files mean for one attempt.

In a private queue the shepherd's word counts, once the scheduler agrees that the job is over or has forgotten it.
Under the system daemon, and for an allocation, `vouching` has the last word.
"""

from __future__ import annotations

import time
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from gpuce.model.allocation import Allocation
from gpuce.model.attempt import Receipt
from gpuce.model.life import (
    Ended,
    Granted,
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
from gpuce.model.states import State
from gpuce.targets.batch.attempts import ScheduledAttempt, changed_limit, terms_of
from gpuce.targets.batch.cluster import Cluster
from gpuce.targets.batch.endings import REQUEUED, Evidence, ending
from gpuce.targets.batch.rows import SPOILT
from gpuce.targets.batch.scheduler import Origin, Status
from gpuce.targets.batch.vouching import Sightings, as_granted, vouched_ending, vouched_progress

# How long a job that is back in the queue gets for its receipt to appear.
_RECEIPT_SECONDS = 3.0
# On a shared site, a job that is listed as running for this long has started, whatever its files say.
_SILENT_SECONDS = 30


def is_vouched_for(attempt: ScheduledAttempt, cluster: Cluster) -> bool:
    return cluster.site.home.system or isinstance(attempt.job, Allocation)


class Question(NamedTuple):
    """How an attempt stood before its scheduler was asked about it."""

    watch: Watch
    attempt: ScheduledAttempt
    native_id: str
    started: bool
    has_progress: bool
    has_receipt: bool
    given_up: bool
    # By the clock that does not jump, and in seconds since 1970.
    asked_at: float
    listed_at: float


class Answer(NamedTuple):
    question: Question
    status: Status | None
    # The scheduler lists another job under its id.
    taken_over: bool = False


class Watch:
    """What is remembered of an attempt between polls. None of it need survive the daemon."""

    def __init__(self, attempt: ScheduledAttempt, cluster: Cluster) -> None:
        self.attempt, self._job, self._cluster = attempt, attempt.job, cluster
        self._terms = terms_of(attempt.job.submission)
        self._vouched = is_vouched_for(attempt, cluster)
        # One that the store had lost may have been handed over at any time since it was submitted.
        was_lost = attempt.life is not None and attempt.life.from_files
        opened_at = attempt.job.submission.submitted_at if was_lost else attempt.opened_at
        self._seen = Sightings(
            opened_at=opened_at,
            queued_at=opened_at,
            started_at=attempt.handle.get("started_at"),
            gpus=attempt.handle.get("gpus"),
        )
        # The scheduler has listed it, and its program has been told that its GPUs have been counted.
        self.listed = self.let_start = False
        self.has_receipt = self._has_progress = False
        self.controlled_at = -inf
        # The count of GPUs that the queue was last told.
        self._granted: int | None = None
        # The scheduler itself has listed it as running, and since when it has listed it as queued again.
        self._listed_running = self._seen.started_at is not None
        self._requeued_at = inf
        self._last_seconds: float | None = None

    @property
    def listed_on(self) -> tuple[str | None, str | None]:
        """Its nodes and its GPUs' model, as the scheduler last named them."""
        return self._seen.node, self._seen.gpu_model

    @property
    def started(self) -> bool:
        life = self.attempt.life
        return life is not None and life.phase in (Phase.RUNNING, Phase.SUSPENDED)

    @property
    def expects_news(self) -> bool:
        """Its ending is near, or its logs come only with a poll."""
        life = self.attempt.life
        return life is not None and (
            self.has_receipt
            or life.stop is not None
            or life.clocks.missing_since < inf
            or (self.started and not self._terms["shepherd_in_sight"])
        )

    def question(self) -> Question:
        life = self.attempt.life
        return Question(
            self,
            self.attempt,
            self._job.native_id or "",
            self.started,
            self._has_progress,
            self.has_receipt,
            life is not None and life.clocks.given_up,
            time.monotonic(),
            time.time(),
        )

    def owns(self, status: Status) -> bool:
        """Schedulers use an id again, as after a cold start. A job that has renamed itself is known by its start."""
        return (
            status.label is None
            or self.attempt.handle["batch"] in status.label
            or (status.started_at is not None and status.started_at == self._seen.started_at)
        )

    def comes_from(self, origin: Origin) -> bool:
        """For a job that its label does not show to be this one. A new name must not hide it from a shared site."""
        handle, opened_at = self.attempt.handle, self._seen.opened_at
        earliest, latest = origin.submitted or (inf, -inf)
        return handle["batch"] in origin.text or (
            earliest <= handle.get("handed_at", opened_at) and opened_at <= latest
        )

    def interpret(self, question: Question, evidence: Evidence) -> Receipt | None:
        """Reports what the evidence shows. Returns the receipt if the attempt has ended."""
        attempt = self.attempt
        if attempt.life is None:
            return None
        self._note_sighting(evidence.status, question.listed_at)
        self._note_limit(evidence.status)
        self._notice_requeueing(evidence, question.asked_at)
        status = evidence.status
        self.has_receipt |= "ended_at" in evidence.receipt
        if self._vouched and not self._terms["runs_shepherd"]:
            evidence.receipt = {}
        judge = self._as_vouched if self._vouched else self._as_told
        if (receipt := judge(evidence, question.given_up)) is not None:
            ran_from = self._seen.started_at or (status and status.started_at)
            attempt.report(Ended(receipt, confirmed=ran_from is not None))
        elif status is None or status.state == "ended":
            attempt.report(Missing(stale=status is None))
        elif status.state == "unknown":
            attempt.report(OutOfTouch(hidden=status.reason == SPOILT))
        elif self.controlled_at <= question.asked_at:
            self._report_status(status)
        return receipt

    def note_hold(self, status: Status) -> None:
        """Whether it is held or suspended, from a listing that is newer than any poll under way."""
        if status.state in (("running", "suspended") if self.started else ("waiting", "held")):
            self.controlled_at = time.monotonic()
            self._report_status(status)

    def _as_told(self, evidence: Evidence, given_up: bool) -> Receipt | None:
        attempt, job = self.attempt, self._job
        over = evidence.status is None or evidence.status.state == "ended"
        # A shepherd that goes on saving its progress is alive, whatever the scheduler says.
        if alive := not over or evidence.receipt.get("seconds") != self._last_seconds:
            self._last_seconds = evidence.receipt.get("seconds")
            attempt.report(InTouch())
        if over:
            evidence.receipt = evidence.receipt or self._cluster.site.queue.receipt(job)
        gpus = None if self._terms["runs_shepherd"] else job.spec.gpus
        receipt = ending(evidence, self._cluster.name, gpus, job.cancelling, given_up and not alive)
        if receipt is None:
            if evidence.receipt and not self.started and not self.has_receipt:
                attempt.report(Started(evidence.receipt))
        elif started_at := receipt.get("started_at"):
            if receipt.get("seconds") is None:
                receipt["seconds"] = max(time.time() - started_at, 0)
            if (self._seen.gpus or 0) > job.spec.gpus * job.spec.nodes:
                receipt["devices"] = as_granted(receipt, self._seen.gpus, job.spec)
        return receipt

    def _as_vouched(self, evidence: Evidence, given_up: bool) -> Receipt | None:
        job, seen, status, now = self._job, self._seen, evidence.status, time.time()
        if status is not None and status.parked:
            # Its owner could let it run again, so it is over only once the scheduler has let go of it.
            seen.fate = seen.fate or status
        elif status is not None and status.state != "ended":
            self.attempt.report(InTouch())
            news = bool(evidence.receipt) and not self._has_progress
            silent = not self.started and now - (seen.started_at or now) > _SILENT_SECONDS
            if status.state in ("running", "suspended") and (news or silent):
                self._has_progress = news
                whole = vouched_progress(evidence.receipt, seen, job.spec)
                progress = Receipt(
                    node=whole["node"], started_at=whole["started_at"], devices=whole["devices"]
                )
                self.attempt.report(Started(progress))
        else:
            evidence.receipt = evidence.receipt or self._cluster.site.queue.receipt(job)
        target, runs_shepherd = self._cluster.name, self._terms["runs_shepherd"]
        # To its shepherd, the daemon's stop at a time limit is a cancel like any other.
        stopping = job.life is not None and job.life.stop is not None
        return vouched_ending(evidence, seen, job.spec, target, runs_shepherd, stopping, given_up, now)

    def _note_sighting(self, status: Status | None, listed_at: float) -> None:
        attempt, seen, spec = self.attempt, self._seen, self._job.spec
        if status is not None and status.state in ("waiting", "held") and not self.started:
            # Some schedulers list a job as running while they try a node, which may turn it away.
            seen.started_at = seen.running_at = None
        seen.add(status, listed_at)
        self.listed |= status is not None
        held = seen.gpus if seen.started_at else None
        kept = attempt.handle.get("started_at"), attempt.handle.get("gpus")
        if self._vouched and (seen.started_at, held) != kept:
            attempt.keep({**attempt.handle, "started_at": seen.started_at, "gpus": held})
        told = spec.gpus * spec.nodes if self._granted is None else self._granted
        if seen.gpus is not None and seen.gpus != told:
            self._granted = seen.gpus
            attempt.report(Granted(seen.gpus))

    def _note_limit(self, status: Status | None) -> None:
        attempt = self.attempt
        if status is None or status.time_limit is None:
            return
        if self._vouched and status.state == "running" and "first_limit" not in attempt.handle:
            attempt.keep({**attempt.handle, "first_limit": status.time_limit})
        if limit := changed_limit(attempt, status.time_limit):
            attempt.keep({**attempt.handle, "limit": limit})

    def _notice_requeueing(self, evidence: Evidence, asked_at: float) -> None:
        status = evidence.status
        queued = status is not None and status.state in ("waiting", "held")
        if queued and self._job.state is State.RUNNING and not self._terms["runs_shepherd"]:
            # No shepherd would keep it from running a second time.
            evidence.status = replace(REQUEUED, parked=self._vouched)
        elif queued and self._listed_running and self.started:
            # A shepherd that was killed outright leaves no receipt to show that its run is over.
            self._requeued_at = min(self._requeued_at, asked_at)
            if asked_at - self._requeued_at > _RECEIPT_SECONDS:
                evidence.status = replace(REQUEUED, parked=True)
        elif status is not None and status.state in ("running", "suspended"):
            self._listed_running, self._requeued_at = True, inf

    def _report_status(self, status: Status) -> None:
        attempt = self.attempt
        where = f"on {self._cluster.name}" + (f": {status.reason}" if status.reason else "")
        if status.state == "waiting":
            attempt.report(Queued(f"queued {where}"))
        elif status.state == "held":
            attempt.report(Held(f"held {where}"))
        elif status.state == "suspended":
            attempt.report(Suspended())
        elif self.started or self._terms["shepherd_in_sight"]:
            attempt.report(Running())
        else:
            started_at, devices = status.started_at or time.time(), self._job.spec.gpus
            attempt.report(
                Started({"node": status.node, "started_at": started_at, "devices": [{}] * devices})
            )
