"""At start-up: comparing the store with the files, in case the store has lost its last commits.

A submission that it lacks comes back from its record, and an attempt that it lacks is opened again, so that its
target follows it and nothing runs twice. What the last daemon never acknowledged is deleted, unless a job of it
may have started.
"""

from __future__ import annotations

import asyncio
import logging
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import dropwhile

from gpuce.api.handover import GIVEN_BACK
from gpuce.home import Home
from gpuce.model.allocation import Allocation
from gpuce.model.errors import GpuceError
from gpuce.model.job import StoredJob, Submission
from gpuce.model.states import FINAL, UNFINISHED, State
from gpuce.queue import records
from gpuce.queue.cleaning import remove_files
from gpuce.queue.queue import Queue
from gpuce.queue.records import SubmissionRecord
from gpuce.shepherd.sandbox import INPUTS
from gpuce.store import names
from gpuce.store.jobs import Whose
from gpuce.store.opennotes import OpenNote
from gpuce.system import owners
from gpuce.system.ownertasks import OwnerTasks
from gpuce.system.slices import in_slices
from gpuce.targets import jobfiles, keepers

log = logging.getLogger(__name__)

# It may have been cancelled, and nothing would show that.
_HELD = "held, since the store had lost it; `gpuce release` lets it start"
_PURGED = "it had ended and been purged, and the store has lost how it ended"
# A shared site waits this long for a user's files. They are then compared while it serves.
_PATIENCE_SECONDS = 5

_Step = Callable[[], Awaitable[None]]


async def recover(queue: Queue) -> None:
    await _compare_submissions(queue)
    # An allocation outlasts its last job.
    for name in {allocation.spec.target for allocation in queue.allocations}:
        if not queue.targets.is_known(name):
            queue.targets.missed.add(name)
    steps, noted = [], await _notes_of_lost_attempts(queue)
    first_ids = sorted({*queue.store.tallies.submissions(UNFINISHED), *noted})
    await _revise_as_noted(queue, first_ids)
    for first_id in first_ids:
        submission = queue.store.submissions.get(first_id)
        if submission.count > 1 or submission.origin:
            await _cancel_purged(queue, submission)
        for name in submission.targets:
            with suppress(
                GpuceError
            ):  # Its open attempts are followed from now on, however long its files take.
                queue.targets.get(name)
            at_target = queue.store.submissions.get(first_id, submission.places.get(name, ""))
            notes = [note for note in noted[first_id] if note.life.target == name]
            steps.append((submission.owner.uid, partial(_compare_attempts, queue, at_target, notes)))
    await _as_owners(queue, steps)


async def _revise_as_noted(queue: Queue, first_ids: list[int]) -> None:
    store, home = queue.store, queue.site.home
    known = store.revised_up_to.get()
    for first_id, notes in await asyncio.to_thread(
        lambda: [(one, records.revisions(home, one)) for one in first_ids]
    ):
        # Those that follow a lost one are repeated too, whichever host has numbered them.
        for note in dropwhile(lambda note: note.number <= known, notes):
            store.revised_up_to.set(max(store.revised_up_to.get(), note.number))
            async for job_id in in_slices(job_id for ids in note.ids for job_id in range(*ids)):
                if (job := queue.job(job_id)) and job.submission.revision != note.revision:
                    queue.ledger.revise(job, store.submissions.get(first_id, note.revision))


async def _notes_of_lost_attempts(queue: Queue) -> defaultdict[int, list[OpenNote]]:
    """By submission. The notes of attempts that have ended are dropped."""
    lost, store = defaultdict(list), queue.store
    async for note in in_slices(await asyncio.to_thread(store.open_notes.read)):
        job = queue.job(note.job)
        is_its_own = job and job.submission.tag == note.tag and store.submissions.is_whole(job.submission.id)
        if job and is_its_own and note.serial > job.serial:
            lost[job.submission.id].append(note)
        elif job is None or job.life is None:
            store.open_notes.drop(note.job)
    return lost


async def _cancel_purged(queue: Queue, submission: Submission) -> None:
    """Their marks are gone. A job that was retried after an interrupted purge, or after this, is wanted again."""
    store = queue.store
    async for purge in in_slices(await asyncio.to_thread(records.purges, queue.site.home, submission.id)):
        if store.jobs.last_unfinished(range(min(purge.serials), max(purge.serials) + 1)) is None:
            continue
        for job in filter(None, map(queue.job, purge.serials)):
            retried = any(event == "retry" and at > purge.at for at, event in store.history.events(job))
            if job.state in FINAL or retried:
                continue
            if job.life is None:
                # A batch's orders outlast a purge, and must not be taken for those of its next attempt.
                job.serial = max(job.serial, purge.serials[job.id])
            if purge.given_back and job.life is None:
                queue.ledger.cancel(job, records.TAKEN_BACK, GIVEN_BACK)
            else:
                queue.cancel(job, records.TAKEN_BACK if purge.given_back else _PURGED)


async def _as_owners(queue: Queue, steps: Sequence[tuple[int, _Step]]) -> None:
    """Takes each step on behalf of its user. On a shared site, no user waits for another's."""

    async def take(uid: int, own: list[_Step]) -> None:
        with owners.on_behalf_of(uid):
            for step in own:
                await step()

    owned: dict[int, list[_Step]] = defaultdict(list)
    for uid, step in steps:
        owned[uid].append(step)
    tasks = OwnerTasks(queue.site.spawn)
    for uid, own in owned.items():
        if queue.site.home.system:
            tasks.start(uid, take, uid, own)
        else:
            await take(uid, own)
    await tasks.wait(owned, _PATIENCE_SECONDS)


async def _compare_attempts(queue: Queue, submission: Submission, notes: list[OpenNote]) -> None:
    # Its jobs may have ended, or it may have been withdrawn, while the earlier ones were compared.
    if not (notes or queue.store.tallies.any(UNFINISHED, submission.id)):
        return
    try:
        first_id = next((job.id for job in queue.store.jobs.unfinished(submission.ids)), submission.id)
        target = queue.targets.get(submission.spec.target)
        marks = await asyncio.to_thread(jobfiles.marks, submission, queue.site.home, first_id)
        marked = {
            job: serial
            async for job_id, serial in in_slices(marks.items())
            if (job := queue.job(job_id)) and serial > job.serial and job.spec.target == target.name
        }
        lost = await target.find_lost(submission, marked)
    except (GpuceError, OSError) as error:
        log.warning("cannot follow the jobs of submission %d: %s", submission.id, error)
        queue.targets.missed.add(submission.spec.target)
        return
    async for note in in_slices(notes):
        if (job := queue.job(note.job)) and note.serial > job.serial:
            log.warning("job %d has an attempt that the store had lost", job.id)
            queue.adopt_as_noted(job, note)
    async for found in in_slices(lost):
        if queue.site.home.system and found.job.life is not None:
            # Its owner may have made it up, to be rid of the open one. If not, its mark stops a second run.
            continue
        if found.job.state not in FINAL and found.serial > found.job.serial:
            if isinstance(found.job, Allocation):
                log.warning("sweep %d has an allocation that the store had lost", submission.id)
            else:
                log.warning("job %d has an attempt that the store had lost", found.job.id)
            if found.job.spec.target != target.name:
                queue.ledger.revise(found.job, submission, "moved")
            queue.adopt(found, target)


async def _compare_submissions(queue: Queue) -> None:
    home, store = queue.site.home, queue.store
    in_part = list(store.submissions.in_part())
    given_out = await asyncio.to_thread(
        lambda start: list(names.given_out(home, start)), store.compared_up_to.get()
    )
    own = [ids for ids, instance in given_out if home.is_own(instance)]
    absent = [ids.start for ids in own if not store.submissions.exists(ids.start)]
    # A repair can leave gaps. So can a purge, but that removes the record first.
    with_gaps = [
        ids.start
        for ids in own
        if store.tallies.total(Whose(), submissions=ids).total() < len(ids)
        and store.submissions.is_whole(ids.start)
    ]
    for submission in in_part:
        if record := await _kept_record(queue, submission.id):
            await _restore(queue, record)
        else:
            queue.site.spawn(queue.cleaner.withdraw(submission))
    for first_id in with_gaps:
        if await asyncio.to_thread(_is_kept_here, home, first_id) and (
            record := await _kept_record(queue, first_id)
        ):
            await queue.intake.fill_in(record, _missing(queue, record))
    unrecorded = []
    for first_id, uid in await asyncio.to_thread(_with_folders, home, absent):
        if record := await _kept_record(queue, first_id):
            await _restore(queue, record)
        else:
            unrecorded.append((uid, partial(asyncio.to_thread, _clear_away, home, first_id, uid)))
    await _as_owners(queue, unrecorded)
    if given_out:
        queue.intake.compared_up_to = given_out[-1][0].stop


async def _restore(queue: Queue, record: SubmissionRecord) -> None:
    if queue.store.submissions.with_key(record.key.name) is None:
        log.warning("submission %d is restored, since the store had lost it", record.submission.id)
        await queue.intake.add(record, _missing(queue, record), restored=True)


def _missing(queue: Queue, record: SubmissionRecord) -> Iterator[StoredJob]:
    for job in record.jobs():
        if queue.job(job.id) is None:
            job.state, job.reason, job.reason_code = State.HELD, _HELD, "held"
            yield job


def _is_kept_here(home: Home, first_id: int) -> bool:
    return home.system or home.is_own(keepers.keeper(home, first_id) or home.instance)


async def _kept_record(queue: Queue, first_id: int) -> SubmissionRecord | None:
    """Jobs may start before their client has its answer. That client asks again, and must find the same jobs."""
    home = queue.site.home
    if draft := await asyncio.to_thread(records.read, home, first_id, draft=True):
        try:
            with owners.on_behalf_of(draft.submission.owner.uid):
                async with asyncio.timeout(_PATIENCE_SECONDS if home.system else None):
                    started = await asyncio.to_thread(_may_have_started, home, draft.submission)
        except OSError:  # A time-out is one too.
            started = True
        if started:
            await asyncio.to_thread(records.confirm, home, first_id)
            return draft
    return await asyncio.to_thread(records.read, home, first_id)


def _may_have_started(home: Home, submission: Submission) -> bool:
    names = jobfiles.listed(home.submission_folder(submission.id))
    is_handed = jobfiles.HANDED in names or any(map(jobfiles.BATCH_FOLDER.fullmatch, names))
    return is_handed or bool(jobfiles.marks(submission, home, submission.id))


def _with_folders(home: Home, absent: list[int]) -> list[tuple[int, int]]:
    """Those of these submissions that have left a folder here, each with its owner."""
    found = []
    for first_id in absent:
        with suppress(FileNotFoundError):
            uid = os.lstat(home.submission_folder(first_id)).st_uid
            found += [(first_id, uid)] * _is_kept_here(home, first_id)
    return found


def _clear_away(home: Home, first_id: int, uid: int) -> None:
    """Of a submission with no record, the variables go, and so does the folder if no job has left a file."""
    folder, variables = home.submission_folder(first_id), home.context_file(first_id)
    with suppress(OSError):  # Its owner may have put anything there.
        if all(
            f"{folder}/{name}".startswith(variables) or name == INPUTS for name in jobfiles.listed(folder)
        ):
            remove_files(home, first_id, uid, None)
        else:
            os.unlink(variables)
