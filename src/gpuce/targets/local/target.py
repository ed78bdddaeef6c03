"""This machine as a target."""

from __future__ import annotations

import asyncio
import os
import shlex
import time
from collections.abc import Mapping, Sequence
from functools import partial
from math import inf

from gpuce.api.types import Entrance
from gpuce.devices import mps, offering
from gpuce.model.context import Context
from gpuce.model.device import FREE, Device, Reading
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import JobSpec, StoredJob, Submission, Wait
from gpuce.model.life import Running, Suspended, Timing
from gpuce.model.units import counted, format_size
from gpuce.targets.described import request_comments
from gpuce.targets.local import diagnosis, loads, preflight, reasons
from gpuce.targets.local.dispatcher import Dispatcher, LocalSettings
from gpuce.targets.local.occupancy import LocalTerms, need_of
from gpuce.targets.local.orphans import LocalAttempt, LocalHandle, handle_from_files
from gpuce.targets.orders import command_of
from gpuce.targets.target import (
    BY_SHEPHERD,
    Approval,
    DeviceStatus,
    Finding,
    FoundAttempt,
    NoDevices,
    Site,
    Target,
)
from gpuce.targets.wording import wanted

# How long a `gpuce run` has to get its shepherd in touch, after submitting or after the daemon's restart.
_ATTACH_SECONDS = 20.0
# A shepherd that works acts on a limit or a cancel within this long.
_SHEPHERDS_MARGIN = 2.0
_TURNED_OFF = (
    "this machine's GPUs are given out only by its shared queue; unset GPUCE_HOME to use that, or use --on"
)
_TRY_PRETEND = "To try gpuce without a GPU, use `gpuce --pretend 2 ...`"


class LocalTarget(Target[LocalHandle]):
    Settings = LocalSettings
    changes_time_limits = True
    can_be_entered = True
    expresses = BY_SHEPHERD | {
        "gpus",
        "gpu_model",
        "gpu_vendor",
        "gpu_mem",
        "share",
        "mics",
        "cpus",
        "mem",
        "time",
        "priority",
    }

    def __init__(self, name: str, site: Site, settings: LocalSettings) -> None:
        super().__init__(name, site, settings)
        self.dispatcher = Dispatcher(self)
        self.shepherding = self.dispatcher.attempts
        self._cards, self._occupancy = self.dispatcher.cards, self.dispatcher.occupancy
        self._unattached_since: dict[int, float] = {}

    def configure(self, settings: LocalSettings) -> None:
        super().configure(settings)
        self.dispatcher.configure()

    async def check(self, spec: JobSpec, context: Context, dry_run: bool) -> Approval:
        if self._is_turned_off(spec) and not dry_run:
            raise Refused(_TURNED_OFF)
        if spec.mem and self.site.home.system:
            await self._cards.discover(60)
        self._check_size(spec)
        warnings = await asyncio.to_thread(preflight.check, spec, context["environ"], self.site, dry_run)
        terms = await self._check_devices(spec, context)
        return Approval(terms=terms, pool=",".join(terms.get("allowed", ())), warnings=tuple(warnings))

    def _is_turned_off(self, spec: JobSpec) -> bool:
        home = self.site.home
        is_private = not (home.system or home.pretend or home.in_allocation)
        return is_private and not self.site.settings.system.private_queues and bool(spec.gpus or spec.mics)

    def _check_size(self, spec: JobSpec) -> None:
        host = self._occupancy.host
        if (spec.cpus or 0) > host.cpus:
            raise Refused(f"the job needs {spec.cpus} CPUs, and this machine has {host.cpus}")
        if spec.mem and spec.mem > host.mem:
            has = format_size(host.mem)
            raise Refused(f"the job needs {format_size(spec.mem)} of memory, and this machine has {has}")
        if spec.mem and spec.gpus < host.gpus and spec.mem > (most := host.own(spec).mem + host.common.mem):
            raise Refused(
                f"a job with {counted(spec.gpus, 'GPU')} may have {format_size(most)} of memory here, "
                "since the rest is kept for jobs on the other GPUs; ask for less, or for more GPUs"
            )

    async def _check_devices(self, spec: JobSpec, context: Context) -> LocalTerms:
        need = need_of(spec)
        if not need.gpus and not need.mics:
            return {}
        # A refusal must not rest on an old list.
        for max_age in 60, 0:
            await self._cards.discover(max_age)
            visible = self._cards.machine.visible(context["environ"])
            if need.choose([device for device in visible if need.suits(device)]) is not None:
                devices = self._cards.devices
                terms = LocalTerms()
                if len(visible) < len(devices):
                    terms["allowed"] = [device.uuid for device in visible]
                if assigned := [device.uuid for device in visible if device not in devices]:
                    terms["assigned"] = assigned
                if mps.is_named_in({**context["environ"], **context.get("named", {})}):
                    terms["mps"] = True
                return terms
        raise Refused(self._shortfall(spec, visible, context["environ"]))

    def preview(self, jobs: Sequence[StoredJob], context: Context) -> str:
        spec = jobs[0].spec
        folder = spec.cwd if spec.sandbox is None else "a folder of its own"
        heading = f"# {counted(len(jobs), 'job')} for {self.name}, with {wanted(spec)}, in {folder}"
        return "\n".join(
            [
                heading,
                *request_comments(jobs[0], self.site.home),
                *(shlex.join(command_of(job)) for job in jobs),
            ]
        )

    async def dispatch(self) -> None:
        for job_id, since in list(self._unattached_since.items()):
            if job_id in self.shepherding.shepherds or not ((job := self.queue.job(job_id)) and job.ready):
                del self._unattached_since[job_id]
            elif time.monotonic() - since > _ATTACH_SECONDS:
                self.shepherding.abandon(job)
        await self.dispatcher.dispatch()

    def weigh(self, job: StoredJob) -> float:
        return self._occupancy.host.in_gpus(job.spec)

    def obstacle(self, job: StoredJob) -> Wait | None:
        if self._is_turned_off(job.spec):
            return Wait("settings", _TURNED_OFF)
        if job.spec.foreground and job.id not in self.shepherding.shepherds:
            self._unattached_since.setdefault(job.id, time.monotonic())
            return Wait("starting", "its `gpuce run` is not in touch yet")
        return None

    def explain(self, job: StoredJob) -> Wait:
        return reasons.explain(job, self.dispatcher, [attempt.job for attempt in self.attempts.values()])

    def timing(self, job: StoredJob) -> Timing:
        max_run = (job.spec.time or inf) + _SHEPHERDS_MARGIN
        if not self.site.home.system:
            return Timing(max_run, force_after=_SHEPHERDS_MARGIN, force_every=_SHEPHERDS_MARGIN)
        slack = job.spec.grace + self.site.settings.system.max_overrun
        # A limit that was set or lowered later does not cut a job short.
        longest = max(
            self.site.settings.limits.longest_job(job.submission.owner) or inf, job.spec.time or inf
        )
        return Timing(max_run, longest + slack, job.spec.grace + _SHEPHERDS_MARGIN, _SHEPHERDS_MARGIN)

    def stop(self, attempt: LocalAttempt, force: bool) -> None:
        self.shepherding.stop(attempt, force)

    async def control(self, verb: str, attempts: Sequence[LocalAttempt]) -> None:
        for attempt in attempts:
            attempt.report(Suspended() if verb == "suspend" else Running())
            self.shepherding.instruct(attempt)

    async def change_time_limit(self, attempts: Sequence[LocalAttempt], seconds: float) -> None:
        for attempt in attempts:
            if attempt.job.submission.edition == 1:
                raise Refused(f"job {attempt.job.id} is from gpuce 0.1.1, whose time limits cannot change")
            for name in attempt.handle["uuids"]:
                drain = self.site.planned_drains.get(name)
                if (
                    drain
                    and seconds > (attempt.job.spec.time or inf)
                    and attempt.opened_at + seconds > drain.at
                ):
                    raise Refused(f"a card of job {attempt.job.id} {drain}")

    async def entrance(self, job: StoredJob, name: str) -> Entrance:
        return {"name": name, "command": [], "environ": {}}

    def revised(self, attempt: LocalAttempt) -> None:
        self.queue.after_commit(partial(self.shepherding.instruct, attempt))

    def ended(self, job: StoredJob) -> None:
        self.shepherding.ended(job)

    def recover(self, attempt: LocalAttempt) -> None:
        self.shepherding.recover(attempt)

    async def find_lost(self, submission: Submission, marked: Mapping[StoredJob, int]) -> list[FoundAttempt]:
        def find() -> list[FoundAttempt]:
            return [
                FoundAttempt(job, serial, handle_from_files(job, serial, self.site.home))
                for job, serial in marked.items()
            ]

        return await asyncio.to_thread(find) if marked else []

    async def details(self, job: StoredJob) -> list[str]:
        if not job.ready:
            return []
        await self._cards.discover(60)
        await self._occupancy.survey()
        holders, shape = self._occupancy.holders(), self._occupancy.shape(job.submission)
        suitable = [device for device in self._cards.devices if device.uuid in shape.suitable]
        verdicts = [(device, self._occupancy.verdict(device, holders)) for device in suitable]
        return [f"{one.label} is {state}: {reason}" for one, (state, reason, _) in verdicts if state != FREE]

    async def devices(self, environ: Mapping[str, str]) -> list[DeviceStatus]:
        await self._cards.discover(0)
        if not self._cards.devices:
            faulty = any(error.installed for error in self._cards.machine.missing.values())
            raise (GpuceError if faulty else NoDevices)(self._no_devices())
        await self._occupancy.survey()
        self.queue.wake(self.name)
        visible = {device.uuid: device for device in self._cards.machine.visible(environ)}
        shown = [visible[device.uuid] for device in self._cards.devices if device.uuid in visible]
        readings = await self._cards.read(shown, judged=False)
        remarks = await self._remarks(readings)
        holders = self._occupancy.holders()
        return [self._status(one, holders, readings[one.uuid], remarks[one.uuid]) for one in shown]

    async def resolve(self, name: str) -> list[Device]:
        """The devices that an index, a UUID or the start of one names."""
        await self._cards.discover(0)
        devices = self._cards.devices
        if name.isdecimal():
            found = [device for device in devices if device.index == int(name)]
        else:
            found = [device for device in devices if device.uuid == name]
            found = found or [device for device in devices if len(name) > 4 and device.uuid.startswith(name)]
        if len({(device.vendor, device.index) for device in found}) > 1:
            raise Refused(f"{name} could be several devices; name one by its UUID (`gpuce gpus --json`)")
        return found

    async def diagnose(self, environ: Mapping[str, str]) -> list[Finding]:
        others = await asyncio.to_thread(preflight.diagnose, environ, self.site.settings)
        if self.site.home.system:
            others.append(await asyncio.to_thread(preflight.diagnose_confinement))
        return await self._diagnose_devices(environ) + others

    async def _diagnose_devices(self, environ: Mapping[str, str]) -> list[Finding]:
        await self._cards.discover(0)
        machine = self._cards.machine
        findings = diagnosis.of_drivers(machine)
        if not machine.devices:
            return findings or [
                Finding("devices", "warning" if self._hosts() else "fault", self._no_devices())
            ]
        findings.append(Finding("devices", "ok", reasons.inventory(machine.devices)))
        await self._occupancy.survey()
        visible, holders = machine.visible(environ), self._occupancy.holders()
        if len(visible) < len(machine.devices):
            findings.append(Finding("mask", "warning", f"{self._mask(environ)} leaves you {len(visible)}"))
        readings = await self._cards.read(visible, judged=False)
        looks = [(one, self._occupancy.verdict(one, holders), readings[one.uuid]) for one in visible]
        return findings + diagnosis.of_devices(looks)

    async def _remarks(self, readings: Mapping[str, Reading]) -> dict[str, list[str]]:
        running = [(self._occupancy.label(attempt.job), attempt) for attempt in self.attempts.values()]
        return await asyncio.to_thread(loads.remarks, running, readings, self.site.settings.meter.warn_idle)

    def _status(
        self, device: Device, holders: dict[str, list[StoredJob]], reading: Reading, remarks: list[str]
    ) -> DeviceStatus:
        state, reason, _ = self._occupancy.verdict(device, holders)
        notes = [reason, *(remarks if reason else ()), offering.how_to_get(device), reading.warning]
        return DeviceStatus(
            index=device.index,
            uuid=None if device.uuid.startswith("?") else device.uuid,
            vendor=device.vendor,
            model=device.model,
            memory_bytes=device.memory_bytes,
            kind=device.kind,
            slice=device.solo,
            held_back="model" if device.by_model else "vendor" if device.on_request else None,
            state=state,
            reason="; ".join(filter(None, notes)) or None,
            node=os.uname().nodename,
            target=self.name,
            jobs=[job.id for job in holders.get(device.uuid, ())],
            mode=reading.mode,
            utilization=reading.utilization,
            memory_used_bytes=reading.memory_used,
            temperature=reading.temperature,
            node_cpus=self._occupancy.host.cpus,
            node_memory_bytes=self._occupancy.host.mem,
        )

    def _no_devices(self) -> str:
        missing = list(self._cards.machine.missing.values())
        if faults := [str(error) for error in missing if error.installed]:
            return "; ".join(faults)
        instead = _TRY_PRETEND
        if hosts := self._hosts():
            instead = f"To use your hosts, add `--on {','.join(hosts)}`, or set GPUCE_TARGET"
        if passed_over := self._cards.machine.passed_over:
            return f"this machine has no GPU that a job could use. {'. '.join(passed_over)}.\n{instead}"
        first = missing[0] if missing else "its driver lists none"
        return f"this machine has no GPU of any vendor: {first}.\n{instead}"

    def _hosts(self) -> list[str]:
        return list(filter(self.site.settings.is_host, self.site.settings.targets))

    def _mask(self, environ: Mapping[str, str]) -> str:
        names = [name for vendor in self._cards.machine.vendors.values() for name in vendor.mask_variables]
        return " and ".join(f"{name}={environ[name]}" for name in dict.fromkeys(names) if name in environ)

    def _shortfall(self, spec: JobSpec, visible: list[Device], environ: Mapping[str, str]) -> str:
        if not self._cards.devices:
            return self._no_devices()
        masked = len(visible) < len(self._cards.devices)
        has = f"{self._mask(environ)} leaves you" if masked else "this machine has"
        slices = (
            "; a job can use only one MIG slice" if spec.gpus > 1 and any(d.solo for d in visible) else ""
        )
        broken = [f"; {error}" for error in self._cards.machine.missing.values() if error.installed]
        held = {f"; {one.model} is {offering.how_to_get(one)}": None for one in visible if one.on_request}
        notes = "".join([slices, *held, *broken])
        return f"the job needs {wanted(spec)}, and {has} {reasons.inventory(visible)}{notes}"
