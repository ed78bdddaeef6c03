"""The handlers for what jobs leave on hosts: their files, and the jobs themselves when a host is gone for good."""

from __future__ import annotations

import time

from gpuce.api import calls
from gpuce.api.calls import BringBackParams, OneTarget, job_filter
from gpuce.api.types import BroughtBack
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.jobs import JobHandlers
from gpuce.daemon.selection import select
from gpuce.daemon.settings import SettingsFollower
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import StoredJob
from gpuce.model.states import UNFINISHED
from gpuce.queue.controls import Control
from gpuce.queue.queue import Queue


class HostHandlers:
    def __init__(self, queue: Queue, settings: SettingsFollower, jobs: JobHandlers) -> None:
        self._queue, self._settings, self._jobs = queue, settings, jobs

    def bindings(self) -> list[Binding]:
        return [bind(calls.BRING_BACK, self.bring_back), bind(calls.ABANDON, self.abandon)]

    async def bring_back(self, caller: Caller, params: BringBackParams) -> BroughtBack:
        await self._settings.follow(caller.settings)
        # The jobs of a submission share one copy on each host.
        copies: dict[tuple[int, str], StoredJob] = {}
        for reader in await self._jobs.readers(caller, params["ids"], strict=True, looking=False):
            async for page in (
                await select(reader.store, caller, job_filter(params["ids"]), looking=False)
            ).pages():
                for job in page:
                    copies.setdefault((job.submission.id, job.spec.target), job)
        brought: BroughtBack = {"paths": [], "warnings": [], "problems": []}
        for job in copies.values():
            try:
                paths, warnings, problem = await self._queue.targets.get(job.spec.target).bring_back(
                    job, params["folder"]
                )
            except GpuceError as error:
                paths, warnings, problem = [], [], str(error)
            brought["paths"] += paths
            brought["warnings"] += warnings
            brought["problems"] += [problem] if problem else []
        return brought

    async def abandon(self, caller: Caller, params: OneTarget) -> int:
        await self._settings.follow(caller.settings)
        if not self._queue.site.settings.is_host(name := params["target"]):
            raise Refused(f"{name} is not a host")
        selection = (await select(self._queue.store, caller, job_filter(target=name), looking=False)).only(
            UNFINISHED
        )
        count = len(await selection.ids())
        with self._queue.admission.keeping_back(selection):
            await self._queue.targets.get(name).abandon()
            await Control(self._queue, "cancel", selection, time.time(), f"{name} was removed").carry_out()
        return count
