"""Deleting what is no longer wanted: purged jobs, withdrawn submissions, and variables that no job can need.

Files go before rows. That frees a full disk, and a crash then leaves no secret without its job.
"""

from __future__ import annotations

import asyncio
import logging
import os
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple, ParamSpec

from msgspec.structs import replace

from gpuce.home import Home
from gpuce.model.errors import GpuceError
from gpuce.model.job import StoredJob, Submission
from gpuce.model.states import FINAL, UNFINISHED, VERBS, State
from gpuce.queue import records
from gpuce.queue.ledger import Ledger
from gpuce.queue.notices import Notices
from gpuce.queue.targets import Targets
from gpuce.store import names
from gpuce.store.chores import Chore
from gpuce.store.jobs import Criteria
from gpuce.store.selection import Selection
from gpuce.store.store import Store
from gpuce.store.tallies import EVERY_ID
from gpuce.system import export, owners, ownertasks
from gpuce.system.ownertasks import OwnerTasks
from gpuce.system.slices import in_slices
from gpuce.targets import jobfiles, workspaces
from gpuce.targets.target import Site

log = logging.getLogger(__name__)

P = ParamSpec("P")

_PURGE_EVERY_SECONDS = 3600
# So many jobs' files are deleted in one step, which shows that they still answer.
_JOBS_IN_A_STEP = 100
# What the deletion of a page of jobs may add to the store's log.
_BYTES_TO_DELETE = 1 << 20


class Purged(NamedTuple):
    jobs: list[StoredJob]
    problems: list[str]
    warnings: list[str]

    def add(self, more: Purged) -> None:
        self.jobs.extend(more.jobs)
        self.problems.extend(more.problems)
        self.warnings.extend(more.warnings)


class Cleaner:
    def __init__(
        self, site: Site, store: Store, ledger: Ledger, arriving: set[int], notices: Notices, targets: Targets
    ) -> None:
        # The jobs whose files are being deleted.
        self.purging: set[int] = set()
        self._site, self._store, self._ledger = site, store, ledger
        self._arriving, self._notices, self._targets = arriving, notices, targets
        self._unneeded: dict[int, deque[Chore]] = defaultdict(deque)
        self._forgetting = OwnerTasks(site.spawn)
        # The users for whom a purge has stopped waiting, while it goes on.
        self._hung: set[int] = set()
        self._woken = asyncio.Event()
        for chore in store.chores.pending("forget_variables"):
            submission = store.submissions.containing(chore.subject)
            self._unneeded[submission.owner.uid if submission else os.geteuid()].append(chore)
        self._last_purged: Submission | None = None
        ledger.listeners.append(self._changed)
        notices.listeners.append(self._note_if_unneeded)
        ledger.allocations.listeners.append(lambda allocation: self._note_if_unneeded(allocation.submission))

    async def run(self) -> None:
        self._site.spawn(self._purge_by_age())
        while True:
            self._woken.clear()
            for uid in self._unneeded:
                self._forgetting.start(uid, self._forget_variables, uid)
            await self._woken.wait()

    async def purge(self, jobs: Sequence[StoredJob]) -> Purged:
        """Takes jobs in the order of their ids, and passes over any retried or purged since they were chosen."""
        purged, owned = Purged([], [], []), defaultdict(list)
        for job in jobs:
            owned[job.submission.owner.uid].append(job)
        if self._site.home.system:
            await asyncio.gather(*(self._purge_on_site(uid, own, purged) for uid, own in owned.items()))
        else:
            purged.add(await self._purge(jobs))
        return purged

    async def _purge_on_site(self, uid: int, jobs: list[StoredJob], purged: Purged) -> None:
        """Only their owner waits for files that hang."""
        home, shared = self._site.home, self._site.settings.system.shared_folder
        patience = None if uid == owners.current_uid() else ownertasks.PATIENCE_SECONDS
        steps = asyncio.Queue[Purged | None]()

        async def work() -> None:
            for start in range(0, len(jobs), _JOBS_IN_A_STEP):
                step = Purged(jobs[start : start + _JOBS_IN_A_STEP], [], [])
                if shared:
                    with owners.on_behalf_of(uid):
                        step = await asyncio.to_thread(_within_reach, step.jobs, home, shared)
                done = await self._purge(step.jobs)
                steps.put_nowait(done._replace(problems=step.problems + done.problems))
            self._hung.discard(uid)
            steps.put_nowait(None)

        with suppress(TimeoutError):
            if patience is None or uid not in self._hung:
                self._site.spawn(work())
                while step := await asyncio.wait_for(steps.get(), patience):
                    purged.add(step)
                return
        if steps.empty():
            self._hung.add(uid)
        purged.problems.append(f"not all jobs are purged yet, since {ownertasks.hung_files(uid)}")

    async def _purge(self, jobs: Sequence[StoredJob]) -> Purged:
        purged = Purged([], [], [])
        jobs = [
            job
            for job in jobs
            if job.state in FINAL and job.id not in self.purging and self._store.jobs.is_stored(job)
        ]
        self.purging.update(job.id for job in jobs)
        for _, group in groupby(jobs, lambda job: job.submission.id):
            some = list(group)
            submission = some[0].submission
            await self._notices.until_read(submission.id)
            try:
                purged.warnings.extend(
                    await self._clear_targets(some) + await self._empty_workspace(some[-1])
                )
            except GpuceError as error:
                log.warning("job %d is not purged: %s", some[0].id, error)
                purged.problems.append(f"job {some[0].id} is not purged: {error}")
                self.purging.difference_update(job.id for job in some)
                continue
            purged.jobs.extend(some)
            if submission is not self._last_purged:
                # Restored from its record, a purged job would look as if it had never run.
                await _as(os.geteuid(), records.remove, self._site.home, submission.id)
                self._last_purged = submission
            if submission.count > 1 and submission.id not in self._arriving:
                await _as(os.geteuid(), records.note_purge, self._site.home, submission.id, some)
            if with_files := [job for job in some if jobfiles.may_have_files(job)]:
                await _as(submission.owner.uid, jobfiles.remove, with_files, self._site.home)
            async for job in in_slices(some):
                self._ledger.delete(job)
                self.purging.remove(job.id)
            if submission.id in self._arriving:
                continue
            if self._store.tallies.any(tuple(State), submission.id):
                self._note_if_unneeded(submission)
            elif self._ledger.allocations.of(submission.id):
                self._site.spawn(self.withdraw(submission))  # Its purge need not wait for them.
            else:
                await self._remove(submission)
        return purged

    async def _empty_workspace(self, job: StoredJob) -> list[str]:
        """Brings back what is only in its copy of the project, unless others of its sweep will. Returns warnings."""
        submission = job.submission
        if (
            submission.project is None
            or not (submission.spec.snapshot or submission.places)
            or submission.id in self._arriving
            or self._store.tallies.any(UNFINISHED, submission.id)
        ):
            return []
        try:
            with owners.on_behalf_of(submission.owner.uid):
                return await asyncio.to_thread(workspaces.bring_back, job, self._site.home, is_last=True)
        except GpuceError as error:
            raise GpuceError(f"{error}. To give them up, delete that folder") from None

    async def _clear_targets(self, jobs: list[StoredJob]) -> list[str]:
        """What they keep of a submission goes with its last jobs."""
        submission, warnings = jobs[0].submission, []
        if sum(tally.jobs for tally in self._store.tallies.of(submission.id)) == len(jobs):
            for name in filter(self._site.settings.is_host, submission.targets):
                there = self._store.submissions.get(submission.id, submission.places.get(name, ""))
                job = replace(jobs[-1], submission=there)
                warnings += await self._targets.get(name).purge(job, submission.id in self._arriving)
        return warnings

    def withdraw(self, submission: Submission) -> Coroutine[None, None, None]:
        """Forgets one that was never acknowledged, or has no job left. From this call on, none of its jobs starts."""
        self._arriving.add(submission.id)
        if self._store.submissions.is_whole(submission.id):
            self._store.submissions.set_whole(submission.id, False)
        return self._withdraw(submission)

    async def _withdraw(self, submission: Submission) -> None:
        await _as(os.geteuid(), records.remove, self._site.home, submission.id)
        async for page in Selection(self._store, [submission.ids], Criteria()).pages():
            await self._room_to_delete()
            async for job in in_slices(page):
                if job.state not in FINAL:
                    self._ledger.discard(job, "its submission was withdrawn")
            await self._purge(page)
        # They are followed by its files and variables, and charged to its owner.
        await self._ledger.allocations.until_settled(submission.id)
        await self._room_to_delete()
        await self._remove(submission)
        self._arriving.remove(submission.id)

    async def _room_to_delete(self) -> None:
        """Deleting rows takes room too. A daemon that fails for want of it never hears the purge that makes some."""
        while not self._site.reserve.enough():
            await self._store.database.durable()
            with owners.on_behalf_of(os.geteuid()):
                if await asyncio.to_thread(_has_room, self._site.home.local):
                    return
            await asyncio.sleep(1)

    async def _remove(self, submission: Submission) -> None:
        if not self._store.submissions.exists(submission.id):
            return  # Another purge finished it at the same time.
        home, key = self._site.home, self._store.submissions.key(submission.id).name
        if submission.origin and submission.id not in self._arriving:
            # Its submitter may never have heard that it was taken, and must not be told that it was not.
            await _as(os.geteuid(), names.close_key, home, key, names.PURGED)
            if not self._store.submissions.exists(submission.id):
                return
        self._store.submissions.set_whole(submission.id, False)
        taken_again = self._store.submissions.with_key(key) is not None
        uid = submission.owner.uid
        await _as(uid, remove_files, home, submission.id, uid, None if taken_again else key)
        async for _ in in_slices(self._store.dependencies.clear(submission.id)):
            pass
        self._store.submissions.delete(submission.id)

    async def _purge_by_age(self) -> None:
        purged_for: tuple[float | None, float] = None, 0
        while True:
            age = self._site.settings.daemon.purge_after
            if age is not None and purged_for != (due := (age, time.monotonic() // _PURGE_EVERY_SECONDS)):
                purged_for = due
                old = Criteria(ended_before=time.time() - age)
                async for page in Selection(self._store, [EVERY_ID], old).pages():
                    await self.purge(page)
            await asyncio.sleep(1)

    def _changed(self, job: StoredJob) -> None:
        if job.state is State.SUCCEEDED or (job.spec.foreground and job.state in FINAL):
            self._note_if_unneeded(job.submission)

    def _note_if_unneeded(self, submission: Submission) -> None:
        may_run = UNFINISHED if submission.spec.foreground else UNFINISHED | VERBS["retry"]
        chore = Chore("forget_variables", submission.id)
        is_needed = submission.id in self._notices or self._store.tallies.any(may_run, submission.id)
        if not (is_needed or self._ledger.allocations.of(submission.id)) and self._store.chores.add(chore):
            self._unneeded[submission.owner.uid].append(chore)
            self._woken.set()

    async def _forget_variables(self, uid: int) -> None:
        while self._unneeded[uid]:
            chore = self._unneeded[uid].popleft()
            await self._store.database.durable()
            if submission := self._store.submissions.containing(chore.subject):
                await _as(uid, jobfiles.remove_variables, submission, self._site.home)
            self._store.chores.done(chore)
        del self._unneeded[uid]


def remove_files(home: Home, first_id: int, uid: int, key: str | None) -> None:
    """All that a submission has left in the state folder, once its jobs' own folders have gone. It blocks."""
    with owners.acting_as(os.geteuid()):
        records.remove(home, first_id)
        export.remove_folder(home.submission_folder(first_id), uid)
        records.forget_notes(home, first_id)
        if key is not None:
            names.release_key(home, key)


def _within_reach(jobs: list[StoredJob], home: Home, shared: str) -> Purged:
    """While the site's export is away, a purge would forget the files that are on it. It blocks."""
    links = {job: export.target_of(home.submission_folder(job.submission.id)) or "" for job in jobs}
    others = [job for job, link in links.items() if not link.startswith(f"{shared}/")]
    try:
        if len(others) < len(jobs):
            export.check(shared)
    except GpuceError as error:
        return Purged(others, [f"jobs whose files are on the export cannot be purged now: {error}"], [])
    return Purged(jobs, [], [])


def _has_room(folder: str) -> bool:
    """Only a trial finds a quota. It blocks."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as trial:
        os.posix_fallocate(trial.fileno(), 0, _BYTES_TO_DELETE)
        return True
    return False


async def _as(uid: int, work: Callable[P, None], *arguments: P.args, **keywords: P.kwargs) -> None:
    """What its owner has made impossible to delete stays, and must not keep the rest."""
    with owners.on_behalf_of(uid):
        try:
            await asyncio.to_thread(work, *arguments, **keywords)
        except OSError as error:
            log.warning("cannot delete %s: %s", error.filename, error.strerror)
