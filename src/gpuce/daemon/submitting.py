"""Taking a submission into the queue, once for each key: its quota, its files, and its targets' first answers."""

from __future__ import annotations

import asyncio
import os
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from itertools import islice
from typing import TypeVar
from weakref import WeakValueDictionary

from msgspec.structs import replace

from gpuce.api.requests import JobRequest
from gpuce.api.types import Preview
from gpuce.daemon import (
    bounds,
    inputs,
    keys,
    places,
    snapshots,
)
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import RestartNeeded
from gpuce.daemon.drafting import CheckIds, Drafter, Requests, with_the_files
from gpuce.daemon.hosts import presence
from gpuce.daemon.limits import check_waiting
from gpuce.daemon.logout import logout_warning
from gpuce.daemon.request import Request
from gpuce.daemon.settings import SettingsFollower
from gpuce.daemon.views import planned_view
from gpuce.model.context import Context
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import Submission
from gpuce.queue.queue import Queue
from gpuce.store import names
from gpuce.store.footprints import DEPENDENCY_BYTES, Footprint
from gpuce.store.store import Store
from gpuce.store.submissions import LARGE_BYTES, Key, size_of
from gpuce.system import owners
from gpuce.system.context import out_of_reach
from gpuce.system.slices import in_slices

T = TypeVar("T")

_MAX_PREVIEW_JOBS = 10_000
_MAX_PREVIEW_BYTES = 32 << 20
# For each user, since a sweep may fill the memory.
_LARGE_AT_ONCE = 2
_FEW_WORDS = 1000


class Submitting:
    def __init__(self, queue: Queue, settings: SettingsFollower, own_context: Context) -> None:
        self._queue, self._site, self._store = queue, queue.site, queue.store
        self._drafter = Drafter(queue, settings)
        self._own_context = own_context
        self._folder_name = ""
        # Two clients may bring the same key at once.
        self._key_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._arriving: dict[str, tuple[Submission, Footprint]] = {}
        self._large: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_LARGE_AT_ONCE))
        # Long copies must leave threads for other work, and one user's must not hold up another's.
        self._copying: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(3))
        self._incoming = f"{self._site.home.local}/incoming"
        # What the last daemon was still copying, it never acknowledged.
        shutil.rmtree(self._incoming, ignore_errors=True)

    async def submit(
        self, params: JobRequest, caller: Caller, check_ids: CheckIds
    ) -> tuple[Submission, list[str]]:
        """With remarks for its client."""
        async with self._in_turn(params, caller):
            return await self._submit(params, caller, check_ids)

    async def preview(self, params: JobRequest, caller: Caller, check_ids: CheckIds) -> Preview:
        async with self._in_turn(params, caller):
            return await self._preview(params, caller, check_ids)

    async def repeated_in(
        self, store: Store, key: str, params: JobRequest, caller: Caller
    ) -> Submission | None:
        """The submission that it repeats, in another host's store."""
        return await self._repeated(
            store, key, next(iter((await self._drafter.requests(params, caller, {})).values()))
        )

    async def settle(self, key: str) -> Submission | None:
        """The one with this key, which now stays. If there is none, there never will be in this queue."""
        async with self._lock_of(key):
            if submission := self._store.submissions.with_key(key):
                await self._queue.intake.confirm(submission)
            else:
                await _in_state_folder(names.close_key, self._site.home, key, names.GIVEN_UP)
            return submission

    async def folder_name(self) -> str:
        self._folder_name = self._folder_name or await _in_state_folder(names.folder_name, self._site.home)
        return self._folder_name

    def _lock_of(self, key: str) -> asyncio.Lock:
        return self._key_locks.setdefault(key, asyncio.Lock())

    def _in_turn(self, params: JobRequest, caller: Caller) -> AbstractAsyncContextManager[object]:
        """A single job with a short command never waits behind large submissions."""
        words = params["command"]
        is_large = len(words) > _FEW_WORDS or sum(map(len, words)) > LARGE_BYTES
        may_be_sweep = (
            params["params"] or params["table"] or params["lines"] or params["script"] or params["batch"]
        )
        if self._site.home.system and (is_large or may_be_sweep):
            return self._large[caller.principal.uid]
        return nullcontext()

    async def _submit(
        self, params: JobRequest, caller: Caller, check_ids: CheckIds
    ) -> tuple[Submission, list[str]]:
        refusals: dict[str, GpuceError] = {}
        requests = await self._drafter.requests(params, caller, refusals)
        request = next(iter(requests.values()))
        key = keys.key_of(caller.principal, request.key or params["nonce"])
        if request.batch and request.batch["folder"] != await self.folder_name():
            raise GpuceError("the batch is meant for the queue of another login node")
        async with self._lock_of(key):
            repeated = await self._repeated(self._store, key, request)
            submission = repeated or await self._take(requests, refusals, key, caller, check_ids)
            self._queue.targets.local.shepherding.pool.guard()
            if repeated and await self._queue.intake.is_confirmed(repeated):
                # Its id has been given out, so no refusal may withdraw it any more.
                return repeated, await places.remarks(self._queue, repeated)
            remarks = await places.accept(self._queue, submission)
            await self._queue.intake.confirm(submission)
            self._queue.router.watch(submission)
        return submission, remarks

    async def _preview(self, params: JobRequest, caller: Caller, check_ids: CheckIds) -> Preview:
        refusals: dict[str, GpuceError] = {}
        requests = await self._drafter.requests(params, caller, refusals)
        record, requests, _ = await self._drafter.record(
            requests, refusals, Key("", ""), caller, check_ids, dry_run=True
        )
        draft, request = record.submission, with_the_files(requests)
        quota = bounds.StoreQuota.of(draft.owner, self._site.settings.limits, self._site.home.system)
        draft = await asyncio.to_thread(
            snapshots.take, draft, request, None, self._site.home, quota.input_size
        )
        each = await asyncio.to_thread(lambda: size_of(draft) + bounds.largest_job(request))
        shown = min(max(_MAX_PREVIEW_BYTES // each, 1), _MAX_PREVIEW_JOBS)
        jobs = [job async for job in in_slices(islice(replace(record, submission=draft).jobs(), shown))]
        warnings = [
            *draft.warnings,
            *await asyncio.to_thread(snapshots.left_at_home, draft, request, self._site),
        ]
        if len(jobs) < draft.count:
            warnings.append(f"only the first {len(jobs):,} of its {draft.count:,} jobs are shown")
        texts = [
            await asyncio.to_thread(self._queue.targets.get(name).preview, own, request.context)
            for name, request in requests.items()
            if (own := [job for job in jobs if job.spec.target == name])
        ]
        return {
            "text": "\n".join(texts),
            "jobs": [planned_view(job, self._site.home) async for job in in_slices(jobs)],
            "warnings": warnings,
        }

    async def _take(
        self,
        requests: Requests,
        refusals: dict[str, GpuceError],
        key: str,
        caller: Caller,
        check_ids: CheckIds,
    ) -> Submission:
        self._queue.disk.refuse_if_held(caller.principal.uid)
        may_make_way = caller.repeats < 3 and caller.scopes is None and not self._site.home.system
        for name, request in requests.items():
            request.warnings += (
                [] if request.travels else self._context_warnings(request.context, may_make_way)
            )
            if name == "local" and not (self._site.home.system or request.spec.foreground):
                request.warnings += filter(None, [logout_warning()])
        fingerprint = await asyncio.to_thread(keys.fingerprint, key, next(iter(requests.values())))
        record, requests, awaited = await self._drafter.record(
            requests, refusals, Key(key, fingerprint), caller, check_ids, dry_run=False
        )
        draft, request = record.submission, with_the_files(requests)
        footprint = await asyncio.to_thread(_footprint, draft, request, awaited)
        owner, limits = draft.owner, self._site.settings.limits
        check_waiting(
            draft.count, owner, limits, self._store.tallies, [one for one, _ in self._arriving.values()]
        )
        quota = bounds.StoreQuota.of(owner, limits, self._site.home.system)
        coming = [its for one, its in self._arriving.values() if one.owner.uid == owner.uid]
        quota.check(footprint, [self._store.footprints.of(owner.uid), *coming])
        self._arriving[key] = draft, footprint
        try:
            if footprint.size > LARGE_BYTES:
                await asyncio.to_thread(bounds.check_room, footprint, self._site.home)
            if draft.targets != ("local",):
                await asyncio.to_thread(presence.note_batch_jobs, self._site.home)
            contexts = {one.variables_tag: requests[name].context for name, one in record.at_places().items()}
            async with self._with_copies(request, draft, quota.input_size) as (draft, copies):
                return await self._queue.intake.take(
                    replace(record, submission=draft), contexts, copies, request.key
                )
        finally:
            del self._arriving[key]

    @asynccontextmanager
    async def _with_copies(
        self, request: Request, draft: Submission, most_bytes: float
    ) -> AsyncIterator[tuple[Submission, str | None]]:
        """With a folder for its project, input files or payload, if it has any. That is removed unless it is moved."""
        if not ((paths := inputs.local_inputs(request.spec)) or draft.project or request.spec.payload):
            yield draft, None
            return
        folder = f"{self._incoming}/{draft.tag}"
        try:
            await asyncio.to_thread(owners.provide_folder, folder, owners.current_uid())
            async with self._copying[owners.current_uid()]:
                if paths:
                    await asyncio.to_thread(inputs.copy, paths, folder, most_bytes)
                elif draft.project:
                    home = self._site.home
                    draft = await asyncio.to_thread(snapshots.take, draft, request, folder, home, most_bytes)
                if request.spec.payload:
                    await asyncio.to_thread(inputs.copy_payload, request.spec, folder, most_bytes)
            yield draft, folder
        finally:
            await asyncio.to_thread(owners.remove_folder, folder, owners.current_uid())

    async def _repeated(self, store: Store, key: str, request: Request) -> Submission | None:
        if (first := store.submissions.with_key(key)) is None:
            return None
        stored = store.submissions.key(first.id).fingerprint
        if not await asyncio.to_thread(keys.repeats, request, key, first, stored):
            raise Refused(
                f"the key {request.key!r} belongs to job {first.id}, which is different; use another"
            )
        return first

    def _context_warnings(self, wanted: Context, may_make_way: bool) -> list[str]:
        """Only root can raise a hard limit or a priority, so a daemon may be unable to pass on the submitter's."""
        if not (tighter := out_of_reach(wanted, self._own_context)):
            return []
        if may_make_way and not out_of_reach(self._own_context, wanted):
            raise RestartNeeded(f"it was started with a tighter {', '.join(tighter)}")
        return [
            f"the job gets the daemon's tighter {', '.join(tighter)}; `gpuce daemon stop` lets yours apply"
        ]


async def _in_state_folder(work: Callable[..., T], *arguments: object) -> T:
    try:
        with owners.on_behalf_of(os.geteuid()):
            return await asyncio.to_thread(work, *arguments)
    except OSError as error:
        raise GpuceError(f"cannot write to the state folder: {error.strerror}") from None


def _footprint(submission: Submission, request: Request, awaited: int) -> Footprint:
    size = size_of(submission)
    in_all = size + bounds.size_of_jobs(request) + DEPENDENCY_BYTES * awaited
    return Footprint(submission.count, 1, in_all, size * (size > LARGE_BYTES))
