"""Handing ready jobs to the scheduler, exactly once.

Attempts are committed first, under a name that is unique. If the outcome of the submit command is not
known, the name is looked for. Only when it is certainly absent are the attempts voided, so that a
latecomer could not run them, and the jobs handed over anew.
"""

from __future__ import annotations

import asyncio
import dataclasses
import fcntl
import hashlib
import json
import math
import os
import re
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

import msgspec

from gpuce.model.attempt import BatchAllocation, Order
from gpuce.model.context import Context
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import StoredJob, Submission, Wait
from gpuce.model.life import Acknowledged, Ended, NeverStarted, OutOfTouch
from gpuce.shepherd import files
from gpuce.shepherd.batch import UNCOUNTED
from gpuce.shepherd.environment import named_variables
from gpuce.system import disk, export, owners
from gpuce.system.ownertasks import OwnerTasks
from gpuce.system.slices import in_slices
from gpuce.targets import jobfiles, keepers
from gpuce.targets.batch.attempts import BatchHandle, ScheduledAttempt, terms_of
from gpuce.targets.batch.bundle import bundle
from gpuce.targets.batch.cluster import Cluster
from gpuce.targets.batch.launch import provide_pythons
from gpuce.targets.batch.pacing import Pacing
from gpuce.targets.batch.scheduler import Batch, Scheduler
from gpuce.targets.batch.shell import CommandFailed
from gpuce.targets.orders import order_for
from gpuce.targets.target import FoundAttempt, Target

# Locked by the submit command for as long as it lives, which may be longer than the daemon.
_LOCK = "submitting"
# A scheduler may still act on a request whose sender has given up.
_SETTLE_SECONDS = 3.0
# A scheduler that would not take even one job is left alone for this many of its poll intervals.
_FULL_INTERVALS = 6
# The attempts of one array are opened in one turn of the loop.
_MAX_ARRAY = 1000
# On a shared site, each user may have this part of `max_queued` with the scheduler, whatever the others have.
_ASSURED_PART = 10
_MAX_ORDER_BYTES = 16 << 20
# A batch's owner can rewrite its orders, and the store cannot be asked for a number of just any size.
_TOKEN = re.compile(r"[^.]*\.([0-9]{1,18})\.([0-9]{1,9})")


class _Full(Refused):
    """The scheduler takes no more jobs, or not so many at once."""


def names_for(job: StoredJob, serial: int) -> tuple[str, str]:
    """The name and tag of the batch that starts with this job."""
    tag = "g" + hashlib.sha256(f"{job.submission.tag}.{job.id}.{serial}".encode()).hexdigest()[:13]
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", job.spec.name or job.name).lstrip("0123456789_-")[:24]
    return f"{readable or 'job'}.{tag}", tag


def make_batch(
    cluster: Cluster,
    scheduler: Scheduler,
    jobs: Sequence[StoredJob],
    context: Context,
    own: str | None = None,
) -> Batch:
    """`own` is the owner's folder on the site's export, if the jobs' files are there. It blocks."""
    site, first = cluster.site, jobs[0]
    name, tag = names_for(first, first.serial)
    allocation: BatchAllocation = {
        "target": cluster.name,
        "assignment": msgspec.to_builtins(scheduler.assignment),
        "outer": cluster.outer(scheduler, context.get("environ", {})),
        "inbox": cluster.inbox(first.submission.owner.uid) if scheduler.shared_folder else None,
        "device_wait": float(cluster.settings.device_wait),
        "limit_command": scheduler.limit_command,
        "starts_bare": scheduler.starts_bare,
    }
    orders = [order_for(job, site.home, site.settings) for job in jobs]
    folder = f"{site.home.submission_folder(first.submission.id)}/{tag}"
    for order in orders:
        order["allocation"] = allocation
        if own:
            _move_paths(order, partial(export.as_nodes_see, site.home.root, own))
    return Batch(
        name=name,
        tag=tag,
        spec=first.spec,
        words=terms_of(first.submission)["words"],
        folder=export.as_nodes_see(site.home.root, own, folder) if own else folder,
        orders=orders,
        variables=[named_variables(order, context) for order in orders],
        settings=cluster.settings,
    )


def _move_paths(order: Order, moved: Callable[[str], str]) -> None:
    for key in "files", "context", "cwd", "stdout", "stderr":
        if path := order[key]:
            order[key] = moved(path)
    if "shared_logs" in order:
        order["shared_logs"] = list(map(moved, order["shared_logs"]))


def array_limit(job: StoredJob) -> int:
    return min(terms_of(job.submission)["max_array"], _MAX_ARRAY)


class Submitter:
    """Each user's jobs are handed over one batch at a time. `handed` is called when the scheduler has some."""

    def __init__(
        self, target: Target[BatchHandle], cluster: Cluster, handed: Callable[[Submission], None]
    ) -> None:
        self.pacing = Pacing()
        self._target, self._queue = target, target.queue
        self._cluster = cluster
        self._handed = handed
        # For the first job of each submission whose client waits, the scheduler's first word: a refusal, or None.
        self._answers: dict[StoredJob, asyncio.Future[str | None]] = {}
        # The submissions that were refused so, and are about to be withdrawn.
        self._refused: set[int] = set()
        self._absent_since: dict[str, float] = {}
        # The first job of each batch that is being handed over.
        self._offering: set[StoredJob] = set()
        self._turns = OwnerTasks(target.site.spawn)
        # How many attempts each user had when the turns were last dealt.
        self._owned: Counter[int] = Counter()

    async def first_answer(self, first: StoredJob) -> str | None:
        """Its first hand-over may have begun already, since a job can be dispatched as soon as it is stored."""
        if not (first.ready and first.serial == 0) and not (first in self._offering and first.serial == 1):
            return None
        self._answers.setdefault(first, asyncio.get_running_loop().create_future())
        self._queue.wake(self._target.name)
        return await asyncio.shield(self._answers[first])

    def obstacle(self, submission: Submission) -> Wait | None:
        if submission.id in self._refused:
            return Wait("refused", f"{self._cluster.name} has refused it")
        return None if self.pacing.room(submission) else self.pacing.why(submission)

    def dispatch(self) -> None:
        heads = [*self._answers, *self._queue.line(self._target, 1)]
        unsure = [attempt.job for attempt in self._target.attempts.values() if attempt.job.native_id is None]
        if heads and self._cluster.site.home.system:
            self._owned = Counter(one.job.submission.owner.uid for one in self._target.attempts.values())
        for job in *heads, *unsure:
            self._turns.start(job.submission.owner.uid, self._take_turn, job.submission.owner.uid, heads)
        if not self._queue.has_unfinished():
            self.pacing = Pacing()

    async def _take_turn(self, uid: int, heads: list[StoredJob]) -> None:
        await self._look_for_unsure(uid)
        if jobs := self._next_batch(uid, heads):
            self._offering.add(jobs[0])
            await self._hand_over(jobs)
            self._offering.remove(jobs[0])
            self._queue.wake(self._target.name)
            return
        # The others wait in gpuce, so their clients need not.
        for first in list(self._answers):
            if first.submission.owner.uid == uid:
                self._answer(first.submission, None)

    async def find_lost(self, submission: Submission) -> list[FoundAttempt]:
        """A batch's orders are on the disk before it is submitted. If its first is known, so are the rest."""
        folder, found = self._cluster.site.home.submission_folder(submission.id), []
        async for tag, job_id, serial in in_slices(await self._cluster.call(_first_orders, folder)):
            first = self._queue.job(job_id)
            if first is None or first.serial < serial:
                tasks = await self._cluster.call(_read_orders, f"{folder}/{tag}", _MAX_ARRAY)
                name = names_for(first, serial)[0] if first else tag
                for task, (job_id, serial) in enumerate(tasks, 1):
                    if job_id in submission.ids and (job := self._queue.job(job_id)):
                        found.append(
                            FoundAttempt(
                                job, serial, BatchHandle(batch=tag, name=name, size=len(tasks), task=task)
                            )
                        )
        return sorted(found, key=lambda one: -one.serial)

    def room(self, uid: int) -> int:
        """How many more of a user's jobs may be with the scheduler."""
        most: int = self._cluster.settings.max_queued
        assured = math.ceil(most / _ASSURED_PART) if self._cluster.site.home.system else 0
        return max(most - len(self._target.attempts), assured - self._owned[uid])

    def _next_batch(self, uid: int, heads: list[StoredJob]) -> list[StoredJob]:
        if (room := self.room(uid)) <= 0:
            return []
        # A client that waits goes before the rest of a long sweep.
        for head in [*self._answers, *heads]:
            if head.submission.owner.uid != uid:
                continue
            size = min(
                array_limit(head),
                room,
                self.pacing.room(head.submission),
                self._queue.room(head, self._target),
            )
            if size > 0:
                # A command may be on its way to cancel or hold some of those that follow.
                following = self._queue.ready_from(head, int(size))[1:]
                return [head, *(job for job in following if self._queue.room(job, self._target))]
        return []

    async def _hand_over(self, jobs: list[StoredJob]) -> None:
        name, tag = names_for(jobs[0], jobs[0].serial + 1)
        attempts = [
            self._queue.begin(job, self._target, BatchHandle(batch=tag, name=name, size=len(jobs), task=task))
            for task, job in enumerate(jobs, 1)
        ]
        await self._queue.durable()
        remarks: list[str] = []
        try:
            await keepers.confirm(self._cluster.site.home, jobs[0].submission)
            await self._record(
                attempts, await self._cluster.call_for(jobs[0], self._submit, jobs, remarks), remarks
            )
        except Refused as error:
            if isinstance(error, _Full) and self._wait_for_room(attempts, str(error)):
                return
            self._refuse(attempts, f"{self._cluster.name} refused the job: {error}")
        except GpuceError as error:
            self._in_trouble(attempts, error)
        self._answer(jobs[0].submission, None)

    def _submit(self, jobs: list[StoredJob], remarks: list[str]) -> list[str]:
        cluster = self._cluster
        context = cluster.context(jobs[0].submission)
        scheduler, shell = cluster.session(context["environ"])
        submission, home = jobs[0].submission, cluster.site.home
        own = export.holder(home.submission_folder(submission.id), submission.owner.uid)
        batch = make_batch(cluster, scheduler, jobs, context, own)
        # One that is there already may hold anything, and may have been submitted.
        os.makedirs(batch.folder)
        for job in jobs:
            jobfiles.provide(job, home)
        with owners.acting_as(submission.owner.uid if own else os.geteuid()):
            shepherd = bundle(home, own) if scheduler.runs_shepherd else None
        cluster.provide_inbox(submission.owner.uid)
        if cluster.counts_first(submission):
            _write(f"{batch.folder}/{UNCOUNTED}", "", 0o600)
        shell = dataclasses.replace(shell, cwd=batch.folder)
        if shepherd is not None:
            os.symlink(os.path.relpath(shepherd, batch.folder), f"{batch.folder}/shepherd.pyz")
            provide_pythons(batch.folder, cluster.settings.python, context["environ"], cluster.site.environ)
        scheduler.prepare(shell, batch)
        handover = scheduler.render(batch)
        _write(f"{batch.folder}/orders", "".join(json.dumps(order) + "\n" for order in batch.orders), 0o600)
        _write(f"{batch.folder}/script", handover.text, 0o700)
        with open(f"{batch.folder}/{_LOCK}", "x") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            disk.sync_folder(batch.folder)
            try:
                submitting = dataclasses.replace(shell, keep=(lock.fileno(),), remarks=remarks)
                ids = scheduler.submit(submitting, batch, handover)
            except CommandFailed as error:
                if error.status is None or re.search(scheduler.transient, str(error), re.IGNORECASE):
                    raise
                # It is a refusal only if the scheduler is there to say that it does not have the job.
                if not (ids := scheduler.find(shell, batch.name, batch.size) or []):
                    if scheduler.full and re.search(scheduler.full, str(error), re.IGNORECASE):
                        # There may be thousands of tries.
                        shutil.rmtree(batch.folder, ignore_errors=True)
                        raise _Full(str(error)) from None
                    raise Refused(str(error)) from None
        assert len(ids) == batch.size, f"{len(ids)} ids for {batch.size} jobs"
        return ids

    async def _look_for_unsure(self, uid: int) -> None:
        """Settles a user's attempts that have no native id."""
        batches: dict[str, list[ScheduledAttempt]] = defaultdict(list)
        for attempt in self._target.attempts.values():
            if attempt.job.native_id is None and attempt.job.submission.owner.uid == uid:
                batches[attempt.handle["batch"]].append(attempt)
        for tag, attempts in batches.items():
            first = attempts[0]
            if not self.pacing.room(first.job.submission):
                continue
            try:
                tried, ids = await self._cluster.call_for(first.job, self._find, first)
                now = time.monotonic()
                if ids:
                    await self._record(attempts, ids)
                elif not tried or now - self._absent_since.setdefault(tag, now) > _SETTLE_SECONDS:
                    self._absent_since.pop(tag, None)
                    await self._give_up_on(attempts)
            except GpuceError as error:
                self._in_trouble(attempts, error)

    def _find(self, attempt: ScheduledAttempt) -> tuple[bool, list[str] | None]:
        """Whether the scheduler may yet act on a submit command for its batch, and the batch's ids if any."""
        cluster = self._cluster
        folder, timeout = cluster.batch_folder(attempt), cluster.settings.command_timeout
        if cluster.site.home.system:
            # The owner can make the folder look as if nothing had been submitted.
            with suppress(OSError):
                _await_submit_command(folder, timeout)
        elif not _await_submit_command(folder, timeout):
            return False, None
        return True, cluster.find(attempt)

    async def _give_up_on(self, attempts: list[ScheduledAttempt]) -> None:
        first = attempts[0].job
        await keepers.confirm(self._cluster.site.home, first.submission)
        voided = await self._cluster.call_for(first, self._void, attempts)
        for attempt, never_ran in zip(attempts, voided, strict=True):
            if never_ran:
                attempt.report(NeverStarted())
            else:
                # It ran, and the scheduler has forgotten it since. Its files will tell how it ended.
                await self._record([attempt], [""] * attempt.handle["size"])

    def _void(self, attempts: list[ScheduledAttempt]) -> list[bool]:
        for attempt in attempts:
            jobfiles.provide(attempt.job, self._cluster.site.home)
        return [files.void(attempt.files) for attempt in attempts]

    async def _record(
        self, attempts: list[ScheduledAttempt], ids: list[str], remarks: Sequence[str] = ()
    ) -> None:
        """What the scheduler remarked about a batch is kept with its first job."""
        name = self._cluster.name
        warnings = tuple(f"{name} says: {remark}" for remark in remarks)
        self.pacing.accepted(attempts[0].job.submission, len(attempts))
        async for attempt in in_slices(attempts):
            native_id = ids[attempt.handle["task"] - 1]
            attempt.report(
                Acknowledged(native_id, f"queued on {name}", warnings=warnings * (attempt is attempts[0]))
            )
        self._handed(attempts[0].job.submission)

    def _wait_for_room(self, attempts: list[ScheduledAttempt], said: str) -> bool:
        """Takes the jobs back, to offer fewer or later. Returns False if their client had better be refused."""
        submission, cluster = attempts[0].job.submission, self._cluster
        # With no other job of the owner's there, the limit may be zero, as for a missing account.
        owned = sum(
            one.job.submission.owner.uid == submission.owner.uid for one in self._target.attempts.values()
        )
        if owned == 1 and self._awaited(submission):
            return False
        reason = f"{cluster.name} takes no more jobs for now: {said}"
        self.pacing.full(submission, len(attempts), reason, _FULL_INTERVALS * cluster.settings.poll_interval)
        for attempt in attempts:
            attempt.report(NeverStarted())
        return True

    def _refuse(self, attempts: list[ScheduledAttempt], message: str) -> None:
        submission = attempts[0].job.submission
        if withdrawn := bool(self._awaited(submission)):
            self._refused.add(submission.id)
        for attempt in attempts:
            attempt.report(NeverStarted() if withdrawn else Ended({"cause": "refused", "message": message}))
        self._answer(submission, message)

    def _in_trouble(self, attempts: list[ScheduledAttempt], error: GpuceError) -> None:
        reason = f"cannot hand it to {self._cluster.name} yet: {error}"
        self.pacing.unreachable(attempts[0].job.submission, reason)
        for attempt in attempts:
            attempt.report(OutOfTouch(reason))

    def _awaited(self, submission: Submission) -> StoredJob | None:
        return next((first for first in self._answers if first.id == submission.id), None)

    def _answer(self, submission: Submission, refusal: str | None) -> None:
        if first := self._awaited(submission):
            self._answers.pop(first).set_result(refusal)


def _await_submit_command(folder: str, timeout: float) -> bool:
    """Waits for one that has outlived its daemon. False if none was ever started for this batch."""
    os.makedirs(folder, exist_ok=True)
    with suppress(FileExistsError), open(f"{folder}/{_LOCK}", "x"):
        return False  # Nor can one be started now, by a host that was only stalled.
    if not os.path.exists(f"{folder}/script"):
        return False  # It was never written, or has been cleared away since its jobs ended.
    with open(f"{folder}/{_LOCK}", "r+", opener=_without_waiting) as lock:
        deadline = min(os.fstat(lock.fileno()).st_mtime, time.time()) + timeout
        while not disk.try_lock(lock.fileno()) and time.time() < deadline:
            time.sleep(0.1)
    return True


def _without_waiting(path: str, flags: int) -> int:
    """The batch's owner may have put a named pipe in a file's place."""
    return os.open(path, flags | os.O_NONBLOCK)


def _first_orders(folder: str) -> list[tuple[str, int, int]]:
    """For each batch of a submission: its tag, and the job and serial of its first task."""
    tags = filter(jobfiles.BATCH_FOLDER.fullmatch, jobfiles.listed(folder))
    return [(tag, *first) for tag in tags for first in _read_orders(f"{folder}/{tag}", 1)]


def _read_orders(folder: str, most: int) -> list[tuple[int, int]]:
    """The job and serial of each task. Orders that are not whole were never submitted."""
    try:
        with open(f"{folder}/orders", "rb", opener=_without_waiting) as orders:
            lines = islice(iter(partial(orders.readline, _MAX_ORDER_BYTES), b""), most)
            tokens = [_TOKEN.fullmatch(json.loads(line)["token"]) for line in lines]
        return [(int(token[1]), int(token[2])) for token in tokens if token] if all(tokens) else []
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError, RecursionError):
        return []


def _write(path: str, text: str, mode: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(os.fsencode(text))
        file.flush()
        os.fsync(file.fileno())
