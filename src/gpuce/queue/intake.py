"""Giving a checked submission its ids and its files, and storing its jobs."""

from __future__ import annotations

import asyncio
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from msgspec.structs import replace

from gpuce.home import Home
from gpuce.model.context import Context
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import StoredJob, Submission
from gpuce.queue import records
from gpuce.queue.dependencies import Prerequisites
from gpuce.queue.records import SubmissionRecord
from gpuce.shepherd.sandbox import INPUTS
from gpuce.store import names
from gpuce.store.store import Store
from gpuce.system import disk, export, owners
from gpuce.system.slices import in_slices
from gpuce.targets import jobfiles
from gpuce.targets.target import Site
from gpuce.workspace.layout import SNAPSHOT

_JOBS_AT_ONCE = 25
# By `variables_tag`.
Contexts = Mapping[str, Context]


class Intake:
    """A submission is in `arriving` until its last job is stored, and none of its jobs starts before that."""

    def __init__(self, site: Site, store: Store, prerequisites: Prerequisites, arriving: set[int]) -> None:
        # Stored only with the next submission, so that a daemon which is merely asked about jobs writes nothing.
        self.compared_up_to = store.compared_up_to.get()
        self._site, self._store = site, store
        self._prerequisites, self._arriving = prerequisites, arriving

    async def take(
        self, draft: SubmissionRecord, contexts: Contexts, copies: str | None, key: str | None
    ) -> Submission:
        """`draft` has no id yet. `copies` is a folder to move into the submission's, and `key` is the user's own."""
        record = await asyncio.to_thread(
            self._write_files, draft, contexts, copies, key, self._store.next_id.get()
        )
        await self.add(record, record.jobs())
        return record.submission

    async def confirm(self, submission: Submission) -> None:
        """The last thing before it is acknowledged."""
        await self._store.database.durable()
        with owners.on_behalf_of(os.geteuid()):
            await asyncio.to_thread(records.confirm, self._site.home, submission.id)

    async def is_confirmed(self, submission: Submission) -> bool:
        with owners.on_behalf_of(os.geteuid()):
            return not await asyncio.to_thread(records.is_draft, self._site.home, submission.id)

    async def add(self, record: SubmissionRecord, jobs: Iterable[StoredJob], restored: bool = False) -> None:
        submission = record.submission
        self._arriving.add(submission.id)
        self._store.next_id.set(max(self._store.next_id.get(), submission.ids.stop))
        self._store.compared_up_to.set(self.compared_up_to)
        self._store.submissions.add(submission, record.key)
        async for _ in in_slices(self._add_jobs(iter(jobs), record, restored)):
            pass
        self._store.submissions.set_whole(submission.id, True)
        self._arriving.remove(submission.id)
        if record.after:
            self._prerequisites.unblock_if_free(submission.id)
        for target in submission.targets:
            self._site.queue.wake(target)

    async def fill_in(self, record: SubmissionRecord, jobs: Iterable[StoredJob]) -> None:
        """Adds jobs that are missing from a stored submission, whose others may be running."""
        async for _ in in_slices(self._add_jobs(iter(jobs), record, restored=True)):
            pass
        if record.after:
            self._prerequisites.unblock_if_free(record.submission.id)

    def _add_jobs(
        self, jobs: Iterator[StoredJob], record: SubmissionRecord, restored: bool
    ) -> Iterator[None]:
        while some := list(islice(jobs, _JOBS_AT_ONCE)):
            self._store.jobs.add(some)
            yield
        yield from self._prerequisites.add(record.submission, record.after, restored)

    def _write_files(
        self, draft: SubmissionRecord, contexts: Contexts, copies: str | None, key: str | None, next_id: int
    ) -> SubmissionRecord:
        home, reserve, uid = self._site.home, self._site.reserve, draft.submission.owner.uid
        with owners.acting_as(os.geteuid()):
            if not reserve.check():
                raise GpuceError(reserve.complaint)
            first_id = None
            try:
                if key and not home.is_own(instance := names.take_key(home, draft.key.name)):
                    if instance in (names.GIVEN_UP, names.PURGED):
                        raise Refused(f"the key {key!r} was that of a batch which is over; use another")
                    # It is no refusal, since the jobs may be running there.
                    raise GpuceError(
                        f"the key {key!r} has just been used on {instance}; repeat the submission"
                    )
                first_id = names.take_ids(home, next_id, draft.submission.count)
                record = replace(draft, submission=replace(draft.submission, id=first_id))
                shared = self._site.settings.system.shared_folder if home.system else None
                if shared and any(map(jobfiles.nodes_see, draft.at_places().values())):
                    self._fill_on_export(os.path.normpath(shared), record.submission, contexts, copies)
                else:
                    with owners.filling(home.submission_folder(first_id), uid) as folder:
                        if copies is not None:
                            os.rename(copies, f"{folder}/{_name_of_copies(record.submission)}")
                        _write_contexts(home, first_id, contexts)
                records.write_draft(home, record)
            except OSError as error:
                if first_id is not None:
                    export.remove_folder(home.submission_folder(first_id), uid)
                    records.remove(home, first_id)
                if error.errno not in disk.FULL:
                    raise GpuceError(
                        f"cannot write to the state folder {home.base}: {error.strerror}"
                    ) from None
                reserve.give_up()
                raise GpuceError(reserve.complaint) from None
        return record

    def _fill_on_export(
        self, shared: str, submission: Submission, contexts: Contexts, copies: str | None
    ) -> None:
        """A full export, or a user's quota there, says nothing about the daemon's own disk."""
        home, uid = self._site.home, submission.owner.uid
        folder = home.submission_folder(submission.id)
        try:
            export.provide(folder, export.own_folder(shared, home.export_link(uid), uid), uid)
            with owners.acting_as(uid):
                if copies is not None:
                    place = f"{folder}/{_name_of_copies(submission)}"
                    shutil.copytree(copies, place, symlinks=True, copy_function=_copy_file)
                _write_contexts(home, submission.id, contexts)
        except OSError as error:
            export.remove_folder(folder, uid)
            cause = error.strerror or "its files could not be copied"
            raise GpuceError(f"cannot write to the site's shared_folder {shared}: {cause}") from None


def _write_contexts(home: Home, first_id: int, contexts: Contexts) -> None:
    for tag, context in contexts.items():
        disk.write_json(home.context_file(first_id, tag), context, durable=True)


def _name_of_copies(submission: Submission) -> str:
    return SNAPSHOT if submission.project else INPUTS


def _copy_file(source: str, destination: str) -> None:
    """Returns once the copy is on the disk."""
    with open(source, "rb", opener=owners.open_to_read) as original, open(destination, "xb") as copy:
        shutil.copyfileobj(original, copy, 1 << 20)
        copy.flush()
        status = os.fstat(original.fileno())
        os.fchmod(copy.fileno(), status.st_mode & 0o777)
        os.utime(copy.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
        os.fsync(copy.fileno())
