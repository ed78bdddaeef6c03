"""From a client's request to the draft of a submission: the checks, and the approval of each of its targets."""

from __future__ import annotations

import asyncio
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from typing import Any, cast

from msgspec.structs import replace

from gpuce.api.calls import job_filter
from gpuce.api.options import Options
from gpuce.api.requests import JobRequest
from gpuce.daemon import (
    bounds,
    folders,
    inputs,
    missingfiles,
    notifying,
    places,
    program,
    runinput,
    snapshots,
    specs,
    variables,
)
from gpuce.daemon.access import Caller, vo_of
from gpuce.daemon.identities import vo_members, without_unproven_subject
from gpuce.daemon.limits import within_limits
from gpuce.daemon.remote import notifiable, policy
from gpuce.daemon.request import Request, targets_of
from gpuce.daemon.selection import select
from gpuce.daemon.settings import SettingsFollower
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
from gpuce.store.jobs import Whose
from gpuce.store.store import Store
from gpuce.store.submissions import Key
from gpuce.system.slices import in_slices
from gpuce.targets.target import EVERYWHERE, Target

# For each user. Every thread that computes slows the loop.
_PARSED_AT_ONCE = 4
_MOST_PLACES = 64

# Refuses ids that a job cannot wait for. It gives our store, and then those of the other hosts that have some.
CheckIds = Callable[[Caller, Sequence[str]], Awaitable[list[Store]]]
# By target.
Requests = dict[str, Request]


class Drafter:
    """Nothing here is stored."""

    def __init__(self, queue: Queue, settings: SettingsFollower) -> None:
        self._queue, self._site, self._store = queue, queue.site, queue.store
        self._settings = settings
        self._mounts = os.readlink("/proc/self/ns/mnt")
        self._parsing: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_PARSED_AT_ONCE))

    async def requests(self, params: JobRequest, caller: Caller, refusals: dict[str, GpuceError]) -> Requests:
        """Those for the targets that it names. One that is refused is added to `refusals` instead."""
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

    async def record(
        self,
        requests: Requests,
        refusals: dict[str, GpuceError],
        key: Key,
        caller: Caller,
        check_ids: CheckIds,
        dry_run: bool,
    ) -> tuple[SubmissionRecord, Requests, int]:
        """With the requests that their targets have approved, and the number of jobs that it waits for."""
        targets, request = self._queue.targets, with_the_files(requests)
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
        runinput.fit(request, target)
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
        folders.check(request)
        if request.spec.sandbox is not None:
            inputs.check(request.spec, self._site.settings.transfer)
        warnings = (
            folders.log_warnings(request) + variables.check_masks(request) + specs.warnings(request.spec)
        )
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


def with_the_files(requests: Requests) -> Request:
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
