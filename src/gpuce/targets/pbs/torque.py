"""Torque with pbs_sched or Moab. It assigns the devices, and sets their compute mode."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuce.model.device import ALLOCATED, FREE, UNHEALTHY, model_matches
from gpuce.targets.batch import (
    Assignment,
    Batch,
    Card,
    JobSpec,
    Node,
    Refused,
    Shell,
    Status,
    Unreadable,
    site_word,
)
from gpuce.targets.batch.replies import if_told, likely_model, number, size, stated_model
from gpuce.targets.batch.rows import around_spoilt
from gpuce.targets.pbs.common import (
    PBS,
    array_of,
    destination,
    listing,
    megabytes,
    out_of_service,
    requested,
    status_of,
)
from gpuce.targets.pbs.records import Records, jobs_from_xml, nodes_from_text

# Any other negative exit status is a failure to start.
_CAUSES = {-4: "node_failure", -10: "oom", -11: "timeout", -12: "timeout"}
# 256 plus SIGKILL or SIGTERM.
_DELETED = 265, 271


class Torque(PBS):
    assignment = Assignment(file_variable="PBS_GPUFILE", required=True)
    task_variable = "PBS_ARRAYID"

    def nodes(self, shell: Shell) -> list[Node]:
        records = nodes_from_text(shell("pbsnodes", "-a"))
        taken = self.taken(shell, records)
        return [
            Node(
                name=name,
                cards=self.cards(name, record, taken.get(name, set())),
                cpus=int(record["np"]) if "np" in record else None,
                memory_bytes=size(_pairs(record.get("status", ""), ",").get("physmem")),
                down=out_of_service(record),
            )
            for name, record in records.items()
        ]

    def gpu_count(self, name: str, node: Mapping[str, str]) -> int:
        return int(node.get("gpus", 0))

    def taken(self, shell: Shell, nodes: Records) -> dict[str, set[int]]:
        """The indices that jobs hold on each node. A card's own state is up to a minute old, or missing."""
        taken: dict[str, set[int]] = {}
        for job in self.running(shell, nodes):
            for host, index in re.findall(r"([^+]+)-gpu/(\d+)", job.get("exec_gpus", "")):
                taken.setdefault(host, set()).add(int(index))
        return taken

    def running(self, shell: Shell, nodes: Records) -> list[dict[str, str]]:
        """The jobs on nodes with GPUs, as far as this user may see them."""
        if not any(node.get("jobs") and self.gpu_count(name, node) for name, node in nodes.items()):
            return []
        try:
            jobs = listing(shell, ["-x"], jobs_from_xml, []).values()
        except Unreadable:
            return []  # Anybody's job can spoil this listing, and that must not stop every submission.
        return [job for job in jobs if job.get("job_state") in ("R", "E", "S")]

    def cards(self, name: str, node: Mapping[str, str], taken: set[int]) -> list[Card]:
        properties = _properties(node)
        entries = re.findall(r"gpu\[(\d+)\]=([^,]*)", node.get("gpu_status", ""))
        readings = {int(index): _pairs(entry, ";") for index, entry in entries}
        cards = []
        for index in range(self.gpu_count(name, node)):
            read = readings.get(index, {})
            state, reason = FREE, None
            if index in taken or (node.get("jobs") and read.get("gpu_state") in ("Exclusive", "Shared")):
                state, reason = ALLOCATED, "held by a Torque job"
            elif read.get("gpu_state") == "Unavailable":
                state, reason = UNHEALTHY, "Torque calls it unavailable"
            model = stated_model(properties, self.settings) or read.get("gpu_product_name")
            cards.append(
                Card(
                    index=index,
                    model=model or likely_model(properties),
                    state=state,
                    reason=reason,
                    mode=read.get("gpu_mode", "").lower() or None,
                    memory_bytes=size(read.get("gpu_memory_total")),
                    memory_used_bytes=size(read.get("gpu_memory_used")),
                    utilization=number(read.get("gpu_utilization"), 100),
                    temperature=number(read.get("gpu_temperature")),
                )
            )
        return cards

    def resolve(self, shell: Shell | None, spec: JobSpec, models: list[str] | None) -> dict[str, Any]:
        wanted = re.split(r"[:,&]", spec.constraint) if spec.constraint else []
        properties = [site_word(word, "the node property") for word in wanted]
        if models:
            chosen = self._property_for(shell, spec, models) if shell else models[0]
            properties += [site_word(chosen, "the GPU model")] if chosen else []
        return {"properties": properties, **destination(spec.queue)}

    def _property_for(self, shell: Shell, spec: JobSpec, models: list[str]) -> str | None:
        """A node property that leads only to these models, since Torque has no other way to ask for one."""
        suitable: Counter[str] = Counter()
        misleading: set[str] = set()
        known, all_suit = False, True
        reply = if_told(self, shell, lambda shell: shell("pbsnodes", "-a"))
        for name, node in nodes_from_text(reply or "").items():
            cards = self.cards(name, node, set())
            if cards and len(cards) >= spec.gpus:
                known = True
                if all(card.model in models for card in cards):
                    suitable.update(_properties(node))
                else:
                    misleading.update(_properties(node))
                    all_suit = False
        if not known:
            return models[0]
        usable = [word for word, n in suitable.most_common() if word not in misleading and n >= spec.nodes]
        naming = [word for word in usable if any(model_matches(word, model) for model in models)]
        if not all_suit and not usable:
            raise Refused(
                f"no node property sets the nodes with {models[0]} apart, and Torque has no other way to ask "
                "for them; have the site add one"
            )
        return next(iter(naming if all_suit else naming + usable), None)

    def gpu_words(self, spec: JobSpec) -> list[str]:
        """A request with no mode would get the site's, which is usually exclusive."""
        mode = spec.gpu_mode if spec.gpu_mode in ("exclusive_process", "exclusive_thread") else "default"
        return [f"gpus={spec.gpus}:{mode}"] if spec.gpus else []

    def directives(self, batch: Batch) -> list[str]:
        spec = batch.spec
        cpus = [f"ppn={spec.cpus}"] if spec.cpus else []
        words = [str(spec.nodes), *cpus, *self.gpu_words(spec), *batch.words["properties"]]
        options = [f"-l nodes={':'.join(words)}", "-r n"]
        options += [f"-l mem={megabytes(spec.mem * spec.nodes)}"] if spec.mem else []
        return options + ([f"-t 1-{batch.size}"] if batch.size > 1 else [])

    def prepare(self, shell: Shell, batch: Batch) -> None:
        if re.search(r"[,\\\n]", batch.folder):
            raise Refused(
                "Torque garbles a path with a comma, a backslash or a line break, and the state folder's "
                "has one; set GPUCE_HOME to another folder"
            )

    def find(self, shell: Shell, name: str, size: int) -> list[str] | None:
        # qselect would miss an array, whose tasks are named NAME-1, NAME-2 and so on.
        for native_id, job in listing(shell, ["-x"], jobs_from_xml, []).items():
            if job.get("Job_Name", "").startswith(name):
                return self.parse_ids(array_of(native_id), size)
        return None

    @around_spoilt
    def status(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        return statuses(self.records(shell, ids))

    def records(self, shell: Shell, ids: Sequence[str]) -> Records:
        return listing(shell, ["-x"], jobs_from_xml, ids)


def _gpus(job: Mapping[str, str]) -> int | None:
    """From `node01-gpu/1+node01-gpu/0`, or while it waits from `2:ppn=4:gpus=2+node07:gpus=1`."""
    if given := job.get("exec_gpus"):
        ranges = re.findall(r"[/,](\d+)(?:-(\d+))?", given)
        return sum(int(last or first) - int(first) + 1 for first, last in ranges)
    parts = re.findall(r"(?:^|\+)(?:(\d+)|[^:+]*)(?=:)[^+]*:gpus=(\d+)", requested(job, "nodes"))
    return sum(int(nodes or 1) * int(gpus) for nodes, gpus in parts) if parts else None


def statuses(jobs: Records, gpus: Callable[[Mapping[str, str]], int | None] = _gpus) -> dict[str, Status]:
    return {
        native_id: status_of(job, _cause, gpus(job), slots(job).total() or None)
        for native_id, job in jobs.items()
    }


def slots(job: Mapping[str, str]) -> Counter[str]:
    """How many CPUs it has on each host, from `node01/0-1,5+node02/0`."""
    counts: Counter[str] = Counter()
    for host, spans in re.findall(r"([^+/]+)/([\d,-]+)", job.get("exec_host", "")):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", spans):
            counts[host] += int(last or first) - int(first) + 1
    return counts


def _cause(job: Mapping[str, str]) -> str | None:
    if "exit_status" not in job or (status := int(job["exit_status"])) in _DELETED:
        return "cancelled"
    return _CAUSES.get(status, "not_started") if status < 0 else None


def _properties(node: Mapping[str, str]) -> list[str]:
    return [word for word in node.get("properties", "").split(",") if word]


def _pairs(text: str, separator: str) -> dict[str, str]:
    return {key: value for part in text.split(separator) for key, _, value in [part.partition("=")]}
