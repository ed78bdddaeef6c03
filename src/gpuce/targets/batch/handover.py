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
import os
import re
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec

from gpuce.model.attempt import BatchAllocation, Context
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import Job
from gpuce.model.states import State
from gpuce.shepherd import files
from gpuce.shepherd.environment import named_variables
from gpuce.system import disk, owners
from gpuce.targets.batch.bundle import bundle
from gpuce.targets.batch.cluster import Cluster
from gpuce.targets.batch.pacing import Pacing
from gpuce.targets.batch.scheduler import Batch, Scheduler
from gpuce.targets.batch.shell import CommandFailed
from gpuce.targets.orders import files_of, order_for
from gpuce.targets.quota import Quota

# Locked by the submit command for as long as it lives, which may be longer than the daemon.
_LOCK = "submitting"
# A scheduler may still act on a request whose sender has given up.
_SETTLE_SECONDS = 3.0
# A scheduler that would not take even one job is left alone for this many of its poll intervals.
_FULL_INTERVALS = 6


class _Full(Refused):
    """The scheduler takes no more jobs, or not so many at once."""


def names_for(job: Job, serial: int) -> tuple[str, str]:
    """The name and tag of the batch that starts with this job."""
    tag = "g" + hashlib.sha256(f"{job.submission.tag}.{job.id}.{serial}".encode()).hexdigest()[:13]
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", job.spec.name or job.name).lstrip("0123456789_-")[:24]
    return f"{readable or 'job'}.{tag}", tag


def make_batch(cluster: Cluster, scheduler: Scheduler, jobs: Sequence[Job], context: Context) -> Batch:
    site, first = cluster.site, jobs[0]
    name, tag = names_for(first, first.serial)
    allocation: BatchAllocation = {
        "target": cluster.name,
        "assignment": msgspec.to_builtins(scheduler.assignment),
        "outer": cluster.outer(scheduler),
        "inbox": cluster.inbox if scheduler.shared_folder else None,
        "device_wait": float(cluster.settings.device_wait),
    }
    orders = [order_for(job, site.home, site.settings) for job in jobs]
    for order in orders:
        order["allocation"] = allocation
    return Batch(
        name=name,
        tag=tag,
        spec=first.spec,
        words=first.submission.terms["words"],
        folder=f"{site.home.submission_folder(first.submission.id)}/{tag}",
        orders=orders,
        variables=[named_variables(order, context) for order in orders],
        settings=cluster.settings,
    )


def array_limit(job: Job) -> int:
    return int(job.submission.terms["max_array"])


class HandoverLoop:
    """`handed` is called when the scheduler has new jobs."""

    def __init__(self, cluster: Cluster, handed: Callable[[], None]) -> None:
        self.pacing = Pacing()
        self.woken = asyncio.Event()
        self._cluster = cluster
        self._ledger = cluster.site.ledger
        self._handed = handed
        # For each submission whose client waits, the first word from the scheduler: a refusal, or None.
        self._answers: dict[int, asyncio.Future[str | None]] = {}
        self._absent_since: dict[str, float] = {}

    async def first_answer(self, submission: int) -> str | None:
        self._answers.setdefault(submission, asyncio.get_running_loop().create_future())
        self.woken.set()
        return await asyncio.shield(self._answers[submission])

    async def run(self) -> None:
        while True:
            self.woken.clear()
            unsure = await self._look_for_unsure()
            while jobs := self._next_batch():
                await self._hand_over(jobs)
            # The others wait in gpuce, so their clients need not.
            for submission in list(self._answers):
                self._answer(submission, None)
            if hindered := unsure or self.pacing.in_force or not self._cluster.site.room.enough():
                await asyncio.sleep(0.2)
            with suppress(TimeoutError):
                async with asyncio.timeout(1 if hindered else 30):
                    await self.woken.wait()

    def open_jobs(self) -> list[Job]:
        return self._cluster.site.open_jobs(self._cluster.name)

    def _next_batch(self) -> list[Job]:
        site = self._cluster.site
        heads = self._ledger.jobs.heads(self._cluster.name, 1)
        if not heads and all(job.native_id is not None for job in self.open_jobs()):
            self.pacing = Pacing()
        if not heads or self._cluster.name in site.drains or not site.room.enough():
            return []
        queued = Counter(job.submission.id for job in self.open_jobs())
        room = self._cluster.settings.max_queued - queued.total()
        # A client that waits goes before the rest of a long sweep.
        waited_for = [job for first in self._answers if (job := self._ledger.jobs.get(first)) and job.ready]
        others = sorted((jobs[0] for jobs in heads.values()), key=lambda job: (-job.spec.priority, job.id))
        quota = Quota(site)
        for head in waited_for + others:
            size, limit = (
                min(array_limit(head), room, self.pacing.room(head.submission)),
                head.spec.max_running,
            )
            natively = head.submission.terms["throttles"] and not queued[head.submission.id]
            if limit and not natively:
                size = min(size, limit - queued[head.submission.id])
            if (size := int(min(size, quota.room(head)))) > 0:
                clause = "id BETWEEN ? AND ? AND +lane IS NOT NULL ORDER BY id LIMIT ?"
                return self._ledger.jobs.where(clause, head.id, head.submission.ids[-1], size)
        return []

    async def _hand_over(self, jobs: list[Job]) -> None:
        name, tag = names_for(jobs[0], jobs[0].serial + 1)
        for task, job in enumerate(jobs, 1):
            self._ledger.begin(job, {"batch": tag, "name": name, "task": task, "size": len(jobs)})
        await self._ledger.database.durable()
        try:
            self._record(jobs, await self._cluster.call_for(jobs[0], self._submit, jobs))
        except Refused as error:
            if isinstance(error, _Full) and self._wait_for_room(jobs, str(error)):
                return
            self._refused(jobs, f"{self._cluster.name} refused the job: {error}")
        except GpuceError as error:
            self._in_trouble(jobs, error)
        self._answer(jobs[0].submission.id, None)

    def _submit(self, jobs: list[Job]) -> list[str]:
        cluster = self._cluster
        context = cluster.context(jobs[0].submission)
        scheduler, shell = cluster.session(context["environ"])
        batch = make_batch(cluster, scheduler, jobs, context)
        os.makedirs(batch.folder, exist_ok=True)
        with owners.acting_as(os.geteuid()):
            shepherd = bundle(cluster.site.home) if scheduler.runs_shepherd else None
            os.makedirs(cluster.inbox, exist_ok=True)
            os.chmod(cluster.inbox, 0o1733 if cluster.site.home.system else 0o700)
        shell = dataclasses.replace(shell, cwd=batch.folder)
        if shepherd is not None:
            os.symlink(os.path.relpath(shepherd, batch.folder), f"{batch.folder}/shepherd.pyz")
        scheduler.prepare(shell, batch)
        handover = scheduler.render(batch)
        _write(f"{batch.folder}/orders", "".join(json.dumps(order) + "\n" for order in batch.orders), 0o600)
        _write(f"{batch.folder}/script", handover.text, 0o700)
        with open(f"{batch.folder}/{_LOCK}", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            disk.sync_folder(batch.folder)
            try:
                ids = scheduler.submit(dataclasses.replace(shell, keep=(lock.fileno(),)), batch, handover)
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

    async def _look_for_unsure(self) -> bool:
        """Settles attempts that have no native id. Returns whether any are left."""
        batches: dict[str, list[Job]] = defaultdict(list)
        for job in self.open_jobs():
            if job.native_id is None:
                batches[job.handle["batch"]].append(job)
        for tag, jobs in batches.items():
            if not self.pacing.room(jobs[0].submission):
                continue
            try:
                tried, ids = await self._cluster.call_for(jobs[0], self._find, jobs[0])
                if ids:
                    self._record(jobs, ids)
                elif (
                    not tried
                    or time.monotonic() - self._absent_since.setdefault(tag, time.monotonic())
                    > _SETTLE_SECONDS
                ):
                    self._absent_since.pop(tag, None)
                    await self._give_up_on(jobs)
            except GpuceError as error:
                self._in_trouble(jobs, error)
        return bool(batches)

    def _find(self, job: Job) -> tuple[bool, list[str] | None]:
        """Whether a submit command was ever started for the job's batch, and the batch's ids if it has any."""
        folder = self._cluster.batch_folder(job)
        try:
            with open(f"{folder}/{_LOCK}", "r+") as lock:
                deadline = os.fstat(lock.fileno()).st_mtime + self._cluster.settings.command_timeout
                while not disk.try_lock(lock.fileno()) and time.time() < deadline:
                    time.sleep(0.1)
        except FileNotFoundError:
            return False, None
        scheduler, shell = self._cluster.session_of(job.submission)
        shell = dataclasses.replace(shell, cwd=folder)
        return True, scheduler.find(shell, job.handle["name"], job.handle["size"])

    async def _give_up_on(self, jobs: list[Job]) -> None:
        paths = [files_of(job, self._cluster.site.home) for job in jobs]
        voided = await self._cluster.call_for(jobs[0], lambda: [files.void(path) for path in paths])
        for job, never_ran in zip(jobs, voided, strict=True):
            if never_ran:
                self._ledger.void(job)
            else:
                # It ran, and the scheduler has forgotten it since. Its files will tell how it ended.
                self._record([job], [""] * job.handle["size"])

    def _record(self, jobs: list[Job], ids: list[str]) -> None:
        self.pacing.accepted(jobs[0].submission, len(jobs))
        for job in jobs:
            job.native_id, job.stale = ids[job.handle["task"] - 1], False
            self._ledger.jobs.save(job)
            self._ledger.move(job, job.state, f"queued on {self._cluster.name}", "queued")
        self._handed()

    def _wait_for_room(self, jobs: list[Job], said: str) -> bool:
        """Takes the jobs back, to offer fewer or later. Returns False if their client had better be refused."""
        submission, cluster = jobs[0].submission, self._cluster
        # With no other job of the owner's there, the limit may be zero, as for a missing account.
        owned = sum(job.submission.owner.uid == submission.owner.uid for job in self.open_jobs())
        if owned == 1 and submission.id in self._answers:
            return False
        reason = f"{cluster.name} takes no more jobs for now: {said}"
        self.pacing.full(submission, len(jobs), reason, _FULL_INTERVALS * cluster.settings.poll_interval)
        for job in jobs:
            self._ledger.void(job)
        return True

    def _refused(self, jobs: list[Job], message: str) -> None:
        if jobs[0].submission.id in self._answers:
            for job in jobs:
                self._ledger.void(job)
            # Until the submission is withdrawn, none of it may be handed over again.
            for job in self._ledger.jobs.each(jobs[0].submission.ids, "lane IS NOT NULL"):
                self._ledger.move(job, State.FAILED, message, "refused")
            self._answer(jobs[0].submission.id, message)
        else:
            for job in jobs:
                self._ledger.finish(job, {"cause": "refused", "message": message})

    def _in_trouble(self, jobs: list[Job], error: GpuceError) -> None:
        reason = f"cannot hand it to {self._cluster.name} yet: {error}"
        self.pacing.unreachable(jobs[0].submission, reason)
        for job in jobs:
            job.stale = True
            self._ledger.move(job, job.state, reason, "unreachable")

    def _answer(self, submission: int, refusal: str | None) -> None:
        if answer := self._answers.pop(submission, None):
            answer.set_result(refusal)


def _write(path: str, text: str, mode: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(os.fsencode(text))
        file.flush()
        os.fsync(file.fileno())
