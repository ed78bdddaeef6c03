"""The handlers for the machine and the site: devices, targets, drains and the daemon itself."""

from __future__ import annotations

import asyncio
import os
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, cast

import msgspec

from gpuce import __version__
from gpuce.api import calls
from gpuce.api.calls import DrainParams, GpusParams, NoParams, TargetParams, TargetsParams
from gpuce.api.types import DaemonStatus, DeviceView, FindingView, ServeLimits, TargetView
from gpuce.daemon import doctor
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.remote import policy
from gpuce.daemon.selection import whose_jobs
from gpuce.daemon.settings import SettingsFollower
from gpuce.daemon.views import timestamp
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.states import UNFINISHED
from gpuce.queue.queue import Queue
from gpuce.settings import plain
from gpuce.settings.remote import offered_targets
from gpuce.system.slices import in_slices
from gpuce.targets.target import DeviceStatus, Finding, NoDevices, Target


class MachineHandlers:
    def __init__(self, queue: Queue, settings: SettingsFollower) -> None:
        self._queue, self._targets, self._settings = queue, queue.targets, settings
        self._site = queue.site
        self._started_at = time.time()

    def bindings(self) -> list[Binding]:
        return [
            bind(calls.GPUS, self.gpus),
            bind(calls.TARGETS, self.targets),
            bind(calls.DRAIN, self.drain),
            bind(calls.DOCTOR, self.doctor),
            bind(calls.SITE_FACTS, self.site_facts),
            bind(calls.SERVE_LIMITS, self.serve_limits),
            bind(calls.STATUS, self.status),
        ]

    async def gpus(self, caller: Caller, params: GpusParams) -> list[DeviceView]:
        await self._settings.follow(caller.settings)
        name, environ = params["target"] or self._site.settings.default_target, params["environ"]
        if caller.scopes is not None:
            name, environ = policy.allowed_target(params["target"], self._site.settings), self._site.environ
        try:
            views = cast(list[DeviceView], msgspec.to_builtins(await self._devices(name, environ)))
        except NoDevices:
            if params["required"]:
                raise
            return []

        def is_own(job_id: int) -> bool:
            return (job := self._queue.job(job_id)) is not None and caller.owns(job)

        return [caller.redacted_device(view, is_own) for view in views]

    async def _devices(self, named: str, environ: Mapping[str, str]) -> list[DeviceStatus]:
        """Of several targets, one that fails has a row that says why."""
        targets = self._targets.named(named)
        if named != "all" and len(targets) == 1:
            return await targets[0].devices(environ)

        async def rows(target: Target[Any]) -> list[DeviceStatus]:
            try:
                return await target.devices(environ)
            except NoDevices:
                return []
            except GpuceError as error:
                return [
                    DeviceStatus(
                        index=None, state="unreachable", reason=str(error), node="", target=target.name
                    )
                ]

        return [row for some in await asyncio.gather(*map(rows, targets)) for row in some]

    async def targets(self, caller: Caller, params: TargetsParams) -> list[TargetView]:
        await self._settings.follow(caller.settings)
        settings, names = self._site.settings, params["names"]
        if caller.scopes is not None:
            names = [policy.allowed_target(name, settings) for name in names or offered_targets(settings)]
        names = names or self._targets.all_names()
        jobs = {self._targets.get(name).name: Counter[tuple[str | None, str | None, str]]() for name in names}
        store = self._queue.store
        async for first, revision, state, count in in_slices(store.tallies.by_submission(UNFINISHED)):
            submission = store.submissions.exists(first) and store.submissions.outline(first, revision)
            if submission and submission.spec.target in jobs:
                jobs[submission.spec.target][submission.spec.queue, submission.owner.vo, state] += count
        return [
            {
                "name": name,
                "kind": self._targets.kind_of(name),
                "drained": self._site.drains.get(name),
                "jobs": [
                    {"queue": queue, "vo": vo, "state": state, "count": count}
                    for (queue, vo, state), count in counts.items()
                ],
            }
            for name, counts in jobs.items()
        ]

    async def drain(self, caller: Caller, params: DrainParams) -> list[str]:
        what, reason = params["what"], params["reason"]
        caller.must_be_admin("drain the machine's queue")
        await self._settings.follow(caller.settings)
        found = {device.uuid: device.label for device in await self._targets.local.resolve(what)}
        if not found and what not in self._site.drains.keys() | self._site.planned_drains.keys():
            try:
                self._targets.get(what)
            except Refused:
                raise Refused(
                    f"{what} is neither a device nor a target; `gpuce gpus` lists the devices"
                ) from None
        for name in found or [what]:
            self._queue.drain(name, reason, params["at"])
        return list(found.values()) or [what]

    async def doctor(self, caller: Caller, params: TargetParams) -> list[FindingView]:
        findings = await doctor.examine(
            self._queue, self._settings, caller.settings, params["target"], params["environ"]
        )
        findings += [
            Finding("drain", "warning", f"{what} {plan}") for what, plan in self._site.planned_drains.items()
        ]
        findings += [Finding("disk", "fault", reason) for reason in self._queue.disk.held.values()]
        return [{"check": one.check, "status": one.status, "detail": one.detail} for one in findings]

    async def site_facts(self, caller: Caller, params: NoParams) -> dict[str, object]:
        pretending = {"quality_level": "development"} if self._site.home.pretend else {}
        return plain(self._site.settings.site) | pretending

    async def serve_limits(self, caller: Caller, params: NoParams) -> ServeLimits:
        await self._settings.follow(caller.settings)
        serve = self._site.settings.serve
        return {
            "max_body": serve.max_body,
            "max_connections": serve.max_connections,
            "max_delay": serve.max_delay,
            "max_rate": serve.max_rate,
        }

    async def status(self, caller: Caller, params: NoParams) -> DaemonStatus:
        return {
            "pid": os.getpid(),
            "version": __version__,
            "started_at": timestamp(self._started_at),
            "jobs": {
                str(state): count
                for state, count in self._queue.store.tallies.total(whose_jobs(caller, looking=True)).items()
            },
        }
