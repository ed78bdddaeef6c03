"""A Mesos cluster as a target."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from gpuce.model.attempt import Context
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import Job, JobSpec, Submission
from gpuce.model.units import counted, format_size
from gpuce.system.owners import OwnerPool
from gpuce.targets.batch import BatchSettings, Node
from gpuce.targets.batch.inventory import device_rows, models_for, node_findings
from gpuce.targets.direct import constraint_pairs, require_utf8
from gpuce.targets.mesos import offers
from gpuce.targets.mesos.api import Client, master_urls
from gpuce.targets.mesos.attempts import Attempts
from gpuce.targets.mesos.framework import Framework, task_for
from gpuce.targets.mesos.settings import MesosSettings
from gpuce.targets.target import DeviceStatus, Finding, Site, Target, Terms
from gpuce.targets.wording import throttled, wanted


class MesosTarget(Target):
    Settings = MesosSettings
    expresses = frozenset(
        {"gpus", "gpu_model", "gpu_mem", "cpus", "mem", "time", "constraint", "priority"}
        | {"image", "entrypoint", "grace"}
    )

    def __init__(self, name: str, site: Site, settings: MesosSettings) -> None:
        super().__init__(name, site, settings)
        # Threads of its own, so that a master or an agent which hangs delays no other target.
        self._threads = ThreadPoolExecutor(4, f"target-{name}")
        self._attempts = Attempts(self, OwnerPool(8, f"logs-{name}"))
        # By the master's address, since a job stays with the one that it was submitted to.
        self._frameworks: dict[str, Framework] = {}
        self._woken = asyncio.Event()

    async def run(self) -> None:
        for job in self.open_jobs():
            job.stale = True
        async with asyncio.TaskGroup() as group:
            while True:
                self._woken.clear()
                heads = [lane[0] for lane in self.ledger.jobs.heads(self.name, 1).values()]
                for job in self.open_jobs() + heads:
                    if (master := job.submission.terms["master"]) not in self._frameworks:
                        self._frameworks[master] = Framework(self, master, self._attempts)
                        group.create_task(self._frameworks[master].run())
                    if job.open:
                        self._attempts.follow(job, group.create_task)
                for framework in self._frameworks.values():
                    framework.woken.set()
                await self._woken.wait()

    def wake(self) -> None:
        self._woken.set()

    async def check(self, spec: JobSpec, context: Context, dry_run: bool) -> Terms:
        self.refuse_pretend(dry_run)
        if spec.entrypoint == "" and not spec.command:
            raise Refused("an empty --entrypoint leaves nothing to run; give a command")
        named = context.get("named", {})
        require_utf8([*spec.command, spec.entrypoint or "", *named, *named.values()], "Mesos")
        wishes = {name: [value] for name, value in constraint_pairs(spec.constraint).items()}
        warnings = []
        if spec.image and spec.command and spec.entrypoint is None:
            warnings.append("on Mesos the command replaces the image's entry point; --entrypoint names one")
        master, models = None, [spec.gpu_model] if spec.gpu_model else None
        try:
            master = self._master(context["environ"])
            nodes = await self._nodes(master, wishes)
        except GpuceError as error:
            if not dry_run:
                raise
            warnings.append(f"the request was not checked against {self.name}'s agents: {error}")
        else:
            if wishes and not nodes:
                raise Refused(
                    f"no agent has the attributes {spec.constraint}, so the job would wait for ever"
                )
            whole = replace(spec, cpus=spec.cpus or offers.DEFAULT_CPUS, mem=spec.mem or offers.DEFAULT_MEM)
            if spec.gpu_mem and not any(card.memory_bytes for node in nodes for card in node.cards):
                attribute = self.settings.memory_attribute
                raise Refused(
                    f"no agent states its GPUs' memory in the attribute {attribute}; use --gpu-model"
                )
            models = models_for(whole, nodes, BatchSettings(), False, self.name)
        if models:
            wishes.setdefault(self.settings.model_attribute, models)
        return Terms({"master": master, "wishes": wishes}, tuple(warnings))

    def preview(self, jobs: Sequence[Job], context: Context) -> str:
        hidden: Context = {"named": dict.fromkeys(context.get("named", {}), "(hidden)")}
        task = task_for(self, replace(jobs[0], attempts=1, serial=1), hidden)
        resources = [offers.scalar(name, amount) for name, amount in offers.amounts(jobs[0].spec).items()]
        return json.dumps({**task, "agent_id": {"value": "(the offer's)"}, "resources": resources}, indent=2)

    async def accept(self, submission: Submission) -> None:
        self.wake()

    async def control(self, verb: str, jobs: Sequence[Job]) -> None:
        if verb == "hold":
            raise Refused(f"cannot hold job {jobs[0].id}: its task is on an agent already")
        if verb != "cancel":
            raise Refused(f"{self.name} cannot {verb} a job")
        self.wake()

    def explain(self, job: Job) -> tuple[str, str]:
        spec = job.spec
        if halted := self.site.halted(self.name):
            return halted
        if (framework := self._frameworks.get(job.submission.terms["master"])) and framework.trouble:
            return "unreachable", framework.trouble
        if spec.max_running and spec.max_running <= sum(
            one.id in job.submission.ids for one in self.open_jobs()
        ):
            return throttled(spec.max_running)
        cpus = counted(spec.cpus or offers.DEFAULT_CPUS, "CPU")
        memory = format_size(spec.mem or offers.DEFAULT_MEM)
        return (
            "queued",
            f"{self.name} has not yet offered {wanted(spec)}, {cpus} and {memory} of memory for it",
        )

    async def devices(self, environ: Mapping[str, str]) -> list[DeviceStatus]:
        nodes = await self._nodes(self._master(environ), {})
        return device_rows(nodes, self.name, self.site.drains.get(self.name), {})

    async def diagnose(self, environ: Mapping[str, str]) -> list[Finding]:
        try:
            nodes = await self._nodes(master := self._master(environ), {})
        except GpuceError as error:
            return [Finding(self.name, "fault", str(error))]
        if (framework := self._frameworks.get(master)) and framework.trouble:
            return [Finding(self.name, "fault", framework.trouble)]
        remedy = f"agents need gpu/nvidia isolation, and GPUs that the role {self.settings.role} may use"
        return [Finding(self.name, "ok", f"it answers at {master}"), *node_findings(nodes, remedy)]

    def _master(self, environ: Mapping[str, str]) -> str:
        if not (address := self.settings.master or self.site.trusted(environ).get("MESOS_MASTER")):
            raise Refused(f"name the Mesos master in MESOS_MASTER, or as `master` in [targets.{self.name}]")
        return ",".join(master_urls(address))

    async def _nodes(self, master: str, wishes: offers.Wishes) -> list[Node]:
        def read() -> list[Node]:
            return offers.nodes(Client(self.settings).get(master, "/slaves"), self.settings, wishes)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, read)
        except GpuceError as error:
            raise GpuceError(f"cannot reach {self.name}: {error}") from None
        except (KeyError, TypeError, AttributeError) as error:
            raise GpuceError(f"cannot make sense of {self.name}'s list of agents: {error!r}") from None
