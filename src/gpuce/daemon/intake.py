"""Taking a submission in: keys, dependencies, its target's consent, and the record."""

from __future__ import annotations

import asyncio
import os
import secrets
import shutil
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import islice
from typing import Any

from gpuce.api.requests import JobRequest
from gpuce.api.types import Preview
from gpuce.daemon import inputs, keys, lacking, program, variables
from gpuce.daemon.access import Caller, vo_of
from gpuce.daemon.binding import RestartNeeded
from gpuce.daemon.limits import check_waiting, within_limits
from gpuce.daemon.request import Request
from gpuce.daemon.selection import Selection
from gpuce.daemon.site import Targets
from gpuce.daemon.views import planned_view
from gpuce.model.attempt import Context
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import EDITION, Principal, Submission
from gpuce.model.units import format_duration
from gpuce.shepherd.sandbox import INPUTS
from gpuce.store import names
from gpuce.system import disk, owners
from gpuce.system.context import out_of_reach
from gpuce.targets.target import EVERYWHERE, Target

_MAX_PREVIEW_JOBS = 10_000


class Intake:
    def __init__(self, targets: Targets, own_context: Context) -> None:
        self._targets = targets
        self._site = targets.site
        self._ledger = targets.site.ledger
        self._own_context = own_context
        self._mounts = os.readlink("/proc/self/ns/mnt")
        # Long copies must leave threads for other work, and one user's must not hold up another's.
        self._copying: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(3))
        self._incoming = f"{self._site.home.local}/incoming"
        # What the last daemon was still copying, it never acknowledged.
        shutil.rmtree(self._incoming, ignore_errors=True)

    async def submit(self, params: JobRequest, caller: Caller) -> Submission:
        request = await self._request(params, caller)
        owner = caller.principal
        may_make_way = caller.repeats < 3 and caller.scopes is None and not self._site.home.system
        key = keys.key_of(owner, request.key or params["nonce"])
        target = self._targets.get(request.spec.target)
        if (submission := self._repeated(key, request)) is None:
            request.warnings += self._context_warnings(request.context, may_make_way)
            draft = await self._check(request, target, owner, dry_run=False)
            async with self._copied_inputs(request, draft["tag"]) as copies:
                # Another client may have brought the same key meanwhile.
                submission = self._repeated(key, request) or self._record(request, draft, key, copies, caller)
        self._targets.local.dispatcher.guard()
        try:
            await target.accept(submission)
        except Refused:
            self._ledger.withdraw(submission)
            raise
        return submission

    async def preview(self, params: JobRequest, caller: Caller) -> Preview:
        request, owner = await self._request(params, caller), caller.principal
        target = self._targets.get(request.spec.target)
        self._dependencies(request, caller)
        draft = Submission(id=self._next_id(), **await self._check(request, target, owner, dry_run=True))
        jobs = list(islice(request.jobs(draft), _MAX_PREVIEW_JOBS))
        warnings = list(draft.warnings)
        if len(jobs) < draft.count:
            warnings.append(f"only the first {len(jobs):,} of its {draft.count:,} jobs are shown")
        return {
            "text": target.preview(jobs, request.context),
            "jobs": [planned_view(job, self._site.home) for job in jobs],
            "warnings": warnings,
        }

    async def _request(self, params: JobRequest, caller: Caller) -> Request:
        settings = await self._targets.settings_of(caller.settings, local=caller.scopes is None)
        # In a thread, since default options may name files.
        request = await asyncio.to_thread(Request, params, settings)
        # A site may let remote callers use its other targets, and keep them off this machine.
        request.may_see_machine = caller.scopes is None or request.spec.target == "local"
        if self._site.home.system:
            if caller.principal.subject is None:
                request.belong_to(vo_of(caller, request.owner(caller.principal).vo, settings.system.vos))
            if request.spec.grace > (longest := settings.system.max_overrun):
                has = format_duration(request.spec.grace)
                raise Refused(
                    f"the site allows a --grace of up to {format_duration(longest)}, and the job's is {has}"
                )
        request.spec = within_limits(request.spec, request.owner(caller.principal), settings.limits)
        return request

    async def _check(
        self, request: Request, target: Target, owner: Principal, dry_run: bool
    ) -> dict[str, Any]:
        """The fields of a `Submission`, all but its id."""
        if unexpressed := request.fit(EVERYWHERE | target.expresses):
            words = ", ".join(unexpressed)
            raise Refused(
                f"the target {target.name} cannot honour {words}; leave that out, or use another target"
            )
        warnings, fault = await asyncio.to_thread(self._foresee, request)
        terms = await target.check(request.spec, request.context, dry_run)
        if fault and self._is_certain(fault, request, owner, dry_run):
            raise fault.error
        request.warnings += warnings + ([f"as things stand here, gpuce {fault.error}"] if fault else [])
        request.warnings += variables.reference_warnings(request, terms.notes.get("runs_shepherd", False))
        return {
            "edition": EDITION,
            "count": request.count,
            "sweep": request.is_sweep,
            "owner": request.owner(owner),
            "spec": request.spec,
            "submitted_at": time.time(),
            "tag": secrets.token_hex(6),
            "warnings": (*request.warnings, *terms.warnings),
            "terms": terms.notes,
        }

    def _foresee(self, request: Request) -> tuple[list[str], program.Fault | None]:
        """Refuses what is certain to fail. Returns warnings, and any fault of the program's. It blocks."""
        request.check_folders()
        if request.spec.sandbox is not None:
            inputs.check(request.spec, self._site.settings.transfer)
        checks = (
            Request.log_warnings,
            variables.check_masks,
            variables.check_size,
            lacking.check,
            program.script_warnings,
        )
        return [warning for check in checks for warning in check(request)], program.fault_of(request)

    def _is_certain(self, fault: program.Fault, request: Request, owner: Principal, dry_run: bool) -> bool:
        if not fault.of_the_machine:
            return True
        # A dry run is often of a job for another machine.
        elsewhere = dry_run or request.spec.target != "local" or request.mounts not in (None, self._mounts)
        if elsewhere or not program.is_same_for_all(request) or request.after or request.after_any:
            return False
        return not (
            fault.may_be_made and self._ledger.jobs.where("ended_at IS NULL AND uid = ? LIMIT 1", owner.uid)
        )

    @asynccontextmanager
    async def _copied_inputs(self, request: Request, tag: str) -> AsyncIterator[str | None]:
        """A folder with copies of its local input files, if it has any. It is removed unless it is moved."""
        if not (paths := inputs.local_inputs(request.spec)):
            yield None
            return
        folder = f"{self._incoming}/{tag}"
        try:
            owners.provide_folder(folder, owners.current_uid())
            async with self._copying[owners.current_uid()]:
                await asyncio.to_thread(inputs.copy, paths, folder)
            yield folder
        finally:
            if os.path.isdir(folder):
                await asyncio.to_thread(owners.remove_folder, folder, owners.current_uid())

    def _repeated(self, key: str, request: Request) -> Submission | None:
        rows = self._ledger.database.rows("SELECT id, fingerprint FROM submissions WHERE key = ?", key)
        if not rows:
            return None
        first = self._ledger.jobs.submission(rows[0][0])
        if not keys.repeats(request, key, first, rows[0][1]):
            raise Refused(
                f"the key {request.key!r} belongs to job {first.id}, which is different; use another"
            )
        return first

    def _record(
        self, request: Request, draft: dict[str, Any], key: str, copies: str | None, caller: Caller
    ) -> Submission:
        home, room = self._site.home, self._site.room
        after = self._dependencies(request, caller)
        check_waiting(request.count, draft["owner"], self._site.settings.limits, self._ledger.database)
        if not room.enough():
            raise GpuceError(room.complaint)
        try:
            if request.key and not home.is_own(instance := names.take_key(home, key)):
                raise Refused(f"the key {request.key!r} was used on {instance}; repeat the submission there")
            submission = Submission(id=names.take_ids(home, self._next_id(), request.count), **draft)
            with owners.filling(home.submission_folder(submission.id), submission.owner.uid) as folder:
                if copies is not None:
                    os.rename(copies, f"{folder}/{INPUTS}")
                disk.write_json(home.context_file(submission.id), request.context, durable=True)
        except OSError as error:
            if error.errno not in disk.FULL:
                raise GpuceError(f"cannot write to the state folder {home.base}: {error.strerror}") from None
            room.give_up_reserve()
            raise GpuceError(room.complaint) from None
        self._ledger.database.remember("next_id", submission.ids.stop)
        jobs = request.jobs(submission, blocked=bool(after))
        self._ledger.add(submission, key, keys.fingerprint(key, request), jobs, after)
        return submission

    def _next_id(self) -> int:
        return int(self._ledger.database.recall("next_id", 1))

    def _dependencies(self, request: Request, caller: Caller) -> dict[int, bool]:
        after: dict[int, bool] = {}
        for needs_success, words in (False, request.after_any), (True, request.after):
            try:
                after |= dict.fromkeys(Selection(self._ledger, caller, True, words).ids(), needs_success)
            except Refused as error:
                raise Refused(f"after: {error}") from None
        return after

    def _context_warnings(self, wanted: Context, may_make_way: bool) -> list[str]:
        """Only root can raise a hard limit or a priority, so a daemon may be unable to pass on the submitter's."""
        if not (tighter := out_of_reach(wanted, self._own_context)):
            return []
        if may_make_way and not out_of_reach(self._own_context, wanted):
            raise RestartNeeded(f"it was started with a tighter {', '.join(tighter)}")
        return [
            f"the job gets the daemon's tighter {', '.join(tighter)}; `gpuce daemon stop` lets yours apply"
        ]
