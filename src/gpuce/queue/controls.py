"""Cancel, hold, release, suspend, resume, retry, update and purge, on any number of jobs."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext

from gpuce.api.handover import GIVEN_BACK
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.ids import IdRanges
from gpuce.model.job import Principal, StoredJob, Submission
from gpuce.model.states import FINAL, ON_REQUEST, UNFINISHED, UNSTARTED, VERBS, State
from gpuce.model.units import counted
from gpuce.queue import updates
from gpuce.queue.dependencies import Needs
from gpuce.queue.queue import Queue
from gpuce.store.selection import Selection
from gpuce.system.slices import in_slices

# States in which there is nothing left for a command to do, so that repeating it is no error.
_ALREADY = {
    "cancel": FINAL,
    "hold": {State.HELD},
    "release": UNFINISHED,
    "suspend": {State.SUSPENDED},
    "resume": {State.RUNNING},
}
# A job that was last seen in this state may have left it since, by a scheduler's own command.
_AIMS = {"hold": State.HELD, "release": State.WAITING, "suspend": State.SUSPENDED, "resume": State.RUNNING}
_MAX_PROBLEMS = 10
# Each leaves a receipt, and showing a job reads them all.
_MAX_ATTEMPTS = 2000
_OLD_FILES = "the job runs the project's files as they were at submission; to run your edits, submit it anew"


class Control:
    """One command. It acts on the jobs that its verb applies to; one that was named, and is not such, is a problem.

    `asked_at` is when it was first given, since it is given again if the daemon dies before it answers.
    `reason` is for a cancel. A job that is cancelled `by` someone other than its owner names them instead.
    `revise` is for an update, and for a retry with options.
    """

    def __init__(
        self,
        queue: Queue,
        verb: str,
        selection: Selection,
        asked_at: float,
        reason: str = ON_REQUEST,
        by: Principal | None = None,
        revise: updates.JobChange | None = None,
    ) -> None:
        self.changed = IdRanges()
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self._revise = revise
        # The jobs that now have each revision of each submission.
        self._revised: dict[tuple[int, str], IdRanges] = defaultdict(IdRanges)
        # A few of the retried jobs that others have waited for.
        self._with_dependants: list[StoredJob] = []
        self._queue, self._verb, self._selection, self._asked_at = queue, verb, selection, asked_at
        self._reason, self._by = reason, by
        # Of the submission that is being retried.
        self._needs = Needs(0)

    async def carry_out(self) -> None:
        queue, stopping = self._queue, self._verb in ("cancel", "hold") or self._revise is not None
        with queue.admission.keeping_back(self._selection) if stopping else nullcontext():
            # Those that run hear first, however many wait.
            running = self._selection.with_open_attempts()
            await self._refresh([job for job in running if job.state is _AIMS.get(self._verb)])
            done = {job.id for job in running if job.state in VERBS[self._verb]}
            await self._on_attempts(running)
            if self._verb in ("hold", "release"):
                # A target may have given some back meanwhile, as for a move.
                done -= {job.id for job in running if job.life is None and job.state in VERBS[self._verb]}
            async for page in self._selection.pages():
                await self._on_jobs([job for job in page if job.id not in done])
            await updates.note(queue, self._revised)
        queue.wake_all()
        left = {
            word: None for job in self._with_dependants for word in queue.prerequisites.cancelled_with(job)
        }
        if words := " ".join(list(left)[:_MAX_PROBLEMS]):
            self.warnings.append(
                f"what waited for it is still cancelled; `gpuce retry {words}` restores that"
            )

    async def _refresh(self, jobs: Sequence[StoredJob]) -> None:
        for name, its_jobs in _by_target(jobs).items():
            try:
                target = self._queue.targets.get(name)
                await target.refresh(
                    [target.attempts[job.id] for job in its_jobs if job.id in target.attempts]
                )
            except GpuceError as error:
                self._problem(f"cannot tell whether there is a job to {self._verb} on {name}: {error}")

    async def _on_attempts(self, jobs: Sequence[StoredJob]) -> None:
        if self._verb == "cancel":
            async for job in in_slices(job for job in jobs if job.state in VERBS["cancel"]):
                self._queue.cancel(job, self._reason_for(job))
                self.changed.update([job.id])
            return
        if self._verb == "update":
            alike: dict[object, list[StoredJob]] = defaultdict(list)
            for job in jobs:
                # A target may do for waiting jobs what it refuses for running ones.
                alike[job.submission.id, job.submission.revision, job.state in UNSTARTED].append(job)
            for some in alike.values():
                try:
                    await self._update_attempts(some)
                except GpuceError as error:
                    self._problem(error)
            return
        for name, its_jobs in _by_target([job for job in jobs if job.state in VERBS[self._verb]]).items():
            try:
                target = self._queue.targets.get(name)
                await target.control(
                    self._verb, [target.attempts[job.id] for job in its_jobs if job.id in target.attempts]
                )
                async for job in in_slices(its_jobs):
                    if self._verb != "hold" or job.state is not State.RUNNING:
                        self.changed.update([job.id])
                    elif job.id in self._selection.named:
                        self._problem(_wrong_state("hold", job))
                    self._queue.renew_recall(job)
            except GpuceError as error:
                self._problem(error)

    async def _update_attempts(self, jobs: list[StoredJob]) -> None:
        assert self._revise is not None
        before, after = jobs[0].submission, await self._revise(jobs[0])
        async for job in in_slices(jobs[1:]):
            await self._revise(job)  # A site has rules for each job too.
        updated = await updates.prepare(self._queue, jobs, before, after, self._revise.changes)
        async for job in in_slices(updated.ready):
            if job.state not in FINAL:
                self._apply_revision(job, before, after)
                self.changed.update([job.id])
        is_asked_for = any(
            job.id in self._selection.named or job.state in UNSTARTED for job in {*jobs} - {*updated.ready}
        )
        for problem in updated.problems:
            self._problem(problem) if is_asked_for else self.warnings.append(f"not changed: {problem}")
        if updated.taken_back:
            moved = counted(updated.taken_back, "job")
            self.warnings.append(f"{before.spec.target} gets {moved} anew, so the wait there starts again")
        for job in updated.too_late:
            if job.id in self._selection.named:
                self._problem(f"job {job.id} has started, {updated.why}")
        if unnamed := [job.id for job in updated.too_late if job.id not in self._selection.named]:
            more = f" and {counted(len(unnamed) - 1, 'other')}" * (len(unnamed) > 1)
            self.warnings.append(f"not changed: job {unnamed[0]}{more}. It has started, {updated.why}")

    def _apply_revision(self, job: StoredJob, before: Submission, after: Submission) -> None:
        if job.submission.revision != before.revision:
            raise Refused(f"job {job.id} was changed by another command meanwhile; look at it, and try again")
        if after.revision != before.revision:
            self._queue.revise(job, after)
        self._revised[after.id, after.revision].update([job.id])

    async def _on_jobs(self, jobs: list[StoredJob]) -> None:
        acted = []
        async for job in in_slices(jobs):
            try:
                if await self._act(job):
                    acted.append(job)
            except GpuceError as error:
                self._problem(error)
        if self._verb == "purge":
            acted, problems, warnings = await self._queue.cleaner.purge(acted)
            self.warnings += warnings
            for problem in problems:
                self._problem(problem)
        self.changed.update(job.id for job in acted)

    async def _act(self, job: StoredJob) -> bool:
        """Whether the command has had its effect on the job or, for a purge, is to have it."""
        verb, ledger = self._verb, self._queue.ledger
        if verb == "retry" and self._retried_already(job):
            return True
        before = after = job.submission
        if self._revise and job.state in VERBS[verb]:
            after = await self._revise(job)
        if verb == "retry" and job.state in VERBS[verb]:
            await self._check_retry(job)
        if job.id in self._queue.cleaner.purging or not self._queue.store.jobs.is_stored(job):
            return False
        if verb == "retry" and job.reason_code == GIVEN_BACK and job.submission.origin:
            if job.id in self._selection.named:
                raise Refused(f"job {job.id} was taken back by its submitter, who may have run it elsewhere")
            return False
        if job.state not in VERBS[verb]:
            if job.id in self._selection.named and job.state not in _ALREADY.get(verb, ()):
                raise Refused(_wrong_state(verb, job))
            return False
        if job.life is not None:
            return False  # It has started since the command was given.
        if self._revise:
            self._apply_revision(job, before, after)
        if verb == "cancel":
            ledger.cancel(job, self._reason_for(job))
        elif verb == "hold":
            ledger.hold(job)
        elif verb == "release":
            ledger.release(job)
        elif verb == "retry":
            ledger.retry(job, blocked=self._queue.prerequisites.blocks(job))
            if job.submission.project and _OLD_FILES not in self.warnings:
                self.warnings.append(_OLD_FILES)
            if len(self._with_dependants) < _MAX_PROBLEMS and self._queue.store.dependencies.has_dependants(
                job.id
            ):
                self._with_dependants.append(job)
        return True

    def _retried_already(self, job: StoredJob) -> bool:
        # An event in the future is an old one, from before the clock was set back.
        events = self._queue.store.history.events(job)
        return any(event == "retry" and self._asked_at <= at <= time.time() for at, event in events)

    async def _check_retry(self, job: StoredJob) -> None:
        if job.spec.foreground:
            raise Refused(f"job {job.id} ran in the foreground; start it again with `gpuce run`")
        if job.attempts >= _MAX_ATTEMPTS:
            raise Refused(f"job {job.id} has had the limit of {_MAX_ATTEMPTS:,} attempts; submit it anew")
        await self._queue.prerequisites.settled()
        if self._needs.submission != job.submission.id:
            self._needs = await self._queue.prerequisites.needs_of(job.submission)
        if (upon := self._needs.unmet or self._queue.prerequisites.own_unmet(job)) is not None:
            raise Refused(f"job {job.id} needs job {upon} to succeed; retry that one too")

    def _problem(self, problem: GpuceError | str) -> None:
        if len(self.problems) < _MAX_PROBLEMS and str(problem) not in self.problems:
            self.problems.append(str(problem))

    def _reason_for(self, job: StoredJob) -> str:
        if self._by is not None and self._by.uid != job.submission.owner.uid:
            return f"cancelled by {self._by.user}"
        return self._reason


def _by_target(jobs: Sequence[StoredJob]) -> dict[str, list[StoredJob]]:
    by_target = defaultdict(list)
    for job in jobs:
        if job.life is not None:
            by_target[job.life.target].append(job)
    return by_target


def _wrong_state(verb: str, job: StoredJob) -> str:
    remedy = {
        ("hold", State.RUNNING): "; `gpuce suspend` pauses a running job",
        ("suspend", State.WAITING): "; `gpuce hold` keeps a waiting job back",
    }.get((verb, job.state), "; cancel it first" if verb == "purge" else "")
    if verb == "update":
        return f"cannot update job {job.id}: it has ended" + "; `gpuce retry` takes options too" * (
            job.state in VERBS["retry"]
        )
    if VERBS[verb] == FINAL:
        return f"cannot {verb} job {job.id}: it has not ended{remedy}"
    *others, last = sorted(VERBS[verb])
    wanted = f"{', '.join(others)} or {last}" if others else last
    return f"cannot {verb} job {job.id}: its state is {job.state}, not {wanted}{remedy}"
