"""Any `Scheduler` as a target."""

from __future__ import annotations

import asyncio
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import ClassVar

from msgspec.structs import replace

from gpuce.api.options import flag
from gpuce.model.attempt import Context
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import Job, JobSpec, Submission
from gpuce.model.states import State
from gpuce.model.units import counted
from gpuce.targets.batch.cluster import Cluster, Session
from gpuce.targets.batch.follower import Follower, by_cluster
from gpuce.targets.batch.handover import HandoverLoop, array_limit, make_batch
from gpuce.targets.batch.inventory import device_rows, models_for, node_findings
from gpuce.targets.batch.scheduler import BatchSettings, Node, Scheduler
from gpuce.targets.batch.shell import NotInstalled, Shell
from gpuce.targets.target import (
    BY_SHEPHERD,
    EVERYWHERE,
    DeviceStatus,
    Finding,
    Site,
    Target,
    Terms,
    unexpressed,
)
from gpuce.targets.wording import throttled

_AFTER = {"hold": State.HELD, "release": State.WAITING, "suspend": State.SUSPENDED, "resume": State.RUNNING}
_INVENTORY_SECONDS = 60


def expressed_by(scheduler: Scheduler) -> frozenset[str]:
    shepherd = BY_SHEPHERD if scheduler.runs_shepherd else frozenset()
    # A sandbox's files are in the state folder.
    return scheduler.expresses | (shepherd if scheduler.shared_folder else shepherd - {"sandbox"})


class BatchTarget(Target):
    """`for_scheduler` makes the subclass for one batch system."""

    kind: ClassVar[type[Scheduler]]

    @classmethod
    def for_scheduler(cls, kind: type[Scheduler]) -> type[BatchTarget]:
        return type(f"{kind.__name__}Target", (cls,), {"kind": kind, "Settings": kind.Settings})

    def __init__(self, name: str, site: Site, settings: BatchSettings) -> None:
        super().__init__(name, site, settings)
        self._cluster = Cluster(name, site, self.kind(settings))
        self._follower = Follower(self._cluster)
        self._handover = HandoverLoop(self._cluster, self._follower.expect_news)
        self.expresses = expressed_by(self._cluster.scheduler)
        self._last_checked = self._cluster.scheduler

    def configure(self, settings: BatchSettings) -> None:
        self.settings = settings
        self._cluster.use(self.kind(settings))
        self.expresses = expressed_by(self._cluster.scheduler)

    async def run(self) -> None:
        await asyncio.gather(self._handover.run(), self._follower.run())

    def wake(self) -> None:
        self._handover.woken.set()

    async def check(self, spec: JobSpec, context: Context, dry_run: bool) -> Terms:
        self.refuse_pretend(dry_run)
        try:
            return await self._cluster.call(self._check, spec, context["environ"], dry_run)
        except NotInstalled as error:
            raise Refused(f"cannot use {self.name}: {error}") from None
        except Refused:
            raise
        except GpuceError as error:
            raise GpuceError(f"cannot reach {self.name}, so nothing was submitted: {error}") from None

    def _check(self, spec: JobSpec, environ: Mapping[str, str], dry_run: bool) -> Terms:
        cluster = self._cluster
        scheduler, warnings = cluster.scheduler, []
        shell: Shell | None
        try:
            scheduler, shell = session = cluster.session(environ)
            nodes = cluster.inventory(session, _INVENTORY_SECONDS)
        except GpuceError as error:
            if not dry_run:
                raise
            shell = nodes = None
            warnings.append(f"the request was not checked against {self.name}'s nodes: {error}")
        if flags := ", ".join(map(flag, unexpressed(spec, EVERYWHERE | expressed_by(scheduler)))):
            raise Refused(
                f"the target {self.name} cannot honour {flags}; leave that out, or use another target"
            )

        def models(nodes: list[Node] | None) -> list[str] | None:
            return models_for(spec, nodes, self.settings, scheduler.matches_gpu_memory, self.name)

        try:
            suitable = models(nodes)
        except Refused as error:
            if shell is None:
                suitable = [spec.gpu_model] if spec.gpu_model else None
                warnings.append(str(error))
            else:
                # A refusal must not rest on an old list.
                suitable = models(cluster.inventory(Session(scheduler, shell), 0))
        words = scheduler.resolve(shell, spec, suitable)
        warnings += words.pop("warnings", [])
        self._last_checked = scheduler
        notes = {
            "words": words,
            "cluster": cluster.which(environ),
            "max_array": words.pop("max_array", scheduler.max_array),
            "throttles": scheduler.throttles_arrays,
            "runs_shepherd": scheduler.runs_shepherd,
            "shepherd_in_sight": scheduler.runs_shepherd and scheduler.shared_folder,
        }
        return Terms(notes, tuple(warnings))

    def preview(self, jobs: Sequence[Job], context: Context) -> str:
        first = [replace(job, attempts=1, serial=1) for job in jobs[: array_limit(jobs[0])]]
        hidden: Context = {"named": dict.fromkeys(context.get("named", {}), "(hidden)")}
        handover = self._last_checked.render(make_batch(self._cluster, self._last_checked, first, hidden))
        command = shlex.join(handover.command) + " < script" * handover.piped
        rest = (
            f"# and {counted(len(jobs) - len(first), 'more job')} like this\n"
            if len(first) < len(jobs)
            else ""
        )
        # A manifest in JSON has no comments, and stays usable as it is.
        is_json = handover.text.lstrip().startswith("{")
        return handover.text if is_json else f"{handover.text}\n# submitted with: {command}\n{rest}"

    async def accept(self, submission: Submission) -> None:
        first = self.ledger.jobs.get(submission.id)
        untouched = first is not None and first.ready and not first.serial
        if untouched and (refusal := await self._handover.first_answer(submission.id)):
            raise Refused(refusal)

    async def control(self, verb: str, jobs: Sequence[Job]) -> None:
        if verb == "cancel":
            return  # They are marked, and the follower sees it through whatever fails.
        if verb not in self._cluster.scheduler.verbs:
            raise Refused(f"{self.name} cannot {verb} a job")
        if any(job.native_id is None for job in jobs):
            raise GpuceError(f"cannot {verb} a job while it is being handed to {self.name}; try again")
        tokens = {job.id: job.token for job in jobs}
        for group in by_cluster(jobs):
            try:
                await self._cluster.call_for(group[0], self._follower.control, verb, group)
            except GpuceError as error:
                self._follower.hurry()
                raise GpuceError(f"{self.name} would not {verb} it: {error}") from None
            still = [job for job in group if job.open and job.token == tokens[job.id]]
            self._follower.controlled(still)
            for job in still:
                # A job may have started just before it was held, and then runs on.
                if not (verb in ("hold", "release") and job.state is State.RUNNING):
                    reasons = {
                        "hold": ("held on request", "held"),
                        "release": (f"queued on {self.name}", "queued"),
                    }
                    self.ledger.move(job, _AFTER[verb], *reasons.get(verb, ()))

    def explain(self, job: Job) -> tuple[str, str]:
        if why := self.site.halted(self.name) or self._handover.pacing.why(job.submission):
            return why
        if job.spec.max_running:
            return throttled(job.spec.max_running)
        if len(self.open_jobs()) >= self.settings.max_queued:
            return (
                "throttled",
                f"{self.name} has {self.settings.max_queued:,} jobs, which is the setting max_queued",
            )
        return "starting", f"about to be handed to {self.name}"

    async def details(self, job: Job) -> list[str]:
        await self._follower.refresh()
        return []

    async def devices(self, environ: Mapping[str, str]) -> list[DeviceStatus]:
        nodes = await self._nodes(environ)
        if nodes is None:
            raise GpuceError(f"{self.name} does not let you list its nodes")
        ours: dict[tuple[str | None, int | None], list[int]] = {}
        for job in self.open_jobs():
            for receipt in self.ledger.receipts(job)[-1:] if job.state is not State.WAITING else ():
                for device in receipt.get("devices", []):
                    ours.setdefault((receipt.get("node"), device.get("index")), []).append(job.id)
        return device_rows(nodes, self.name, self.site.drains.get(self.name), ours)

    async def diagnose(self, environ: Mapping[str, str]) -> list[Finding]:
        scheduler = self._cluster.scheduler
        with suppress(GpuceError):
            scheduler, _ = await self._cluster.call(self._cluster.session, environ)
        path = self.site.trusted(environ).get("PATH")
        if missing := [name for name in scheduler.programs if not shutil.which(name, path=path)]:
            complaint = (
                "are not on your PATH; use a host that has them, or load their module"
                if len(missing) > 1
                else "is not on your PATH; use a host that has it, or load its module"
            )
            return [Finding(self.name, "fault", f"{', '.join(missing)} {complaint}")]
        try:
            nodes = await self._nodes(environ)
        except GpuceError as error:
            return [Finding(self.name, "fault", str(error))]
        through = f", through {', '.join(scheduler.programs)}" if scheduler.programs else ""
        findings = [Finding(self.name, "ok", f"it answers{through}")]
        if nodes is None:
            findings.append(
                Finding("nodes", "warning", "you may not list them, so requests cannot be checked")
            )
        else:
            remedy = f"if the site has its own name for them, set it in [targets.{self.name}]"
            findings += node_findings(nodes, remedy)
        if scheduler.shared_folder and self.site.home.base.startswith(("/tmp/", "/var/tmp/", "/run/")):
            detail = (
                f"nodes must see {self.site.home.base}; if they do not, set GPUCE_HOME to a shared folder"
            )
            findings.append(Finding("state folder", "warning", detail))
        return findings

    async def _nodes(self, environ: Mapping[str, str]) -> list[Node] | None:
        cluster = self._cluster
        try:
            return await cluster.call(lambda: cluster.inventory(cluster.session(environ), 0))
        except GpuceError as error:
            raise GpuceError(f"cannot reach {self.name}: {error}") from None
