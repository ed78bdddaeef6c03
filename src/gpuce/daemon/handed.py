"""The handlers for a queue that has handed jobs to this one. Nothing is kept between its calls."""

from __future__ import annotations

import asyncio
import os
from base64 import b64encode
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from gpuce.api import calls
from gpuce.api.calls import SomeJobs, Stream, job_filter
from gpuce.api.handover import (
    GIVEN_BACK,
    MOST_ASKED_ABOUT,
    MOST_IN_A_BATCH,
    BatchOutcome,
    BatchStates,
    FollowParams,
    JobNews,
    JobPosition,
    LogPiece,
    OneBatch,
    QueueName,
    QueueNews,
)
from gpuce.connections.logs import log_file
from gpuce.daemon import keys
from gpuce.daemon.access import Caller, vo_of
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.identities import vo_members
from gpuce.daemon.jobreader import JobReader
from gpuce.daemon.jobs import JobHandlers
from gpuce.daemon.limits import room_to_wait
from gpuce.daemon.remote.files import open_plain
from gpuce.daemon.selection import select
from gpuce.model.errors import GpuceError, NotFound, TooLarge
from gpuce.model.ids import IdRanges
from gpuce.model.job import StoredJob, Submission
from gpuce.model.states import FINAL, UNSTARTED, State
from gpuce.queue import records
from gpuce.queue.queue import Queue
from gpuce.settings.limits import NO_LIMITS
from gpuce.shepherd.files import read_log_start
from gpuce.store import names
from gpuce.store.jobs import Criteria
from gpuce.system import owners
from gpuce.system.ownertasks import PATIENCE_SECONDS
from gpuce.system.slices import in_slices
from gpuce.targets.direct import STREAMS
from gpuce.targets.jobfiles import files_of
from gpuce.targets.orders import folder_of, log_paths

# Of logs, in one answer.
_MOST_BYTES = 1 << 20
# A follower is answered no sooner, however busy the queue is. Nothing tells of a change on another login node.
_SHORTEST_WAIT, _NEIGHBOUR_WAIT = 0.1, 2
# A job may have gone on to further attempts since another login node's store was copied.
_UNSEEN_ATTEMPTS = 3

_Found = tuple[JobReader, Submission]


class HandedHandlers:
    def __init__(self, queue: Queue, jobs: JobHandlers) -> None:
        self._queue, self._home, self._jobs = queue, queue.site.home, jobs
        self._hosts = jobs.neighbourhood

    def bindings(self) -> list[Binding]:
        return [
            bind(calls.FOLLOW, self.follow),
            bind(calls.SETTLE, self.settle),
            bind(calls.GIVE_BACK, self.give_back),
        ]

    async def follow(self, caller: Caller, params: FollowParams) -> QueueNews:
        if len(params["keys"]) > MOST_IN_A_BATCH or len(params["jobs"]) > MOST_ASKED_ABOUT:
            raise TooLarge(f"one call may name {MOST_IN_A_BATCH:,} batches and {MOST_ASKED_ABOUT} jobs")
        batches, out_of_sight = await self._batches(caller, params["keys"])
        if timeout := params["timeout"]:
            if out_of_sight or any(reader is not self._jobs.own for reader, _ in batches.values()):
                timeout = min(timeout, _NEIGHBOUR_WAIT)
            await asyncio.sleep(pause := min(timeout, _SHORTEST_WAIT))
            await self._queue.changes.after(params["cursor"], timeout - pause)
            batches, out_of_sight = await self._batches(caller, params["keys"])
        cursor, room, jobs = self._queue.changes.cursor, _MOST_BYTES, []
        in_order = sorted(batches.values(), key=lambda batch: batch[1].id)
        states = {key: await _states(*batch) async for key, batch in in_slices(batches.items())}
        async for position in in_slices(params["jobs"]):
            place = bisect_right(in_order, position["id"], key=lambda batch: batch[1].id)
            if not (place and position["id"] in in_order[place - 1][1].ids):
                continue
            if job := (reader := in_order[place - 1][0]).store.jobs.get(position["id"]):
                jobs.append(news := await self._news(caller, reader, job, position, room))
                room -= (
                    sum(len(news["attempt"][stream]["data"]) for stream in STREAMS) if news["attempt"] else 0
                )
        return {
            "queue": await self._name(),
            "room": self._room(caller),
            "batches": states,
            "out_of_sight": out_of_sight,
            "jobs": jobs,
            "cursor": cursor,
        }

    async def settle(self, caller: Caller, params: OneBatch) -> BatchOutcome:
        """The login node that has taken the key decides, since it may still be storing the batch."""
        hosts, key = self._hosts, keys.key_of(caller.principal, params["key"])
        if (host := await hosts.holder_of(key)) is not None:
            reader = await hosts.reader_of(host)
            if self._queue.store.submissions.with_key(key):  # It has been taken over.
                return await self.settle_own(caller, params)
            if not hosts.has_gone(host) and caller.scopes is None:
                return await hosts.pass_on(host, caller, calls.SETTLE, params)
            if reader and (batch := reader.store.submissions.with_key(key)):
                return {"queue": await self._name(), "id": batch.id, "purged": False}
            await hosts.inherit_key(host, key)
        return await self.settle_own(caller, params)

    async def settle_own(self, caller: Caller, params: OneBatch) -> BatchOutcome:
        key = keys.key_of(caller.principal, params["key"])
        if batch := await self._jobs.submitting.settle(key):
            return {"queue": await self._name(), "id": batch.id, "purged": False}
        with owners.on_behalf_of(os.geteuid()):
            holder = await asyncio.to_thread(names.holder, self._home, key)
        if holder not in (names.GIVEN_UP, names.PURGED):
            raise GpuceError(f"the batch has just reached {holder}")
        return {"queue": await self._name(), "id": None, "purged": holder == names.PURGED}

    async def give_back(self, caller: Caller, params: SomeJobs) -> list[str]:
        """Only the daemon that has a job can be sure of it, so a login node that has gone keeps its local jobs."""
        _, *others = await self._jobs.readers(caller, params["ids"], strict=False, looking=False)
        given = await self.give_back_own(caller, params)
        for reader in others:
            if caller.principal.subject is None and not self._hosts.has_gone(reader.host):
                given += await self._hosts.pass_on(reader.host, caller, calls.GIVE_BACK, params)
        return given

    async def give_back_own(self, caller: Caller, params: SomeJobs) -> list[str]:
        queue, given = self._queue, IdRanges()
        selection = await select(queue.store, caller, job_filter(params["ids"]), looking=False)

        def is_free(job: StoredJob) -> bool:
            is_new = (
                job.state is State.WAITING and job.attempts == (job.life is not None) and not job.cancelling
            )
            return (
                is_new
                and job.submission.origin is not None
                and not queue.store.dependencies.has_dependants(job.id)
            )

        with queue.admission.keeping_back(selection):
            async for page in selection.only([State.WAITING]).pages():
                for name in {job.spec.target for job in page if job.life is not None}:
                    target = queue.targets.get(name)
                    held = [
                        target.attempts[job.id] for job in page if job.id in target.attempts and is_free(job)
                    ]
                    await queue.take_back(target, held)
                free = [job for job in page if job.life is None and is_free(job)]
                for job in free:
                    queue.ledger.cancel(job, records.TAKEN_BACK, GIVEN_BACK)
                    given.update([job.id])
                # They will run elsewhere, so a store that loses this commit must still find out.
                with owners.on_behalf_of(os.geteuid()):
                    await asyncio.to_thread(records.note_given_back, self._home, free)
        queue.wake_all()
        return given.words()

    async def _name(self) -> QueueName:
        return {"folder": await self._jobs.submitting.folder_name(), "node": self._home.instance}

    def _room(self, caller: Caller) -> int | None:
        owner, settings = caller.principal, self._queue.site.settings
        if self._home.system and owner.subject is None and settings.limits != NO_LIMITS:
            owner = replace(owner, vo=vo_of(caller, None, vo_members(settings)))
        return room_to_wait(owner, settings.limits, self._queue.store.tallies)

    async def _batches(self, caller: Caller, words: Sequence[str]) -> tuple[dict[str, _Found], list[str]]:
        """With the keys whose batches are out of sight. A key is its owner's alone."""
        wanted = {word: keys.key_of(caller.principal, word) async for word in in_slices(words)}
        found: dict[str, _Found] = {}

        async def look_in(*readers: JobReader) -> None:
            async for word, key in in_slices(list(wanted.items())):
                for reader in readers:
                    if word in wanted and (submission := reader.store.submissions.with_key(key)):
                        found[word] = reader, submission
                        del wanted[word]

        await look_in(self._jobs.own)
        if wanted:
            # Looking at the other login nodes may take their batches over.
            await look_in(self._jobs.own, *await self._hosts.listed(lately=True))
        taken = [word for word, key in wanted.items() if await self._hosts.holder_of(key)]
        await look_in(self._jobs.own, *(await self._hosts.listed(lately=True) if taken else ()))
        return found, [word for word in taken if word in wanted]

    async def _news(
        self, caller: Caller, reader: JobReader, job: StoredJob, position: JobPosition, room: int
    ) -> JobNews:
        token = job.token
        progress = await reader.progress(job) if job.life and job.state not in UNSTARTED else None
        # From here to the next `await`, all is as it is at one moment.
        receipts, number = reader.store.history.receipts(job), position["attempts"] + 1
        reason_code, reason = reader.reason_of(caller, job)
        news: JobNews = {
            "id": job.id,
            "state": job.state.value,
            "reason": reason,
            "reason_code": reason_code,
            "stale": job.stale or (job.state not in FINAL and self._hosts.has_gone(reader.host)),
            "attempt": None,
        }
        if not 0 < number <= len(receipts):
            return news
        receipt, is_last = receipts[number - 1], number == len(receipts)
        is_open = is_last and job.life is not None
        if is_open and progress and token == job.token:
            receipt = receipt | progress
        if is_open and receipt.get("started_at") is None:
            return news
        again = not (is_last and job.state in FINAL and job.ended_at == receipt.get("ended_at"))
        # Subjects may share an account, so for them the account's rights are not enough.
        within = None if caller.principal.subject is None else self._home.job_folder(job.id)
        serial = job.serial + _UNSEEN_ATTEMPTS * (reader is not self._jobs.own)
        read = partial(self._logs, job, serial, number, position, max(room, 0), within)
        pieces = await reader.files.read(job.submission.owner.uid, read, PATIENCE_SECONDS)
        if pieces is None:
            return {**news, "stale": True}
        logs, more = pieces
        has_terminal = job.spec.foreground and job.spec.target == "local"
        facts: dict[str, Any] = {"folder": folder_of(job, self._home), "terminal": has_terminal, **receipt}
        over = not (is_open or more)
        news["attempt"] = {
            "receipt": facts,
            "stdout": logs["stdout"],
            "stderr": logs["stderr"],
            "more": more,
            "over": over,
            "again": over and again,
        }
        return news

    def _logs(
        self,
        job: StoredJob,
        last_serial: int,
        attempt: int,
        position: JobPosition,
        room: int,
        within: str | None,
    ) -> tuple[dict[Stream, LogPiece], bool]:
        """One attempt's output from that position on, and whether it has more. It blocks."""
        paths = {stream: log_file(stream, *log_paths(job, self._home)) for stream in STREAMS}
        # The sizes come first, so that nothing is sent of an attempt whose start is not known yet.
        sizes = {stream: _size(path, within) if path else 0 for stream, path in paths.items()}
        serials = range(1, last_serial + 1) if last_serial > 1 else ()
        noted = filter(None, (read_log_start(files_of(job, self._home, serial)) for serial in serials))
        starts = (
            {start.attempt: start for start in noted} if job.attempts > 1 or last_serial > job.serial else {}
        )
        pieces: dict[Stream, LogPiece] = {}
        more = False
        for stream, path in paths.items():
            offsets = {1: 0} | {number: getattr(start, stream) for number, start in starts.items()}
            end = min([sizes[stream], *(at for number, at in offsets.items() if number > attempt)])
            begin = offsets.get(attempt, end) if (known := position[stream]) is None else max(known, 0)
            data = _read(path, begin, min(end - begin, room // 2), within) if path else b""
            more |= end - begin > room // 2 and data is not None
            pieces[stream] = {"data": b64encode(data or b"").decode(), "end": begin + len(data or b"")}
        return pieces, more


def _size(path: str, within: str | None) -> int:
    """Only opening a file makes NFS ask its server, and a size that is out of date would cut a log short."""
    try:
        with open_plain(path, within) as log:
            return os.fstat(log.fileno()).st_size
    except NotFound:
        return 0


def _read(path: str, offset: int, size: int, within: str | None) -> bytes | None:
    """None for a log that its job has made unreadable."""
    try:
        with open_plain(path, within) as log:
            return os.pread(log.fileno(), size, offset) if size > 0 else b""
    except NotFound:
        return None


async def _states(reader: JobReader, submission: Submission) -> BatchStates:
    ids: dict[State, IdRanges] = defaultdict(IdRanges)
    async for page in in_slices(reader.store.jobs.states(submission.ids, Criteria())):
        for job_id, state in page:
            ids[State(state)].update([job_id])
    return {
        "id": submission.id,
        "states": {
            state.value: [(some.start, some.stop) for some in own.ranges()] for state, own in ids.items()
        },
    }
