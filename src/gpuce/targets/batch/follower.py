"""Following the jobs that a scheduler has, with one status call an interval for all of a user's.

Shepherds leave a note when they start and end. A receipt prompts a status call, and the attempt is over
once the scheduler agrees or has forgotten the job. Under the system daemon, `vouching` has the last word.
"""

from __future__ import annotations

import asyncio
import glob
import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from math import inf
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from gpuce.model.attempt import Receipt
from gpuce.model.errors import GpuceError
from gpuce.model.job import StoredJob, Submission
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
from gpuce.model.receipts import checked
from gpuce.model.states import State
from gpuce.shepherd import files
from gpuce.shepherd.batch import UNCOUNTED
from gpuce.system.ownertasks import OwnerTasks
from gpuce.system.slices import in_slices
from gpuce.targets.batch.attempts import BatchHandle, ScheduledAttempt, by_cluster, by_owner, terms_of
from gpuce.targets.batch.cluster import Cluster, Session
from gpuce.targets.batch.endings import REQUEUED, Evidence, ending
from gpuce.targets.batch.scheduler import Status, Tracked
from gpuce.targets.batch.vouching import Sightings, as_granted, vouched_ending, vouched_progress
from gpuce.targets.orders import order_for
from gpuce.targets.target import Target

log = logging.getLogger(__name__)

T = TypeVar("T")

_GLANCE_SECONDS = 0.2
# However many receipts arrive, the scheduler is not asked more often than this.
_LEAST_GAP = 1.0
_MAX_INTERVALS = 12
# How long a job that is back in the queue gets for its receipt to appear.
_RECEIPT_SECONDS = 3.0
# On a shared site, a job that is listed as running for this long has started, whatever its files say.
_SILENT_SECONDS = 30
_NOTE = re.compile(r"([0-9]{1,18})\.(started|ended)")
_NOTES_AT_ONCE = 1000


@dataclass
class _Watch:
    """What is remembered of an attempt between polls. None of it need survive the daemon."""

    seen: Sightings
    # The count of GPUs that the queue was last told.
    granted: int | None = None
    # The scheduler has listed it, and its program has been told that it need no longer wait for that count.
    listed: bool = False
    let_start: bool = False
    has_progress: bool = False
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
    has_progress: bool
    has_receipt: bool
    given_up: bool


class _Over(NamedTuple):
    question: _Question
    status: Status | None
    receipt: Receipt


class Followers:
    """Each user has a follower, which never waits for another's commands or files."""

    def __init__(self, target: Target[BatchHandle], cluster: Cluster) -> None:
        self._target, self._cluster = target, cluster
        self._followers: dict[int, Follower] = {}
        self._rounds = OwnerTasks(target.site.spawn)

    def of(self, submission: Submission) -> Follower:
        if (uid := submission.owner.uid) not in self._followers:
            self._followers[uid] = Follower(self._target, self._cluster, uid)
        return self._followers[uid]

    def handed(self, submission: Submission) -> None:
        """The scheduler has new jobs."""
        follower = self.of(submission)
        follower.hurry() if self._cluster.counts_first(submission) else follower.expect_news()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_GLANCE_SECONDS)
            for uid, attempts in by_owner(self._target.attempts.values()).items():
                self._rounds.start(uid, self.of(attempts[0].job.submission).look_after, attempts)


class Follower:
    def __init__(self, target: Target[BatchHandle], cluster: Cluster, uid: int) -> None:
        self._target, self._cluster, self._uid = target, cluster, uid
        self._shared = cluster.site.home.system
        self._file_work: asyncio.Future[Any] | None = None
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

    async def refresh(self, job: StoredJob) -> None:
        """For a person who asks why: waits a little for a status that is not old."""
        polled_at = self._polled_at
        accepted = job.life is not None and job.native_id is not None
        if accepted and time.monotonic() - polled_at > self._cluster.settings.poll_interval:
            self.hurry()
            for _ in range(30):
                await asyncio.sleep(0.1)
                if self._polled_at != polled_at:
                    break

    async def look_after(self, attempts: list[ScheduledAttempt]) -> None:
        """One round, with all of the user's open attempts."""
        with suppress(GpuceError):
            await self._read_inbox(attempts[0].job)
        await self._stop_those_due()
        if time.monotonic() < self._polled_at + self._gap:
            return
        still_open = [attempt for attempt in attempts if attempt.life is not None]
        # The tasks of an array are acknowledged a few at a time, and must be counted together.
        unsure = {attempt.handle["batch"] for attempt in still_open if attempt.job.native_id is None}
        if accepted := [attempt for attempt in still_open if attempt.job.native_id is not None]:
            await self._poll(accepted)
            if self._shared and not self._failing:
                await self._stop_those_due()
                await self._let_start([one for one in accepted if one.handle["batch"] not in unsure])

    async def control(self, verb: str, attempts: Sequence[ScheduledAttempt]) -> None:
        await self._send(verb, attempts[-1].job, [attempt.job.native_id or "" for attempt in attempts])

    async def _send(self, verb: str, job: StoredJob, native_ids: list[str]) -> None:
        def send(ids: list[str]) -> None:
            scheduler, shell = self._cluster.session_of(job.submission)
            for first in range(0, len(ids), 500):
                scheduler.control(shell, verb, ids[first : first + 500])

        await self._cluster.ask_for(job, send, list(filter(None, native_ids)))

    def _watch(self, attempt: ScheduledAttempt) -> _Watch:
        if attempt not in self._watches:
            started_at = attempt.handle.get("started_at")
            seen = Sightings(
                opened_at=attempt.opened_at,
                queued_at=attempt.opened_at,
                started_at=started_at,
                gpus=attempt.handle.get("gpus"),
            )
            self._watches[attempt] = _Watch(seen, listed_running=started_at is not None)
        return self._watches[attempt]

    async def _with_files(self, job: StoredJob, work: Callable[..., T], *arguments: Any) -> T:
        """On a shared site, a user whose files hang must still have their jobs stopped and counted."""
        if not self._shared:
            return await self._cluster.call_for(job, work, *arguments)
        if self._file_work is None or self._file_work.done():
            self._file_work = call = asyncio.ensure_future(self._cluster.call_for(job, work, *arguments))
            call.add_done_callback(lambda call: call.cancelled() or call.exception())
            await asyncio.wait([call], timeout=self._cluster.settings.command_timeout)
            if call.done():
                return call.result()
        raise GpuceError("the jobs' files do not answer")

    async def _read_inbox(self, job: StoredJob) -> None:
        notes = await self._with_files(job, lambda: _empty_inbox(self._cluster.inbox(self._uid)))
        async for job_id, event in in_slices(notes):
            attempt = self._target.attempts.get(job_id)
            if (
                attempt is None
                or attempt.job.native_id is None
                or attempt.job.submission.owner.uid != self._uid
            ):
                continue
            if event == "ended":
                self._watch(attempt).has_receipt = True
                self.hurry()
            elif self._shared:
                self.hurry()
            elif not _has_started(attempt) and (
                progress := await self._with_files(job, files.read_progress, attempt.files, attempt.token)
            ):
                attempt.report(Started(progress))

    async def _stop_those_due(self) -> None:
        """A running shepherd is asked first, since it keeps to the job's grace and schedulers do not."""
        due, self._to_stop = self._to_stop, {}
        for group in by_cluster(attempt for attempt in due if attempt.life is not None):
            heard: set[ScheduledAttempt] = set()
            if gently := [attempt for attempt in group if not due[attempt]]:
                with suppress(GpuceError):
                    heard = await self._with_files(group[0].job, _ask_all_to_stop, gently)
            try:
                if unheard := [
                    attempt for attempt in group if attempt not in heard and attempt.life is not None
                ]:
                    await self.control("cancel", unheard)
            except GpuceError as error:
                log.warning("cannot cancel on %s yet: %s", self._cluster.name, error)
            self.hurry()

    async def _let_start(self, attempts: list[ScheduledAttempt]) -> None:
        """Their GPUs have been counted, and any that were too many have been stopped."""
        waiting = [
            one
            for one in attempts
            if self._cluster.counts_first(one.job.submission)
            and self._watch(one).listed
            and not self._watch(one).let_start
        ]
        if waiting:
            with suppress(GpuceError):
                await self._with_files(
                    waiting[0].job, _note_counted, set(map(self._cluster.batch_folder, waiting))
                )
                for attempt in waiting:
                    self._watch(attempt).let_start = True

    async def _poll(self, accepted: list[ScheduledAttempt]) -> None:
        asked_at = time.monotonic()
        changed = unsettled = copying_logs = self._failing = False
        for attempts in by_cluster(accepted):
            first, questions = attempts[0].job, [self._question(attempt) for attempt in attempts]
            try:
                session = await self._cluster.ask_for(
                    first, self._cluster.session_of, attempts[-1].job.submission
                )
                listed_at = time.time()
                statuses = await self._cluster.ask_for(first, self._statuses, questions)
                gathered = await self._gather(session, questions, statuses)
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
                if (receipt := self._interpret(question, evidence, asked_at, listed_at)) is not None:
                    over.append(_Over(question, evidence.status, receipt))
                changed |= (job.state, job.reason) != before
                copying_logs |= _has_started(attempt) and not terms_of(job.submission)["shepherd_in_sight"]
                if life := attempt.life:
                    unsettled |= (
                        self._watch(attempt).has_receipt or life.clocks.missing_since < inf or job.cancelling
                    )
            if over:
                await self._target.queue.durable()
                if self._shared and (
                    unlisted := [one.question.native_id for one in over if one.status is None]
                ):
                    # Native words can make a job go by other ids, as an array does, and it must not run unseen.
                    with suppress(GpuceError):
                        await self._send("cancel", first, unlisted)
                with suppress(GpuceError):
                    await self._with_files(first, _clear_away, session, over)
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
            self._watch(attempt).has_progress,
            self._watch(attempt).has_receipt,
            given_up,
        )

    def _statuses(self, questions: list[_Question]) -> dict[str, Status]:
        with self._cluster.witness(questions[-1].attempt.job.submission) as (scheduler, shell):
            ids = [question.native_id for question in questions if question.native_id]
            statuses = scheduler.status(shell, ids) if ids else {}
            unlisted = [one for one in questions if one.native_id and one.native_id not in statuses]
            if not scheduler.history_overrules_exits and not self._shared:
                unlisted = [one for one in unlisted if not _exited_by_itself(one.attempt)]
            if unlisted:
                # Many sites keep no accounting that users may read.
                with suppress(GpuceError):
                    statuses = {**scheduler.history(shell, [one.native_id for one in unlisted]), **statuses}
            # The owner's files must not be what says which model was used.
            unnamed = [
                job for job in ids if job in statuses and statuses[job].node and not statuses[job].gpu_model
            ]
            if self._shared and unnamed:
                models = self._cluster.gpu_models(Session(scheduler, shell))
                for job in unnamed:
                    model = models.get((statuses[job].node or "").partition(".")[0])
                    statuses[job] = replace(statuses[job], gpu_model=model)
        return statuses

    async def _gather(
        self, session: Session, questions: list[_Question], statuses: dict[str, Status]
    ) -> list[Evidence]:
        try:
            return await self._with_files(questions[0].attempt.job, self._read, session, questions, statuses)
        except GpuceError as error:
            if not self._shared:
                raise
            log.warning("cannot read the files of jobs on %s: %s", self._cluster.name, error)
            return [Evidence(status=statuses.get(one.native_id), unread=True) for one in questions]

    def _read(
        self, session: Session, questions: list[_Question], statuses: dict[str, Status]
    ) -> list[Evidence]:
        scheduler, shell = session
        if not terms_of(questions[0].attempt.job.submission)["shepherd_in_sight"]:
            # The files of a job that the scheduler has forgotten may have come back all the same.
            scheduler.collect(
                shell,
                [self._tracked(one, statuses.get(one.native_id, Status("unknown"))) for one in questions],
            )
        gathered = []
        for question in questions:
            try:
                gathered.append(self._evidence(question, statuses.get(question.native_id)))
            except OSError:
                if not self._shared:
                    raise
                gathered.append(Evidence(status=statuses.get(question.native_id), unread=True))
        return gathered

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
        unheard_of = self._shared and not queued and not question.has_progress
        if over or question.has_receipt or question.started == queued or unheard_of:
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

    def _interpret(
        self, question: _Question, evidence: Evidence, asked_at: float, listed_at: float
    ) -> Receipt | None:
        """Reports what the evidence shows. Returns the receipt if the attempt has ended."""
        attempt, job = question.attempt, question.attempt.job
        if attempt.life is None:
            return None
        watch = self._watch(attempt)
        self._note_sighting(attempt, evidence.status, listed_at)
        self._notice_requeueing(attempt, evidence, asked_at)
        status = evidence.status
        watch.has_receipt |= "ended_at" in evidence.receipt
        if self._shared and not terms_of(job.submission)["runs_shepherd"]:
            evidence.receipt = {}
        receipt = self._vouched(question, evidence) if self._shared else self._as_told(question, evidence)
        if receipt is not None:
            attempt.report(Ended(receipt))
            return receipt

        if status is None or status.state == "ended":
            attempt.report(Missing(stale=status is None))
        elif status.state == "unknown":
            attempt.report(OutOfTouch())
        elif watch.controlled_at <= asked_at:
            self._report_status(attempt, status)
        return None

    def _as_told(self, question: _Question, evidence: Evidence) -> Receipt | None:
        """In a private queue, the shepherd's word counts."""
        attempt, job = question.attempt, question.attempt.job
        watch = self._watch(attempt)
        over = evidence.status is None or evidence.status.state == "ended"
        # A shepherd that goes on saving its progress is alive, whatever the scheduler says.
        if alive := not over or evidence.receipt.get("seconds") != watch.last_seconds:
            watch.last_seconds = evidence.receipt.get("seconds")
            attempt.report(InTouch())
        if over:
            evidence.receipt = evidence.receipt or self._target.queue.receipt(job)
        gpus = None if terms_of(job.submission)["runs_shepherd"] else job.spec.gpus
        receipt = ending(evidence, self._cluster.name, gpus, job.cancelling, question.given_up and not alive)
        if receipt is None:
            if evidence.receipt and not _has_started(attempt) and not watch.has_receipt:
                attempt.report(Started(evidence.receipt))
        elif started_at := receipt.get("started_at"):
            if receipt.get("seconds") is None:
                receipt["seconds"] = max(time.time() - started_at, 0)
            if (watch.seen.gpus or 0) > job.spec.gpus * job.spec.nodes:
                receipt["devices"] = as_granted(receipt, watch.seen.gpus, job.spec)
        return receipt

    def _vouched(self, question: _Question, evidence: Evidence) -> Receipt | None:
        attempt, job, status = question.attempt, question.attempt.job, evidence.status
        watch, now = self._watch(attempt), time.time()
        seen = watch.seen
        if status is not None and status.parked:
            # Its owner could let it run again, so it is over only once the scheduler has let go of it.
            seen.fate = seen.fate or status
            self.stop(attempt, force=True)
        elif status is not None and status.state != "ended":
            attempt.report(InTouch())
            news = bool(evidence.receipt) and not watch.has_progress
            silent = not _has_started(attempt) and now - (seen.started_at or now) > _SILENT_SECONDS
            if status.state in ("running", "suspended") and (news or silent):
                watch.has_progress = news
                progress = vouched_progress(evidence.receipt, seen, job.spec)
                attempt.report(
                    Started(
                        {
                            "node": progress["node"],
                            "started_at": progress["started_at"],
                            "devices": progress["devices"],
                        }
                    )
                )
        else:
            evidence.receipt = evidence.receipt or self._target.queue.receipt(job)
        runs_shepherd = terms_of(job.submission)["runs_shepherd"]
        return vouched_ending(
            evidence,
            seen,
            job.spec,
            self._cluster.name,
            runs_shepherd,
            job.cancelling,
            question.given_up,
            now,
        )

    def _note_sighting(self, attempt: ScheduledAttempt, status: Status | None, listed_at: float) -> None:
        watch, spec = self._watch(attempt), attempt.job.spec
        seen = watch.seen
        if status is not None and status.state in ("waiting", "held") and not _has_started(attempt):
            # Some schedulers list a job as running while they try a node, which may turn it away.
            seen.started_at = seen.running_at = None
        seen.add(status, listed_at)
        watch.listed |= status is not None
        kept = attempt.handle.get("started_at"), attempt.handle.get("gpus")
        if self._shared and (seen.started_at, seen.gpus if seen.started_at else None) != kept:
            attempt.keep(
                {
                    **attempt.handle,
                    "started_at": seen.started_at,
                    "gpus": seen.gpus if seen.started_at else None,
                }
            )
        told = spec.gpus * spec.nodes if watch.granted is None else watch.granted
        if seen.gpus is not None and seen.gpus != told:
            watch.granted = seen.gpus
            attempt.report(Granted(seen.gpus))

    def _notice_requeueing(self, attempt: ScheduledAttempt, evidence: Evidence, asked_at: float) -> None:
        job, watch, status = attempt.job, self._watch(attempt), evidence.status
        queued = status is not None and status.state in ("waiting", "held")
        if queued and job.state is State.RUNNING and not terms_of(job.submission)["runs_shepherd"]:
            # No shepherd would keep it from running a second time.
            evidence.status = replace(REQUEUED, parked=self._shared)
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


def _ask_all_to_stop(attempts: list[ScheduledAttempt]) -> set[ScheduledAttempt]:
    return set(filter(_ask_to_stop, attempts))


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


def _empty_inbox(inbox: str) -> list[tuple[int, str]]:
    """Each note's job and event. Its user can put anything there, and any number."""
    with os.scandir(inbox) as entries:
        notes = [note for entry in islice(entries, _NOTES_AT_ONCE) if (note := _NOTE.fullmatch(entry.name))]
    found = []
    for note in notes:
        with suppress(OSError):
            os.unlink(f"{inbox}/{note[0]}")
            found.append((int(note[1]), note[2]))
    return found


def _note_counted(folders: set[str]) -> None:
    for folder in folders:
        with suppress(OSError):
            os.unlink(f"{folder}/{UNCOUNTED}")


def _tail(pattern: str) -> str:
    text = ""
    for path in filter(os.path.isfile, sorted(glob.glob(pattern) + glob.glob(pattern + ".*"))):
        with open(path, errors="replace") as file:
            text += file.read(1 << 16)
    return "; ".join(text.strip().splitlines()[-3:])[-600:]
