"""The handlers for jobs: submitting, listing, waiting and controlling."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Iterable

from gpuce.api import calls
from gpuce.api.calls import (
    ControlJobParams,
    ControlParams,
    ListParams,
    NoParams,
    OneJob,
    SelectParams,
    WaitParams,
    job_filter,
)
from gpuce.api.requests import JobRequest
from gpuce.api.types import (
    Accepted,
    Changed,
    JobExplanation,
    JobHistory,
    JobPage,
    Preview,
    RecentJobs,
    WaitResult,
)
from gpuce.daemon import controls
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.intake import Intake
from gpuce.daemon.jobreader import JobReader
from gpuce.daemon.neighbourhood import Neighbourhood
from gpuce.daemon.site import Targets
from gpuce.model.attempt import Context
from gpuce.model.errors import Refused
from gpuce.model.ids import to_ranges
from gpuce.model.job import Job
from gpuce.model.states import State
from gpuce.store.ledger import IS_UNFINISHED
from gpuce.targets.quota import Quota


class JobHandlers:
    """Controls and `wait` reach another host's jobs only by their ids, so `--all` never does."""

    def __init__(self, targets: Targets, own_context: Context) -> None:
        self._targets = targets
        self._site = targets.site
        self._intake = Intake(targets, own_context)
        self._own = JobReader(self._site.ledger, self._site.home, self._explain)
        self._neighbours = Neighbourhood(self._site, self._own)

    def bindings(self) -> list[Binding]:
        return [
            bind(calls.SUBMIT, self.submit),
            bind(calls.PREVIEW, self.preview),
            bind(calls.RECENT, self.recent),
            bind(calls.JOBS, self.jobs),
            bind(calls.SHOW, self.show),
            bind(calls.WHY, self.why),
            bind(calls.SELECT, self.select),
            bind(calls.WAIT, self.wait),
            bind(calls.CONTROL, self.control),
            bind(calls.CONTROL_JOB, self.control_job),
        ]

    def find(self, caller: Caller, word: str) -> Job:
        """One of this daemon's own jobs."""
        return self._own.one(caller, word)

    def counts(self, caller: Caller) -> dict[str, int]:
        """Of this daemon's own jobs, by state."""
        return self._own.select(caller, job_filter()).counts()

    async def submit(self, caller: Caller, params: JobRequest) -> Accepted:
        submission = await self._intake.submit(params, caller)
        return {
            "id": submission.id,
            "count": submission.count,
            "sweep": submission.sweep,
            "target": submission.spec.target,
            "warnings": list(submission.warnings),
        }

    async def preview(self, caller: Caller, params: JobRequest) -> Preview:
        return await self._intake.preview(params, caller)

    async def recent(self, caller: Caller, params: NoParams) -> RecentJobs:
        readers = [self._own, *(one.reader for one in await self._neighbours.all(listing=True))]
        parts = [reader.recent(caller) for reader in readers]
        jobs = sorted((job for part in parts for job in part["jobs"]), key=lambda job: job["id"])
        return {"jobs": jobs, "others": _added(part["others"] for part in parts)}

    async def jobs(self, caller: Caller, params: ListParams) -> JobPage:
        if params["ids"]:
            neighbours = await self._neighbours.having(caller, params["ids"], params["strict"])
        else:
            neighbours = await self._neighbours.all(listing=True)
        readers = [self._own, *(one.reader for one in neighbours)]
        strict = params["strict"] and not neighbours
        found = [job for reader in readers for job in reader.page(caller, params, strict)]
        jobs = sorted(found, key=lambda job: job["id"])[: params["limit"]]
        return {"jobs": jobs, "next": jobs[-1]["id"] if len(jobs) == params["limit"] else None}

    async def show(self, caller: Caller, params: OneJob) -> JobHistory:
        neighbour = await self._neighbours.keeper(caller, params["job"])
        return await (neighbour.reader if neighbour else self._own).show(caller, params["job"])

    async def why(self, caller: Caller, params: OneJob) -> JobExplanation:
        word = params["job"]
        if neighbour := await self._neighbours.keeper(caller, word):
            shown = await neighbour.reader.show(caller, word)
            return {**shown, "details": [f"it was submitted on {neighbour.instance}"]}
        job = self._own.one(caller, word)
        details = await self._targets.get(job.spec.target).details(job) if job.state is State.WAITING else []
        return {**await self._own.show(caller, word), "details": details}

    async def select(self, caller: Caller, params: SelectParams) -> list[str]:
        selection = self._own.select(caller, params, looking=False)
        return to_ranges(selection.ids(IS_UNFINISHED if params["unfinished"] else "1"))

    async def wait(self, caller: Caller, params: WaitParams) -> WaitResult:
        if not (neighbours := await self._neighbours.having(caller, params["ids"], params["strict"])):
            return await self._own.wait(caller, params)
        deadline = time.monotonic() + params["timeout"]
        at_once: WaitParams = {"ids": params["ids"], "timeout": 0, "strict": False}
        while True:
            parts = [await self._own.wait(caller, at_once)]
            parts += [await one.reader.wait(caller, at_once) for one in neighbours if await one.refresh()]
            if (done := all(part["done"] for part in parts)) or time.monotonic() >= deadline:
                failures = [job for part in parts for job in part["failures"] if done]
                return {
                    "done": done,
                    "counts": _added(part["counts"] for part in parts),
                    "failures": failures,
                }
            await asyncio.sleep(min(0.5, params["timeout"]))

    async def control(self, caller: Caller, params: ControlParams) -> Changed:
        # What an unanswered purge has removed is no longer there to be found.
        verb, strict = params["verb"], not caller.repeats
        neighbours = await self._neighbours.having(caller, params["ids"] or [], strict)
        if neighbours and verb != "cancel":
            raise Refused(
                f"only the host that submitted a job can {verb} it; ask on {neighbours[0].instance}"
            )
        chosen = self._own.select(caller, params, looking=False, strict=strict and not neighbours)
        parts = [await controls.control(self._targets, verb, chosen, params["asked_at"])]
        self._targets.local.dispatcher.guard()
        parts += [one.cancel(caller, params) for one in neighbours]
        return {
            "changed": [ids for part in parts for ids in part["changed"]],
            "count": sum(part["count"] for part in parts),
            "problems": [problem for part in parts for problem in part["problems"]],
        }

    async def control_job(self, caller: Caller, params: ControlJobParams) -> Changed:
        result = await self.control(
            caller, {"verb": params["verb"], "asked_at": params["asked_at"], **job_filter([params["job"]])}
        )
        if result["problems"]:
            raise Refused(result["problems"][0])
        return result

    def _explain(self, job: Job) -> tuple[str, str]:
        """Worked out on demand, since storing it would cost a write for every waiting job at every change."""
        if job.blocked:
            awaited = to_ranges(self._site.ledger.awaited(job))
            return "dependency", f"waits for job {', '.join(awaited[:5])}{' and more' * (len(awaited) > 5)}"
        if not Quota(self._site).room(job):
            return "limit", "it would take its owner or VO past the site's limit on GPUs at once"
        try:
            return self._targets.get(job.spec.target).explain(job)
        except Refused as error:
            return "settings", str(error)


def _added(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return sum(map(Counter, counts), Counter[str]())
