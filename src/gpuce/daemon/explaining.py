"""The handlers that explain jobs: why they wait or failed, what they said last, and how to submit them again."""

from __future__ import annotations

import asyncio
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from gpuce.api import calls
from gpuce.api.calls import JobFileParams, OneJob, SomeJobs, job_filter
from gpuce.api.types import (
    Advice,
    FailureGroup,
    JobExplanation,
    JobFileText,
    JobsExplanation,
    JobTail,
    JobView,
    WaitingGroup,
)
from gpuce.daemon import bounds, resubmission
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.failures.advice import Change, Trial, advice_for
from gpuce.daemon.failures.grouping import Census, FailedJob, grouped, pattern_of, telling_parameters
from gpuce.daemon.failures.logfiles import Testimony
from gpuce.daemon.jobreader import WITH_A_TAIL, JobReader
from gpuce.daemon.jobs import JobHandlers
from gpuce.daemon.revising import Reviser, changes_asked
from gpuce.daemon.selection import IdWord, select
from gpuce.daemon.settings import SettingsFollower
from gpuce.model.context import Context
from gpuce.model.errors import Forbidden, GpuceError, NotFound, Refused
from gpuce.model.ids import to_ranges
from gpuce.model.job import StoredJob
from gpuce.model.states import VERBS, State
from gpuce.queue import records
from gpuce.queue.queue import Queue
from gpuce.store.selection import Selection
from gpuce.system import disk, owners
from gpuce.system.ownertasks import PATIENCE_SECONDS
from gpuce.system.slices import in_slices
from gpuce.targets.jobfiles import context_file
from gpuce.targets.target import DeviceStatus

# Of one request's jobs: those that are grouped, those whose parameters are counted, and those that get a tail.
_MOST_GROUPED, _MOST_COUNTED, _MOST_TAILS = 2000, 20_000, 200
# Of its groups: those that are shown, and those about which the target is asked.
_MOST_GROUPS, _MOST_ASKED_ABOUT = 50, 5
_NOT_STARTED = State.WAITING, State.HELD
_DOUBT = "other jobs write to its log too, or have done so since, so these lines may be theirs"


class _HostsJobs(NamedTuple):
    """The chosen jobs that one host has."""

    reader: JobReader
    selection: Selection


class ExplainingHandlers:
    def __init__(self, queue: Queue, settings: SettingsFollower, jobs: JobHandlers) -> None:
        self._queue, self._home, self._settings, self._jobs = queue, queue.site.home, settings, jobs
        # For each user, since one such call may hold thousands of jobs.
        self._turns: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    def bindings(self) -> list[Binding]:
        return [
            bind(calls.WHY, self.why),
            bind(calls.WHY_JOBS, self.why_jobs),
            bind(calls.TAILS, self.tails),
            bind(calls.JOB_FILE, self.job_file),
        ]

    async def why(self, caller: Caller, params: OneJob) -> JobExplanation:
        reader, job = await self._jobs.one(caller, params["job"])
        details = await self._details(caller, reader, job)
        shown, said, advice = await reader.show(caller, job), None, None
        # One that keeps failing is as much in want of its last lines.
        if job.state in WITH_A_TAIL or shown["reason_code"] == "backoff":
            said = (await reader.testimonies(caller, [job])).get(job.id)
            shown["log_tail"] = said.words.tail if said else None
            advice = await self._advice(caller, reader, job, said, [str(job.id)])
        return {**shown, "details": details + _doubts(said), "advice": advice}

    async def why_jobs(self, caller: Caller, params: SomeJobs) -> JobsExplanation:
        parts = await self._parts(caller, params["ids"], strict=True)
        async with self._turns[caller.principal.uid]:
            counts = sum([await part.selection.counts() for part in parts], Counter[State]())
            census = await _census(caller, parts) if counts.total() <= _MOST_COUNTED else None
            failures = await self._failure_groups(caller, parts, census)
            waits = await self._waiting_groups(caller, parts)
        return {
            "counts": {state.value: counts[state] for state in State if counts[state]},
            "failures": failures,
            "waits": waits,
            "ungrouped": left_out(counts, VERBS["retry"], failures) | left_out(counts, _NOT_STARTED, waits),
        }

    async def tails(self, caller: Caller, params: SomeJobs) -> list[JobTail]:
        found: dict[int, str | None] = {}
        for part in await self._parts(caller, params["ids"], strict=False):
            jobs = await _first(caller, part, WITH_A_TAIL, _MOST_TAILS - len(found))
            found |= await part.reader.tails(caller, jobs)
        return [{"id": job_id, "log_tail": tail} for job_id, tail in found.items()]

    async def job_file(self, caller: Caller, params: JobFileParams) -> JobFileText:
        if is_sweep := IdWord.parse(params["id"]).is_sweep:
            parts = await self._parts(caller, [params["id"]], strict=True)
            found = [
                (part.reader, job) for part in parts for job in await _first(caller, part, set(State), 1)
            ]
        else:
            found = [await self._jobs.one(caller, params["id"])]
        for reader, job in found:
            if not caller.may_see(job):
                raise Forbidden(f"job {job.id} is another user's")
            async with self._turns[caller.principal.uid]:
                if is_sweep and job.submission.sweep:
                    return {"text": await self._sweep_file(reader, job)}
                return {"text": await asyncio.to_thread(resubmission.job_file, job)}
        raise NotFound(f"there is no job {params['id']}")

    async def _sweep_file(self, reader: JobReader, first: StoredJob) -> str:
        with owners.on_behalf_of(os.geteuid()):
            record = await asyncio.to_thread(records.read, self._home, first.submission.id)
        if record is None:
            raise Refused(
                f"there is no job file for sweep:{first.submission.id}, since its parameters are no longer "
                f"stored, as after a purge of some of its jobs; name one job, such as {first.id}"
            )
        revisions = set(reader.store.tallies.revisions(first.submission.id))
        are_alike = len(revisions) == 1 or revisions <= set(first.submission.places.values())
        return await asyncio.to_thread(resubmission.sweep_file, record, first, are_alike, first.attempts > 0)

    async def _parts(self, caller: Caller, ids: list[str], strict: bool) -> list[_HostsJobs]:
        if not ids:
            raise Refused("which jobs? Give their ids, such as sweep:12")
        return [
            _HostsJobs(reader, await select(reader.store, caller, job_filter(ids), looking=True))
            for reader in await self._jobs.readers(caller, ids, strict)
        ]

    async def _failure_groups(
        self, caller: Caller, parts: Sequence[_HostsJobs], census: Census | None
    ) -> list[FailureGroup]:
        failures: list[FailedJob] = []
        readers: dict[int, JobReader] = {}
        # However many were cancelled, those that failed come first.
        for states in WITH_A_TAIL, [State.CANCELLED]:
            for part in parts:
                jobs = await _first(caller, part, states, _MOST_GROUPED - len(failures))
                found = await part.reader.testimonies(caller, jobs) if states is WITH_A_TAIL else {}
                readers |= dict.fromkeys((job.id for job in jobs), part.reader)
                failures += [FailedJob.seen_by(caller, job, found.get(job.id)) for job in jobs]
        groups: list[FailureGroup] = []
        for alike in (await asyncio.to_thread(grouped, failures))[:_MOST_GROUPS]:
            example, ids = max(alike, key=FailedJob.need), to_ranges(one.id for one in alike)
            job, said, advice = example.job, example.testimony, None
            if len(groups) < _MOST_ASKED_ABOUT:
                advice = await self._advice(caller, readers[job.id], job, said, ids)
            groups.append(
                {
                    "count": len(alike),
                    "ids": ids,
                    "job": job.id,
                    "state": example.state.value,
                    "reason": example.reason,
                    "reason_code": example.reason_code,
                    "details": _doubts(*(one.testimony for one in alike)),
                    "cause": example.cause,
                    "log_tail": said.words.tail if said else None,
                    "params": await asyncio.to_thread(telling_parameters, alike, census),
                    "advice": advice,
                }
            )
        return groups

    async def _waiting_groups(self, caller: Caller, parts: Sequence[_HostsJobs]) -> list[WaitingGroup]:
        alike: dict[tuple[str | None, ...], list[int]] = defaultdict(list)
        examples: dict[tuple[str | None, ...], tuple[JobReader, JobView]] = {}
        for part in parts:
            outlines = await part.selection.only(_NOT_STARTED).first(_MOST_GROUPED)
            async for view in part.reader.views(caller, outlines):
                if view["state"] in _NOT_STARTED:
                    key: tuple[str | None, ...] = (
                        view["state"],
                        view["reason_code"],
                        pattern_of(view["reason"] or ""),
                    )
                    alike[key].append(view["id"])
                    examples.setdefault(key, (part.reader, view))
        groups: list[WaitingGroup] = []
        for key in sorted(alike, key=lambda key: -len(alike[key]))[:_MOST_GROUPS]:
            reader, view = examples[key]
            job = reader.store.jobs.get(view["id"]) if len(groups) < _MOST_ASKED_ABOUT else None
            groups.append(
                {
                    "count": len(alike[key]),
                    "ids": to_ranges(alike[key]),
                    "job": view["id"],
                    "state": view["state"],
                    "reason": view["reason"],
                    "reason_code": view["reason_code"],
                    "details": await self._details(caller, reader, job) if job else [],
                }
            )
        return groups

    async def _details(self, caller: Caller, reader: JobReader, job: StoredJob) -> list[str]:
        details = []
        if reader is not self._jobs.own:
            details = [f"it is in the queue of {reader.host}"]
        elif job.state is State.WAITING:
            try:
                details = await self._queue.targets.get(job.spec.target).details(job)
            except Refused:
                return []  # Its reason says what is wrong with the settings.
        # This machine's say who holds each card.
        is_private = job.spec.target == "local" or reader is not self._jobs.own
        return [] if caller.principal.subject is not None and is_private else details

    async def _advice(
        self, caller: Caller, reader: JobReader, job: StoredJob, said: Testimony | None, ids: list[str]
    ) -> Advice | None:
        if job.state is not State.FAILED or not caller.may_see(job):
            return None

        def refuse_if_elsewhere() -> None:
            if reader is not self._jobs.own:
                raise Refused(f"it is in the queue of {reader.host}, so ask there")

        async def cards() -> list[DeviceStatus]:
            refuse_if_elsewhere()
            environ = await self._environ_of(job)
            with owners.on_behalf_of(job.submission.owner.uid):
                return await self._queue.targets.get(job.spec.target).devices(environ)

        async def check(change: Change) -> None:
            refuse_if_elsewhere()
            if job.spec.foreground:
                return  # It cannot be retried, and its next `run` will be checked.
            settings = await self._settings.for_submission(caller.settings, local=caller.scopes is None)
            await Reviser(self._queue, settings, caller, changes_asked(change, "retry", caller, settings))(
                job
            )

        receipt = reader.store.history.last_receipt(job) or {}
        return await advice_for(job, receipt, said.words if said else None, Trial(cards, check), ids)

    async def _environ_of(self, job: StoredJob) -> dict[str, str]:
        """It may narrow the cards, and says which cluster is meant."""

        def read() -> dict[str, str] | None:
            try:
                context = msgspec.convert(disk.read_json(context_file(job.submission, self._home)), Context)
            except msgspec.ValidationError:
                return None
            bounds.check_context(context)
            return context.get("environ")

        environ = await self._jobs.own.files.read(job.submission.owner.uid, read, PATIENCE_SECONDS)
        if environ is None and not job.spec.foreground:
            raise GpuceError("its stored variables are gone")
        return self._queue.site.environ if environ is None else environ


async def _first(caller: Caller, part: _HostsJobs, states: Collection[State], count: int) -> list[StoredJob]:
    outlines = await part.selection.only(states).first(count) if count > 0 else []
    return [job async for one in in_slices(outlines) if (job := part.reader.as_seen_by(caller, one))]


async def _census(caller: Caller, parts: Sequence[_HostsJobs]) -> Census:
    census: Census = defaultdict(lambda: defaultdict(list))
    for reader, selection in parts:
        async for page in selection.pages():
            async for outline in in_slices(page):
                job = reader.as_seen_by(caller, outline)
                for name, value in job.params.items() if job and caller.may_see(job) else ():
                    census[name][value].append(outline.id)
    return census


def left_out(
    counts: Counter[State], states: Collection[State], groups: Sequence[WaitingGroup]
) -> dict[str, int]:
    """Only by a limit. Jobs that have moved on since they were counted are in no group either."""
    left = Counter({state.value: counts[state] for state in State if state in states})
    if left.total() <= _MOST_GROUPED and len(groups) < _MOST_GROUPS:
        return {}
    for group in groups:
        left[group["state"]] -= group["count"]
    return dict(+left)


def _doubts(*said: Testimony | None) -> list[str]:
    return [_DOUBT] if any(one and one.doubtful and one.words.tail for one in said) else []
