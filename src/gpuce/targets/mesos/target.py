"""A Mesos cluster as a target."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import inf

from msgspec.structs import replace

from gpuce.model.context import Context
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import JobSpec, StoredJob, Submission, Wait
from gpuce.model.life import Ended, OutOfTouch, Timing
from gpuce.model.units import counted, format_size
from gpuce.system.owners import OwnerPool
from gpuce.targets.batch import BatchSettings, Node
from gpuce.targets.batch.inventory import device_rows, models_for, node_findings
from gpuce.targets.direct import constraint_pairs, require_utf8
from gpuce.targets.mesos import offers
from gpuce.targets.mesos.api import MesosClient, master_urls
from gpuce.targets.mesos.attempts import MesosAttempt, MesosAttempts, MesosHandle, MesosTerms
from gpuce.targets.mesos.framework import Framework, task_for
from gpuce.targets.mesos.settings import MesosSettings
from gpuce.targets.target import Approval, DeviceStatus, Finding, FoundAttempt, Site, Target
from gpuce.targets.wording import wanted

# Any call may be dropped on its way, so a kill is repeated.
_KILL_SECONDS = 10


class MesosTarget(Target[MesosHandle]):
    Settings = MesosSettings
    changes_time_limits = True
    expresses = frozenset(
        {"gpus", "gpu_model", "gpu_mem", "cpus", "mem", "time", "constraint", "priority"}
        | {"image", "entrypoint", "grace"}
    )

    def __init__(self, name: str, site: Site, settings: MesosSettings) -> None:
        super().__init__(name, site, settings)
        # Threads of its own, so that a master or an agent which hangs delays no other target.
        self._threads = ThreadPoolExecutor(4, f"target-{name}")
        self._attempts = MesosAttempts(self, OwnerPool(8, f"logs-{name}"))
        # By the master's address, since a job stays with the one that it was submitted to.
        self._frameworks: dict[str, Framework] = {}

    async def check(self, spec: JobSpec, context: Context, dry_run: bool) -> Approval:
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
        return Approval(terms=MesosTerms(wishes=wishes), pool=master or "", warnings=tuple(warnings))

    def preview(self, jobs: Sequence[StoredJob], context: Context) -> str:
        hidden: Context = {"named": dict.fromkeys(context.get("named", {}), "(hidden)")}
        task = task_for(self, replace(jobs[0], attempts=1, serial=1), hidden)
        resources = [offers.scalar(name, amount) for name, amount in offers.amounts(jobs[0].spec).items()]
        return json.dumps({**task, "agent_id": {"value": "(the offer's)"}, "resources": resources}, indent=2)

    async def dispatch(self) -> None:
        for job in self.queue.line(self, 1):
            self._framework(job)
        for framework in self._frameworks.values():
            framework.woken.set()

    def timing(self, job: StoredJob) -> Timing:
        return Timing(job.spec.time or inf, inf, _KILL_SECONDS, _KILL_SECONDS, self.settings.patience)

    async def change_time_limit(self, attempts: Sequence[MesosAttempt], seconds: float) -> None:
        """Only `timing` keeps to it."""

    def stop(self, attempt: MesosAttempt, force: bool) -> None:
        if not attempt.job.cancelling and "timed_out_at" not in attempt.handle:
            attempt.keep({**attempt.handle, "timed_out_at": time.time()})
        framework = self._framework(attempt.job)
        framework.to_kill.add(attempt)
        framework.woken.set()

    def give_up(self, attempt: MesosAttempt) -> None:
        self._attempts.end(
            attempt, {"cause": "lost", "message": f"Mesos has lost its agent, {attempt.handle['node']}"}
        )

    async def control(self, verb: str, attempts: Sequence[MesosAttempt]) -> None:
        if verb == "hold":
            raise Refused(f"cannot hold job {attempts[0].job.id}: its task is on an agent already")
        raise Refused(f"{self.name} cannot {verb} a job")

    def recover(self, attempt: MesosAttempt) -> None:
        self._framework(attempt.job)
        if attempt.handle["url"]:
            attempt.report(OutOfTouch())
            self._attempts.follow(attempt)
        else:
            attempt.report(
                Ended({"cause": "lost", "message": "it was launched, and the store has lost the rest"})
            )

    async def find_lost(self, submission: Submission, marked: Mapping[StoredJob, int]) -> list[FoundAttempt]:
        unknown = MesosHandle(framework="", agent="", url="", node="", launched_at=0)
        return [FoundAttempt(job, serial, unknown) for job, serial in marked.items()]

    def explain(self, job: StoredJob) -> Wait:
        spec = job.spec
        if (framework := self._frameworks.get(job.submission.pool)) and framework.trouble:
            return Wait("unreachable", framework.trouble)
        cpus = counted(spec.cpus or offers.DEFAULT_CPUS, "CPU")
        memory = format_size(spec.mem or offers.DEFAULT_MEM)
        return Wait(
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

    def _framework(self, job: StoredJob) -> Framework:
        if (master := job.submission.pool) not in self._frameworks:
            self._frameworks[master] = Framework(self, master, self._attempts)
            self.site.spawn(self._frameworks[master].run())
        return self._frameworks[master]

    def _master(self, environ: Mapping[str, str]) -> str:
        if not (address := self.settings.master or self.site.trusted(environ).get("MESOS_MASTER")):
            raise Refused(f"name the Mesos master in MESOS_MASTER, or as `master` in [targets.{self.name}]")
        return ",".join(master_urls(address))

    async def _nodes(self, master: str, wishes: offers.Wishes) -> list[Node]:
        def read() -> list[Node]:
            return offers.nodes(MesosClient(self.settings).get(master, "/slaves"), self.settings, wishes)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, read)
        except GpuceError as error:
            raise GpuceError(f"cannot reach {self.name}: {error}") from None
        except (KeyError, TypeError, AttributeError) as error:
            raise GpuceError(f"cannot make sense of {self.name}'s list of agents: {error!r}") from None
