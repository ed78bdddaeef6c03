"""From a client's request to a submission in the queue: its key, its checks, and its target's approval."""

from __future__ import annotations

import asyncio
import os
import secrets
import shutil
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from itertools import islice
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

from msgspec.structs import replace

from gpuce.api.calls import job_filter
from gpuce.api.options import Options
from gpuce.api.requests import JobRequest
from gpuce.api.types import Preview
from gpuce.daemon import (
    bounds,
    inputs,
    keys,
    missingfiles,
    notifying,
    places,
    program,
    snapshots,
    specs,
    variables,
)
from gpuce.daemon.access import Caller, vo_of
from gpuce.daemon.binding import RestartNeeded
from gpuce.daemon.hosts import presence
from gpuce.daemon.identities import vo_members, without_unproven_subject
from gpuce.daemon.limits import check_waiting, within_limits
from gpuce.daemon.logout import logout_warning
from gpuce.daemon.remote import notifiable, policy
from gpuce.daemon.request import Request, targets_of
from gpuce.daemon.selection import select
from gpuce.daemon.settings import SettingsFollower
from gpuce.daemon.views import planned_view
from gpuce.model.context import Context
from gpuce.model.errors import GpuceError, NoProgram, Refused, TooLarge
from gpuce.model.ids import IdRanges
from gpuce.model.job import EDITION, Principal, Submission
from gpuce.model.states import UNFINISHED
from gpuce.model.units import counted
from gpuce.queue.dependencies import After
from gpuce.queue.queue import Queue
from gpuce.queue.records import SubmissionRecord
from gpuce.settings import Settings
from gpuce.shepherd.program import script_hint
from gpuce.store import names
from gpuce.store.footprints import DEPENDENCY_BYTES, Footprint
from gpuce.store.jobs import Whose
from gpuce.store.store import Store
from gpuce.store.submissions import LARGE_BYTES, Key, size_of
from gpuce.system import owners
from gpuce.system.context import out_of_reach
from gpuce.system.slices import in_slices
from gpuce.targets.target import EVERYWHERE, Target

T = TypeVar("T")

_MAX_PREVIEW_JOBS = 10_000
_MAX_PREVIEW_BYTES = 32 << 20
# For each user. A sweep may fill the memory, and every thread that computes slows the loop.
_LARGE_AT_ONCE, _PARSED_AT_ONCE = 2, 4
_FEW_WORDS = 1000
_MOST_PLACES = 64


# Refuses ids that a job cannot wait for. It gives our store, and then those of the other hosts that have some.
CheckIds = Callable[[Caller, Sequence[str]], Awaitable[list[Store]]]
# By target.
Requests = dict[str, Request]


class Submitting:
    def __init__(self, queue: Queue, settings: SettingsFollower, own_context: Context) -> None:
        self._queue, self._site, self._store = queue, queue.site, queue.store
        self._settings = settings
        self._own_context = own_context
        self._folder_name = ""
        self._mounts = os.readlink("/proc/self/ns/mnt")
        # Two clients may bring the same key at once.
        self._key_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._arriving: dict[str, tuple[Submission, Footprint]] = {}
        self._large: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_LARGE_AT_ONCE))
        self._parsing: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_PARSED_AT_ONCE))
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
            store, key, next(iter((await self._requests(params, caller, {})).values()))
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
        requests = await self._requests(params, caller, refusals)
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
        requests = await self._requests(params, caller, refusals)
        record, requests, _ = await self._record(
            requests, refusals, Key("", ""), caller, check_ids, dry_run=True
        )
        draft, request = record.submission, _with_the_files(requests)
        quota = bounds.StoreQuota.of(draft.owner, self._site.settings.limits, self._site.home.system)
        draft = await asyncio.to_thread(
            snapshots.take, draft, request, None, self._site.home, quota.input_size
        )
        each = await asyncio.to_thread(lambda: size_of(draft) + bounds.largest_job(request))
        shown = min(max(_MAX_PREVIEW_BYTES // each, 1), _MAX_PREVIEW_JOBS)
        jobs = [job async for job in in_slices(islice(replace(record, submission=draft).jobs(), shown))]
        warnings = list(draft.warnings)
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
        record, requests, awaited = await self._record(
            requests, refusals, Key(key, fingerprint), caller, check_ids, dry_run=False
        )
        draft, request = record.submission, _with_the_files(requests)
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

    async def _record(
        self,
        requests: Requests,
        refusals: dict[str, GpuceError],
        key: Key,
        caller: Caller,
        check_ids: CheckIds,
        dry_run: bool,
    ) -> tuple[SubmissionRecord, Requests, int]:
        """With the requests that their targets have approved, and the number of jobs that it waits for."""
        targets, request = self._queue.targets, _with_the_files(requests)
        project = None
        if request.spec.snapshot or (request.travels and request.spec.sandbox is None):
            cwd, project = request.spec.cwd, await asyncio.to_thread(snapshots.project_of, request)
            for name, other in requests.items():
                # All the jobs of a sweep are to run the same files.
                in_copy = bool(project) and (other.spec.snapshot or "snapshot" in targets.get(name).expresses)
                its_cwd = request.spec.cwd if other.spec.cwd == cwd else other.spec.cwd
                other.spec = replace(other.spec, cwd=its_cwd, snapshot=in_copy and not other.travels)
        checks = {
            name: self._check(one, targets.get(name), caller.principal, dry_run)
            for name, one in requests.items()
        }
        drafts = await places.those_that_take(checks, refusals)
        after, awaited = await self._dependencies(request, caller, check_ids)
        draft = places.combined(list(drafts.values()))
        warnings = bounds.first_warnings([*places.left_out(refusals), *draft.warnings])
        record = SubmissionRecord(
            submission=replace(draft, project=project, warnings=warnings),
            key=key,
            parameters=request.parameters,
            table=request.table,
            lines=request.lines,
            after=after,
        )
        if draft.places:
            shares = await self._queue.router.shares(record.at_places(), request.context["environ"], after)
            record = replace(record, shares=shares)
        return record, {name: requests[name] for name in drafts}, awaited

    async def _requests(
        self, params: JobRequest, caller: Caller, refusals: dict[str, GpuceError]
    ) -> Requests:
        settings = await self._settings.for_submission(caller.settings, local=caller.scopes is None)
        if self._site.home.system:
            params = without_unproven_subject(params, caller, settings)
        targets = targets_of(params, settings)
        if len(targets) > _MOST_PLACES:
            raise TooLarge(f"on: a submission may name up to {_MOST_PLACES} targets")
        for name in targets:
            self._queue.targets.get(name)  # A slip in one name must not pass for a refusal.
        asked = {name: self._request(params, caller, settings, name) for name in targets}
        return await places.those_that_take(asked, refusals)

    async def _request(self, params: JobRequest, caller: Caller, settings: Settings, target: str) -> Request:
        # In a thread, since default options may name files.
        async with self._parsing[caller.principal.uid] if self._site.home.system else nullcontext():
            request = await asyncio.to_thread(bounds.bounded_request, params, settings, target)
        if caller.scopes is not None:
            policy.check_request(request, settings.serve)
            notifiable.check(request.typed.get("notify", ()), settings.serve)
        request.spec = notifying.with_urls_hidden(request.spec, request.context)
        # A site may let remote callers use its other targets, and keep them off this machine.
        request.may_see_machine &= caller.scopes is None or target == "local"
        if self._site.home.system and caller.principal.subject is None:
            request.belong_to(vo_of(caller, request.owner(caller.principal).vo, vo_members(settings)))
        request.spec = within_limits(
            request.spec, request.owner(caller.principal), settings, self._site.home.system
        )
        return request

    async def _check(
        self, request: Request, target: Target[Any], owner: Principal, dry_run: bool
    ) -> Submission:
        """Its id is only a guess so far."""
        if unexpressed := request.fit(EVERYWHERE | target.expresses):
            words = ", ".join(unexpressed)
            raise Refused(
                f"the target {target.name} cannot honour {words}; leave that out, or use another target"
            )
        warnings, fault = await asyncio.to_thread(self._foresee, request)
        await notifying.check(request.context, self._site)
        approval = await target.check(request.spec, request.context, dry_run)
        if fault and self._is_certain(fault, request, owner, dry_run):
            raise fault.error
        request.warnings += warnings + ([f"as things stand here, gpuce {fault.error}"] if fault else [])
        request.warnings += variables.reference_warnings(request, approval.node_adds_variables)
        each = [" ".join(words) for words in request.after_each]
        waits = {"after": request.after, "after_any": request.after_any, "after_each": each}
        return Submission(
            id=self._store.next_id.get(),
            count=request.count,
            sweep=request.is_sweep,
            owner=request.owner(owner),
            spec=request.spec,
            submitted_at=time.time(),
            tag=secrets.token_hex(6),
            edition=EDITION,
            warnings=bounds.first_warnings([*request.warnings, *approval.warnings]),
            terms=approval.terms,
            pool=approval.pool,
            git=(request.commit, None) if request.commit else None,
            origin=request.origin,
            variable_names=tuple(dict(cast(Options, request.identity["options"]).get("env", ()))),
            waits_for={option: tuple(words) for option, words in waits.items() if words},
        )

    def _foresee(self, request: Request) -> tuple[list[str], program.Fault | None]:
        """Refuses what is certain to fail. Returns warnings, and any fault of the program's. It blocks."""
        request.check_folders()
        if request.spec.sandbox is not None:
            inputs.check(request.spec, self._site.settings.transfer)
        warnings = request.log_warnings() + variables.check_masks(request) + specs.warnings(request.spec)
        warnings += variables.check_size(request.spec, request.context)
        if request.spec.script and request.spec.script.interpreter:
            return warnings, _interpreter_fault(request, request.spec.script.interpreter)
        return warnings + missingfiles.check(request) + program.script_warnings(request), program.fault_of(
            request
        )

    def _is_certain(self, fault: program.Fault, request: Request, owner: Principal, dry_run: bool) -> bool:
        if not fault.of_the_machine:
            return True
        # A dry run is often of a job for another machine.
        elsewhere = dry_run or request.spec.target != "local" or request.mounts not in (None, self._mounts)
        if elsewhere or not program.is_same_for_all(request) or request.waits_for_others:
            return False
        return not (fault.may_be_made and self._store.tallies.total(Whose(owner.uid), UNFINISHED))

    @asynccontextmanager
    async def _with_copies(
        self, request: Request, draft: Submission, most_bytes: float
    ) -> AsyncIterator[tuple[Submission, str | None]]:
        """With a folder for its project or its local input files, if it has any. That is removed unless it is moved."""
        if not ((paths := inputs.local_inputs(request.spec)) or draft.project):
            yield draft, None
            return
        folder = f"{self._incoming}/{draft.tag}"
        try:
            await asyncio.to_thread(owners.provide_folder, folder, owners.current_uid())
            async with self._copying[owners.current_uid()]:
                if paths:
                    await asyncio.to_thread(inputs.copy, paths, folder, most_bytes)
                else:
                    home = self._site.home
                    draft = await asyncio.to_thread(snapshots.take, draft, request, folder, home, most_bytes)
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

    async def _dependencies(
        self, request: Request, caller: Caller, check_ids: CheckIds
    ) -> tuple[list[After], int]:
        """With the number of jobs in them."""
        after, awaited = [], 0
        lists = [("after_any", request.after_any), ("after", request.after)]
        for option, words in lists + [("after_each", words) for words in request.after_each]:
            try:
                stores = await check_ids(caller, words)
            except Refused as error:
                raise Refused(f"{option}: {error}") from None
            earlier, found, shared = awaited, IdRanges(), len(stores) > 1
            for store in stores:
                await (await select(store, caller, job_filter(words), looking=True)).add_ids_to(found)
            async for ids in in_slices(
                await asyncio.to_thread(found.ranges) if found.is_scattered else found.ranges()
            ):
                place = awaited - earlier if option == "after_each" else None
                after.append(After(ids.start, ids.stop, option != "after_any", place, shared))
                if (awaited := awaited + len(ids)) > bounds.MOST_AWAITED:
                    raise TooLarge(f"after: a job may wait for up to {bounds.MOST_AWAITED:,} others")
            if option == "after_each" and awaited - earlier != request.count:
                raise Refused(
                    f"after_each: {' '.join(words)[:60]} has {counted(awaited - earlier, 'job')}, and this has "
                    f"{request.count:,}; each waits for the one at its place, so there must be as many"
                    + f". For its whole sweep, write sweep:{words[0]}"
                    * " ".join(words).isdecimal()
                )
        each = [(place, upon) for place, job in enumerate(request.handed) for upon in job["after"]]
        if (awaited := awaited + len(each)) > bounds.MOST_AWAITED:
            raise TooLarge(f"after: a job may wait for up to {bounds.MOST_AWAITED:,} others")
        shared = len(await check_ids(caller, [str(upon) for _, upon in each])) > 1
        return after + [After(upon, upon + 1, True, place, shared) for place, upon in each], awaited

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


def _with_the_files(requests: Requests) -> Request:
    """The one by which the project is copied. They differ only in what their targets make of them."""
    return next((one for one in requests.values() if one.travels), next(iter(requests.values())))


def _interpreter_fault(request: Request, interpreter: Sequence[str]) -> program.Fault | None:
    """The copy of a script needs nothing else in order to start."""
    if request.spec.image or not request.may_see_machine:
        return None
    hint = script_hint(os.fsencode(f"#!{interpreter[0]}\n"))
    return (
        program.Fault(NoProgram(f"cannot run {request.spec.command[0]}: {hint}"), may_be_made=True)
        if hint
        else None
    )


def _footprint(submission: Submission, request: Request, awaited: int) -> Footprint:
    size = size_of(submission)
    in_all = size + bounds.size_of_jobs(request) + DEPENDENCY_BYTES * awaited
    return Footprint(submission.count, 1, in_all, size * (size > LARGE_BYTES))
