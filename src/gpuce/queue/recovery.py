"""At start-up: comparing the store with the files, in case the store has lost its last commits.

A submission that it lacks comes back from its record, and an attempt that it lacks is opened again, so that its
target follows it and nothing runs twice. What the last daemon never acknowledged is deleted, unless a job of it
may have started.
"""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import suppress

from gpuce.home import Home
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
from gpuce.system import owners
from gpuce.targets import jobfiles, keepers

log = logging.getLogger(__name__)

# It may have been cancelled, and nothing would show that.
_HELD = "held, since the store had lost it; `gpuce release` lets it start"


async def recover(queue: Queue) -> None:
    await _compare_submissions(queue)
    for first_id in queue.store.tallies.submissions(UNFINISHED):
        # Its jobs may have ended, or it may have been withdrawn, while the earlier ones were compared.
        if queue.store.tallies.any(UNFINISHED, first_id):
            await _compare_attempts(queue, queue.store.submissions.get(first_id))


async def _compare_attempts(queue: Queue, submission: Submission) -> None:
    try:
        first = next(queue.store.jobs.unfinished(submission.ids))
        target = queue.targets.get(submission.spec.target)
        with owners.on_behalf_of(submission.owner.uid):
            marks = await asyncio.to_thread(jobfiles.marks, submission, queue.site.home, first.id)
            marked = {
                job: serial
                for job_id, serial in marks.items()
                if (job := queue.job(job_id)) and serial > job.serial
            }
            lost = await target.find_lost(submission, marked)
    except (GpuceError, OSError) as error:
        log.warning("cannot follow the jobs of submission %d: %s", submission.id, error)
        queue.targets.missed.add(submission.spec.target)
        return
    for found in lost:
        if found.job.state not in FINAL and found.serial > found.job.serial:
            log.warning("job %d has an attempt that the store had lost", found.job.id)
            queue.adopt(found, target)


async def _compare_submissions(queue: Queue) -> None:
    home, store = queue.site.home, queue.store
    for submission in store.submissions.in_part():
        if record := await asyncio.to_thread(_record_to_keep, home, submission.id):
            await _restore(queue, record)
        else:
            queue.site.spawn(queue.cleaner.withdraw(submission))

    given_out = await asyncio.to_thread(
        lambda start: list(names.given_out(home, start)), store.compared_up_to.get()
    )
    own = [ids for ids, instance in given_out if home.is_own(instance)]
    absent = [ids.start for ids in own if not store.submissions.exists(ids.start)]
    # A repair can leave gaps. So can a purge, but that removes the record first.
    for ids in own:
        has_gaps = store.tallies.total(Whose(), submissions=ids).total() < len(ids)
        if has_gaps and store.submissions.is_whole(ids.start):
            record = await asyncio.to_thread(_own_record, home, ids.start)
            if record is not None:
                await queue.intake.fill_in(record, _missing(queue, record))
    for record in await asyncio.to_thread(_records_of, home, absent):
        await _restore(queue, record)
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
    return home.is_own(keepers.keeper(home, first_id) or home.instance)


def _own_record(home: Home, first_id: int) -> SubmissionRecord | None:
    return _record_to_keep(home, first_id) if _is_kept_here(home, first_id) else None


def _record_to_keep(home: Home, first_id: int) -> SubmissionRecord | None:
    """Jobs may start before their client has its answer. That client asks again, and must find the same jobs."""
    if draft := records.read(home, first_id, draft=True):
        batches = filter(jobfiles.BATCH_FOLDER.fullmatch, jobfiles.listed(home.submission_folder(first_id)))
        if any(batches) or jobfiles.marks(draft.submission, home, first_id):
            records.confirm(home, first_id)
            return draft
    return records.read(home, first_id)


def _records_of(home: Home, absent: list[int]) -> list[SubmissionRecord]:
    """Where there is none, the submission's variables go, and so does its folder if no job has left a file."""
    found = []
    for first_id in absent:
        folder, variables = home.submission_folder(first_id), home.context_file(first_id)
        if not os.path.isdir(folder) or not _is_kept_here(home, first_id):
            continue
        if record := _record_to_keep(home, first_id):
            found.append(record)
        elif all(f"{folder}/{name}".startswith(variables) or name == INPUTS for name in os.listdir(folder)):
            remove_files(home, first_id, os.lstat(folder).st_uid, None)
        else:
            with suppress(OSError):  # Its owner may have put anything in its place.
                os.unlink(variables)
    return found
