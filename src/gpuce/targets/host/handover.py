"""Handing jobs to a host, exactly once.

Their files go first, so that a host which is out of reach leaves the jobs free to be cancelled or moved. Then
attempts are opened, and their batch is submitted once, under a key. If the answer is anything but its ids, the host
is asked to settle that key: either it has the batch, or it will never take it. Only then are the jobs free again.
"""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from gpuce.api import agent, calls
from gpuce.api.handover import QueueName
from gpuce.connections.answers import plain
from gpuce.connections.base import Connection
from gpuce.model.errors import GpuceError, Refused, Unreachable
from gpuce.model.job import Awaited, StoredJob, Submission, Wait
from gpuce.model.life import Acknowledged, Ended, NeverStarted, OutOfTouch, Report
from gpuce.system.slices import in_slices
from gpuce.targets import jobfiles, keepers
from gpuce.targets.host import batches, files
from gpuce.targets.host.attempts import HandedAttempt, HostHandle, is_elsewhere, other_node
from gpuce.targets.host.batches import Waits
from gpuce.targets.host.choosing import BatchChooser
from gpuce.targets.host.link import HostLink
from gpuce.targets.target import Target

# How soon a submission is tried again after trouble such as a full disk there.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60
_PAUSE_WHEN_FULL = 5
_MOST_WARNINGS = 20


class _Trouble(NamedTuple):
    reason: str
    pause: float
    until: float


class HostSubmitter:
    """`handed` is called when the host has stored a batch."""

    def __init__(self, target: Target[HostHandle], link: HostLink, handed: Callable[[], None]) -> None:
        self.chooser = BatchChooser(target)
        self._target, self._queue, self._home = target, target.queue, target.site.home
        self._link, self._handed = link, handed
        self._turn = asyncio.Lock()
        self._full_until = -inf
        # Each of these is by the submission's id. While its client waits, a refusal is kept for that client.
        self._awaited: dict[int, Refused | None] = {}
        self._troubles: dict[int, _Trouble] = {}
        self._warned: set[int] = set()

    def obstacle(self, submission: Submission) -> Wait | None:
        if self._awaited.get(submission.id):
            return Wait("refused", f"{self._target.name} has refused it")
        if time.monotonic() < self._full_until:
            return Wait("throttled", f"{self._target.name} allows you no more waiting jobs")
        return self._trouble(submission)

    async def accept(self, submission: Submission) -> None:
        """Returns once the host has all of it that it can be given now."""
        self._awaited.setdefault(submission.id, None)
        self.chooser.look_again()
        if self._link.fault is None:
            await self.dispatch()
        if refusal := self._awaited.pop(submission.id, None):
            # Its jobs stay here until they have been withdrawn, or have gone to another target.
            self._pause(submission, str(refusal), _LONGEST_PAUSE)
            raise refusal

    async def dispatch(self) -> None:
        async with self._turn:
            await self._settle_unsure()
            while self._link.is_worth_trying and (jobs := await self.chooser.next_jobs(self._awaited)):
                await self._hand_over(jobs)
            if not self._queue.has_unfinished():
                self._troubles, self._warned = {}, set()

    async def _hand_over(self, jobs: list[StoredJob]) -> None:
        submission, settings = jobs[0].submission, self._target.settings

        def send(connection: Connection) -> list[str]:
            batches.provide_folder(submission, self._home)
            return files.send(connection, submission, settings, self._home)

        try:
            news = await self._link.call(calls.FOLLOW, {"keys": [], "jobs": [], "cursor": None, "timeout": 0})
        except GpuceError as error:
            if not isinstance(error, Unreachable):  # The link has a pause of its own.
                self._note_trouble(submission, error)
            return
        if news["room"] is not None and not (jobs := jobs[: max(news["room"], 0)]):
            self._full_until = time.monotonic() + _PAUSE_WHEN_FULL
            return
        try:
            warnings = await self._link.use(send)
        except Refused as error:
            await self._refuse(*await self._open(submission, jobs, news["queue"]), error)
        except GpuceError as error:
            self._note_trouble(submission, error)
        else:
            await self._offer(*await self._open(submission, jobs, news["queue"]), warnings)

    async def _open(
        self, submission: Submission, jobs: list[StoredJob], there: QueueName
    ) -> tuple[list[HandedAttempt], Waits]:
        """For those of the jobs that no command has got to meanwhile.

        What a job waits for is looked up as its attempt is opened, since from then on that is not moved away.
        """
        queue, target, attempts = self._queue, self._target, list[HandedAttempt]()
        common: list[Awaited] | None = None
        key, room, each = "", 0.0, {}
        async for job in in_slices(jobs):
            if job.submission.revision != submission.revision or not queue.is_free(job, target):
                continue
            if (own := self.chooser.awaited_there(job, True, there["folder"])) is None:
                continue
            if not attempts:
                key, room = job.token_of(job.serial + 1), queue.room(job, target)
                common = self.chooser.awaited_there(job, False, there["folder"])
            if common is None or len(attempts) >= room:
                break
            each[job.id] = [one.id for one in own]
            handle = HostHandle(queue=there, key=key, place=len(attempts), earlier=0)
            attempts.append(queue.begin(job, target, handle))
        if not attempts and jobs[0].blocked:
            self.chooser.keep_waiting(submission)
        return attempts, Waits(common or [], each)

    async def _offer(self, attempts: list[HandedAttempt], waits: Waits, warnings: list[str]) -> None:
        if not attempts:
            return
        submission, settings = attempts[0].job.submission, self._target.settings

        def submit(connection: Connection) -> tuple[int, list[str]]:
            context = jobfiles.read_context(submission, self._home)
            accepted = connection.call(
                agent.SUBMIT_THERE, batches.whole(submission, context, settings, attempts, waits)
            )
            return accepted["id"], accepted["warnings"][:_MOST_WARNINGS]

        await self._queue.durable()
        try:
            await asyncio.to_thread(batches.write_note, submission, self._home, attempts)
            # A machine that takes the submission over from now on finds the attempts, and settles their key.
            await keepers.confirm(self._home, submission)
            first_id, said = await self._link.use(submit)
        except Refused as error:
            # Only the host's queue knows, since the refusal may be that of a repeat on the way to it.
            if await self._was_not_taken(attempts):
                await self._refuse(attempts, waits, error)
        except (GpuceError, OSError) as error:
            self._note_trouble(submission, error)
            await _report(attempts, OutOfTouch(str(error)))
        else:
            await self._record(
                attempts, first_id, [*warnings, *(f"on {self._target.name}: {plain(one)}" for one in said)]
            )

    async def _settle_unsure(self) -> None:
        """The batches about which the host's answer has not come."""
        unsure: dict[str, list[HandedAttempt]] = defaultdict(list)
        for attempt in self._target.attempts.values():
            if attempt.job.native_id is None:
                unsure[attempt.handle["key"]].append(attempt)
        for attempts in unsure.values():
            is_due = self._link.is_worth_trying and not self._trouble(attempts[0].job.submission)
            if is_due and await self._was_not_taken(attempts):
                await _report(attempts, NeverStarted())
                self.chooser.look_again()

    async def _was_not_taken(self, attempts: list[HandedAttempt]) -> bool:
        """True if it never will be. Any other outcome is reported."""
        name, handle = self._target.name, attempts[0].handle
        try:
            outcome = await self._link.call(calls.SETTLE, {"key": handle["key"]})
            if outcome["id"] is None and is_elsewhere(handle["queue"], outcome["queue"]):
                raise GpuceError(other_node(name, handle["queue"]))
        except GpuceError as error:
            if not isinstance(error, Unreachable):
                self._note_trouble(attempts[0].job.submission, error)
            await _report(attempts, OutOfTouch(str(error)))
            return False
        if outcome["id"] is not None:
            await self._record(attempts, outcome["id"], [])
        elif outcome["purged"] or outcome["queue"]["folder"] != handle["queue"]["folder"]:
            message = f"{name} no longer has it, and may have run it"
            await _report(attempts, Ended({"cause": "lost", "message": message}, again=False))
        else:
            return True
        return False

    async def _record(self, attempts: list[HandedAttempt], first_id: int, warnings: list[str]) -> None:
        """The warnings are kept with the first job that the host gets of a submission."""
        first, queued = attempts[0].job, Wait("queued", f"queued on {self._target.name}")
        said = () if first.submission.id in self._warned else tuple(warnings)
        self._warned.add(first.submission.id)
        self._troubles.pop(first.submission.id, None)
        async for attempt in in_slices(attempts):
            job = attempt.job
            code, reason = self._queue.why_blocked(job) if job.blocked else queued
            attempt.report(
                Acknowledged(str(first_id + attempt.handle["place"]), reason, code, said * (job is first))
            )
        self.chooser.look_again()
        self._handed()

    async def _refuse(self, attempts: list[HandedAttempt], waits: Waits, error: Refused) -> None:
        if not attempts:
            return
        submission, message = (
            attempts[0].job.submission,
            f"{self._target.name} refused the job: {error}"[:2000],
        )
        others = (one.job for one in self._target.attempts.values() if one.job.native_id)
        report: Report = NeverStarted()
        if waits.common or any(waits.each.values()):
            self.chooser.keep_waiting(submission)
        elif any(job.submission.id == submission.id for job in others):
            # It has taken jobs like these, so it may only lack room for more.
            self._note_trouble(submission, error)
        elif submission.id in self._awaited:
            self._awaited[submission.id] = type(error)(message)
        else:
            report = Ended({"cause": "refused", "message": message}, again=False)
        await _report(attempts, report)

    def _trouble(self, submission: Submission) -> Wait | None:
        trouble = self._troubles.get(submission.id)
        return Wait("unreachable", trouble.reason) if trouble and time.monotonic() < trouble.until else None

    def _note_trouble(self, submission: Submission, error: Exception) -> None:
        last = self._troubles.get(submission.id)
        reason = (
            str(error)
            if isinstance(error, Unreachable)
            else f"{self._target.name} cannot take it yet: {error}"
        )
        self._pause(submission, reason, min(2 * last.pause, _LONGEST_PAUSE) if last else _FIRST_PAUSE)

    def _pause(self, submission: Submission, reason: str, seconds: float) -> None:
        self._troubles[submission.id] = _Trouble(reason[:2000], seconds, time.monotonic() + seconds)


async def _report(attempts: list[HandedAttempt], report: Report) -> None:
    async for attempt in in_slices(attempts):
        attempt.report(report)
