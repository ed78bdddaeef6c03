"""Handing jobs to a host, exactly once.

Their files go first, so that a host which is out of reach leaves the jobs free to be cancelled or moved. Then
attempts are opened, and their batch is submitted under a key. Until the host has answered, it is asked for that
key and sent the same batch again.
"""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from gpuce.api import agent, calls
from gpuce.api.handover import MOST_IN_A_BATCH, HandedJob
from gpuce.connections.base import Connection
from gpuce.model.errors import GpuceError, Refused, Unreachable
from gpuce.model.job import Awaited, StoredJob, Submission, Wait
from gpuce.model.life import Acknowledged, Ended, NeverStarted, OutOfTouch
from gpuce.system.slices import in_slices
from gpuce.targets import jobfiles, keepers
from gpuce.targets.host import batches, files
from gpuce.targets.host.attempts import HandedAttempt, HostHandle
from gpuce.targets.host.batches import BatchNote
from gpuce.targets.host.link import HostLink
from gpuce.targets.target import Target

# How soon a submission is tried again after trouble such as a full disk there.
_PAUSE_SECONDS = 30
# Not every change that lets a dependant be handed over is told to this target.
_DEPENDANTS_SECONDS = 10
_MOST_WARNINGS = 20


class _Batch(NamedTuple):
    jobs: list[StoredJob]
    # By the host's ids: what all wait for, and what each alone does.
    common: list[Awaited]
    own: dict[int, list[int]]


class _Trouble(NamedTuple):
    reason: str
    until: float


class HostSubmitter:
    """`handed` is called when the host has stored a batch."""

    def __init__(self, target: Target[HostHandle], link: HostLink, handed: Callable[[], None]) -> None:
        self._target, self._queue, self._home = target, target.queue, target.site.home
        self._link, self._handed = link, handed
        self._turn = asyncio.Lock()
        # Each of these is by the submission's id. While its client waits, a refusal is kept for that client.
        self._awaited: dict[int, Refused | None] = {}
        self._troubles: dict[int, _Trouble] = {}
        self._accepted: set[int] = set()
        # The host would not keep its jobs waiting for others, so until this time they wait here.
        self._kept_waiting: dict[int, float] = {}
        self._dependants_at = 0.0

    @property
    def room(self) -> int:
        most: int = self._target.settings.max_queued
        return most - len(self._target.attempts)

    def obstacle(self, submission: Submission) -> Wait | None:
        if self._awaited.get(submission.id):
            return Wait("refused", f"{self._target.name} has refused it")
        trouble = self._troubles.get(submission.id)
        return Wait("unreachable", trouble.reason) if trouble and time.monotonic() < trouble.until else None

    async def accept(self, submission: Submission) -> None:
        """Returns once the host has all of it that it can be given now."""
        self._awaited.setdefault(submission.id, None)
        self._dependants_at = 0
        if self._link.fault is None:
            await self.dispatch()
        if refusal := self._awaited[submission.id]:
            raise refusal
        del self._awaited[submission.id]

    async def dispatch(self) -> None:
        async with self._turn:
            await self._settle_unsure()
            while self._link.is_worth_trying and self.room > 0 and (batch := await self._next_batch()):
                await self._hand_over(batch)
            if not self._queue.has_unfinished():
                self._troubles, self._accepted, self._kept_waiting = {}, set(), {}

    async def _next_batch(self) -> _Batch | None:
        heads = sorted(
            self._queue.line(self._target, 1), key=lambda job: job.submission.id not in self._awaited
        )
        for head in heads:
            following = self._queue.ready_from(
                head, int(min(self.room, self._queue.room(head, self._target)))
            )
            if jobs := [job for job in following if self._queue.room(job, self._target)]:
                return _Batch(jobs, [], {})
        if time.monotonic() >= self._dependants_at:
            self._dependants_at = time.monotonic() + _DEPENDANTS_SECONDS
            async for blocked in in_slices(self._queue.blocked(self._target)):
                if batch := await self._dependants(blocked):
                    self._dependants_at = 0
                    return batch
        return None

    async def _dependants(self, blocked: Iterator[StoredJob | None]) -> _Batch | None:
        """Those of one submission that wait only for jobs which the host has."""
        batch, size = None, 0.0
        async for job in in_slices(blocked):
            if job is None or not (room := self._queue.room(job, self._target)):
                continue
            if batch is None:
                common = self._on_the_host(self._queue.awaited(job, own=False))
                if common is None or time.monotonic() < self._kept_waiting.get(job.submission.id, 0):
                    return None
                batch, size = _Batch([], common, {}), min(room, self.room)
            is_alike = not batch.jobs or job.submission.revision == batch.jobs[0].submission.revision
            if is_alike and (own := self._on_the_host(self._queue.awaited(job, own=True))) is not None:
                batch.jobs.append(job)
                batch.own[job.id] = [one.id for one in own]
                if len(batch.jobs) >= size:
                    break
        return batch if batch and batch.jobs else None

    def _on_the_host(self, awaited: Iterator[Awaited]) -> list[Awaited] | None:
        """The same jobs by its ids, if it has them all."""
        found = []
        for one in islice(awaited, MOST_IN_A_BATCH + 1):
            job = attempt.job if (attempt := self._target.attempts.get(one.id)) else None
            if not (job and job.life and job.native_id) or job.stale or job.life.recall or job.cancelling:
                return None
            found.append(one._replace(id=int(job.native_id)))
        return found

    async def _hand_over(self, batch: _Batch) -> None:
        submission, settings = batch.jobs[0].submission, self._target.settings

        def send(connection: Connection) -> list[str]:
            context = jobfiles.read_context(submission, self._home)
            batches.provide_folder(submission, self._home)
            return files.send(connection, submission, context, settings, self._home)

        try:
            warnings = await self._link.use(send)
        except Refused as error:
            self._refuse(submission, self._open(submission, batch.jobs), error)
        except GpuceError as error:
            self._note_trouble(submission, error)
        else:
            if attempts := self._open(submission, batch.jobs):
                note = BatchNote(
                    key=attempts[0].handle["key"],
                    batch=batches.batch_of([one.job for one in attempts], batch.own),
                    attempts=[(one.job.id, one.job.serial) for one in attempts],
                    after=[one.id for one in batch.common if one.needs_success],
                    after_any=[one.id for one in batch.common if not one.needs_success],
                )
                await self._offer(attempts, note, warnings)

    def _open(self, submission: Submission, jobs: list[StoredJob]) -> list[HandedAttempt]:
        """For those of the jobs that no command has got to meanwhile."""
        queue, target = self._queue, self._target
        jobs = [
            job for job in jobs if job.submission.revision == submission.revision and queue.room(job, target)
        ]
        if not jobs:
            return []
        key, room = jobs[0].token_of(jobs[0].serial + 1), min(queue.room(jobs[0], target), len(jobs))
        return [
            queue.begin(job, target, HostHandle(key=key, place=place, earlier=0))
            for place, job in enumerate(jobs[: int(room)])
        ]

    async def _offer(self, attempts: list[HandedAttempt], note: BatchNote, warnings: list[str]) -> None:
        submission, settings = attempts[0].job.submission, self._target.settings
        await self._queue.durable()
        # A cancel cannot be sent before the jobs' ids there are known, and then must not come too late.
        stopped = {one.handle["place"] for one in attempts if one.job.cancelling}
        jobs: list[HandedJob] = [
            {**job, "held": place in stopped} for place, job in enumerate(note.batch["jobs"])
        ]
        sent = replace(note, batch={**note.batch, "jobs": jobs})

        def submit(connection: Connection) -> tuple[int, list[str]]:
            job = batches.whole(submission, jobfiles.read_context(submission, self._home), settings, sent)
            accepted = connection.call(agent.SUBMIT_THERE, job)
            return accepted["id"], accepted["warnings"][:_MOST_WARNINGS]

        try:
            await asyncio.to_thread(batches.write_note, submission, self._home, note)
            # A host that takes the submission over from now on finds the note, and sends the same batch.
            await keepers.confirm(self._home, submission)
            first_id, said = await self._link.use(submit)
        except Refused as error:
            if note.waits_for_others:
                self.keep_waiting(submission)
                self._close(attempts)
            else:
                self._refuse(submission, attempts, error)
        except (GpuceError, OSError) as error:
            self._note_trouble(submission, error)
            for attempt in attempts:
                attempt.report(OutOfTouch(str(error)))
        else:
            await self._record(
                attempts, first_id, [*warnings, *(f"on {self._target.name}: {one[:2000]}" for one in said)]
            )

    async def _settle_unsure(self) -> None:
        """The batches about which the host's answer has not come."""
        unsure: dict[str, list[HandedAttempt]] = defaultdict(list)
        for attempt in self._target.attempts.values():
            if attempt.job.native_id is None:
                unsure[attempt.handle["key"]].append(attempt)
        for key, attempts in unsure.items():
            submission = attempts[0].job.submission
            if self.obstacle(submission):
                continue
            try:
                if (note := await asyncio.to_thread(batches.read_note, submission, self._home, key)) is None:
                    self._close(attempts)
                elif self._link.is_worth_trying:
                    news = await self._link.call(
                        calls.FOLLOW, {"keys": [key], "jobs": [], "cursor": None, "timeout": 0}
                    )
                    found = news["batches"].get(key)
                    await (
                        self._record(attempts, found["id"], []) if found else self._offer(attempts, note, [])
                    )
            except (GpuceError, OSError) as error:
                self._note_trouble(submission, error)
                for attempt in attempts:
                    attempt.report(OutOfTouch(str(error)))

    async def _record(self, attempts: list[HandedAttempt], first_id: int, warnings: list[str]) -> None:
        """The warnings are kept with the first job that the host gets of a submission."""
        first = attempts[0].job
        said = () if first.submission.id in self._accepted else tuple(warnings)
        self._accepted.add(first.submission.id)
        self._troubles.pop(first.submission.id, None)
        async for attempt in in_slices(attempts):
            job = attempt.job
            code, reason = (
                self._queue.why_blocked(job) if job.blocked else ("queued", f"queued on {self._target.name}")
            )
            attempt.report(
                Acknowledged(str(first_id + attempt.handle["place"]), reason, code, said * (job is first))
            )
        self._dependants_at = 0
        self._handed()

    def keep_waiting(self, submission: Submission) -> None:
        """The host would not have its jobs wait for others, and is not asked again at once."""
        self._kept_waiting[submission.id] = time.monotonic() + _PAUSE_SECONDS

    def _refuse(self, submission: Submission, attempts: list[HandedAttempt], error: Refused) -> None:
        message = f"{self._target.name} refused the job: {error}"[:2000]
        if submission.id in self._awaited and submission.id not in self._accepted:
            self._awaited[submission.id] = type(error)(message)
            self._close(attempts)
        for attempt in attempts:
            attempt.report(Ended({"cause": "refused", "message": message}, again=False))

    def _close(self, attempts: list[HandedAttempt]) -> None:
        for attempt in attempts:
            attempt.report(NeverStarted())

    def _note_trouble(self, submission: Submission, error: Exception) -> None:
        """The link has a pause of its own."""
        if not isinstance(error, Unreachable):
            reason = f"cannot hand it to {self._target.name} yet: {error}"[:2000]
            self._troubles[submission.id] = _Trouble(reason, time.monotonic() + _PAUSE_SECONDS)
