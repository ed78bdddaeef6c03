"""OpenPBS and PBS Professional. GPUs are a resource that the site defines; only its cgroups hook assigns any."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from gpuce.model.device import ALLOCATED, FREE
from gpuce.targets.batch import (
    Batch,
    BatchSettings,
    Card,
    CommandFailed,
    JobSpec,
    Node,
    Refused,
    Shell,
    Status,
    site_word,
)
from gpuce.targets.batch.replies import size
from gpuce.targets.batch.rows import around_spoilt
from gpuce.targets.pbs.common import (
    PBS,
    array_of,
    destination,
    listing,
    megabytes,
    out_of_service,
    qstat,
    requested,
    status_of,
)
from gpuce.targets.pbs.records import Records, jobs_from_json, jobs_from_text, nodes_from_text

# Any other negative exit status is a failure to start.
_CAUSES = {
    **dict.fromkeys([-4, -14, -20], "node_failure"),
    **dict.fromkeys([-11, -12, -18], "preempted"),
    **dict.fromkeys([-19, -24, -25], "cancelled"),
    **dict.fromkeys([-26, -27], "oom"),
    **dict.fromkeys([-28, -29], "timeout"),
}
_SUBSTATE_DELETED = "91"
# The task's own record is gone, and this one has the fate of its array.
_SUBJOB_GONE = "Subjob finished"
_HOPELESS = "Can Never Run", "job held, too many failed attempts"


class OpenPBSSettings(BatchSettings, frozen=True, kw_only=True):
    # The site's resources for the number of GPUs, and for their model.
    gpu_resource: str = "ngpus"
    model_resource: str = "gpu_model"


class OpenPBS(PBS):
    Settings = OpenPBSSettings
    expresses = PBS.expresses | {"tasks_per_node"}
    programs = (*PBS.programs, "qselect")
    # Without -f, qsub leaves a copy of itself in the background.
    qsub = ("qsub", "-f")
    # The most jobs that `control` is given at once, since an array can be held only as a whole.
    max_array = 500
    task_variable = "PBS_ARRAY_INDEX"
    without_gpus = "set gpu_resource if the site counts them in another resource than ngpus"

    def nodes(self, shell: Shell) -> list[Node]:
        # A site may split a host into several vnodes, and a chunk may span them.
        hosts: dict[str, list[dict[str, str]]] = {}
        for name, vnode in nodes_from_text(shell("pbsnodes", "-av")).items():
            hosts.setdefault(vnode.get("resources_available.host", name), []).append(vnode)
        return [self._node(name, vnodes) for name, vnodes in hosts.items()]

    def _node(self, name: str, vnodes: list[dict[str, str]]) -> Node:
        def available(resource: str) -> list[str]:
            return [value for vnode in vnodes if (value := vnode.get(f"resources_available.{resource}"))]

        models = available(self.settings.model_resource)
        cards = []
        for vnode in vnodes:
            total, taken = (
                _count(vnode.get(f"resources_{which}.{self.settings.gpu_resource}", ""))
                for which in ("available", "assigned")
            )
            model = vnode.get(f"resources_available.{self.settings.model_resource}") or next(
                iter(models), None
            )
            cards += [
                Card(
                    # Of a list of names, any will do.
                    model=model and model.partition(",")[0],
                    state=ALLOCATED if position < taken else FREE,
                    reason="held by a PBS job" if position < taken else None,
                )
                for position in range(total)
            ]
        faults = list(map(out_of_service, vnodes))
        return Node(
            name=name,
            cards=cards,
            cpus=sum(map(_count, available("ncpus"))) or None,
            memory_bytes=sum(size(text) or 0 for text in available("mem")) or None,
            down=faults[0] if all(faults) else None,
        )

    def resolve(self, shell: Shell | None, spec: JobSpec, models: list[str] | None) -> dict[str, Any]:
        resources = {self.settings.gpu_resource: str(spec.gpus)} if spec.gpus else {}
        if models:
            resources[self.settings.model_resource] = models[0]
        for term in re.split(r"[:,&]", spec.constraint) if spec.constraint else ():
            name, _, value = term.partition("=")
            if name in (*resources, self.settings.gpu_resource, "ncpus", "mem"):
                raise Refused(f"--constraint would change the job's {name}; use the option for that")
            resources[name] = value or "True"
        terms = [
            f"{site_word(name, 'the resource')}={site_word(value, f'the {name}')}"
            for name, value in resources.items()
        ]
        return {"resources": terms, **destination(spec.queue)}

    def directives(self, batch: Batch) -> list[str]:
        spec = batch.spec
        memory = [f"mem={megabytes(spec.mem)}"] if spec.mem else []
        cpus, tasks = spec.cpus or 1, spec.tasks_per_node
        processes = [f"mpiprocs={tasks}", f"ompthreads={cpus // tasks}"] if tasks else []
        chunk = [str(spec.nodes), f"ncpus={cpus}", *processes, *memory, *batch.words["resources"]]
        options = [f"-l select={':'.join(chunk)}"] + ["-l place=scatter"] * (spec.nodes > 1)
        # An array must be rerunnable. A task that is rerun finds its attempt taken, and does nothing.
        return options + ([f"-J 1-{batch.size}", "-r y"] if batch.size > 1 else ["-r n"])

    def find(self, shell: Shell, name: str, size: int) -> list[str] | None:
        reply = shell("qselect", "-N", name)
        return self.parse_ids(reply, size) if reply.strip() else None

    def find_ended(self, shell: Shell, name: str, size: int) -> list[str] | None:
        reply = shell("qselect", "-x", "-N", name)
        return self.parse_ids(reply, size) if reply.strip() else None

    @around_spoilt
    def status(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        return statuses(_listed(shell, ids), self.settings.gpu_resource)

    def history(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        return statuses(_finished(shell, ids), self.settings.gpu_resource)

    def records(self, shell: Shell, ids: Sequence[str]) -> Records:
        jobs = _listed(shell, ids)
        if gone := [job for job in ids if job not in jobs]:
            with suppress(CommandFailed):  # It may keep no history.
                jobs = _finished(shell, gone) | jobs
        return jobs

    def control(self, shell: Shell, verb: str, ids: Sequence[str]) -> None:
        tasks = {native_id for native_id in ids if array_of(native_id) != native_id}
        if tasks and verb != "cancel":
            for native_id, status in self.status(shell, list(tasks)).items():
                if status.state in ("waiting", "held") and native_id not in (*tasks, array_of(native_id)):
                    raise Refused(f"a sweep is one array there, so {verb} all of its waiting jobs together")
            ids = list(dict.fromkeys(map(array_of, ids)))
        super().control(shell, verb, ids)


def _listed(shell: Shell, ids: Sequence[str]) -> Records:
    try:
        # Without -E, the JSON has only the first of the jobs.
        return listing(shell, ["-f", "-F", "json", "-E"], jobs_from_json, ids)
    except CommandFailed as error:
        if "usage" not in str(error):
            raise
        return qstat(shell, ["-f"], jobs_from_text, ids)


def _finished(shell: Shell, ids: Sequence[str]) -> Records:
    return qstat(shell, ["-x", "-f"], jobs_from_text, ids)


def statuses(jobs: Records, gpu_resource: str = "ngpus") -> dict[str, Status]:
    return {native_id: _status(job, gpu_resource) for native_id, job in jobs.items()}


def _status(job: Mapping[str, Any], gpu_resource: str) -> Status:
    gpus, cpus = (_count(requested(job, resource)) or None for resource in (gpu_resource, "ncpus"))
    status = status_of(job, _cause, gpus, cpus)
    if job.get("comment") == _SUBJOB_GONE:
        return Status(status.state, status.reason, node=status.node, label=status.label)
    if status.state in ("waiting", "held") and (status.reason or "").startswith(_HOPELESS):
        return Status("ended", status.reason, "not_started", parked=True, label=status.label)
    if status.state == "waiting" and job.get("Hold_Types", "n") != "n":
        # The tasks of an array that is held keep the state Q.
        return replace(status, state="held")
    return status


def _cause(job: Mapping[str, Any]) -> str | None:
    if (status := int(job.get("Exit_status", 0))) < 0:
        return _CAUSES.get(status, "not_started")
    return "cancelled" if str(job.get("substate")) == _SUBSTATE_DELETED else None


def _count(text: str) -> int:
    """A vnode that only points to another's resource, as in `@node01`, has none of its own."""
    return int(text) if text.isdecimal() else 0
