"""LSF 8 and 9, where a GPU is a resource whose name is its compute mode. The shepherd picks the devices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from gpuce.settings.values import Size
from gpuce.targets.batch import Batch, BatchSettings, JobSpec, Node, Refused, Shell, Status, site_word
from gpuce.targets.batch.replies import if_told, likely_model, stated_model
from gpuce.targets.batch.rows import around_spoilt
from gpuce.targets.lsf.common import AnyLSF, counted_cards, hosts, in_brief, mic_cards, resources
from gpuce.targets.lsf.listings import GpuResources

_RESOURCES = {
    "default": "ngpus_shared",
    "exclusive_process": "ngpus_excl_p",
    "exclusive_thread": "ngpus_excl_t",
}
# The long listing is costly, so only the first jobs that wait are explained.
_EXPLAINED = 20


class LegacySettings(BatchSettings, frozen=True, kw_only=True):
    # The site's own names: for the number of GPUs in a host, and for those in each compute mode.
    gpu_resource: str = "ngpus"
    mode_resources: dict[str, str] = {}  # noqa: RUF012
    # The site's LSF_UNIT_FOR_LIMITS, and whether it reserves an amount for each slot and not each host.
    memory_unit: Size = Size(1 << 20)
    reserve_per_slot: bool = False

    def __post_init__(self) -> None:
        if unknown := self.mode_resources.keys() - _RESOURCES.keys():
            raise ValueError(f"mode_resources has {min(unknown)}, but its keys are {', '.join(_RESOURCES)}")


class LegacyLSF(AnyLSF):
    Settings = LegacySettings

    def __init__(self, settings: LegacySettings) -> None:
        super().__init__(settings)
        self._names = {**_RESOURCES, **settings.mode_resources}
        self.gpu_resources = GpuResources(tuple(set(self._names.values())), settings.reserve_per_slot)

    def nodes(self, shell: Shell) -> list[Node]:
        nodes, amounts = [], resources(shell)
        for node, features in hosts(shell):
            here = amounts.get(node.name, {})
            by_mode = [here.get(name, (0, 0)) for name in set(self._names.values())]
            # The resource for the default mode may count shares, so the count of cards is the better one.
            total = here.get(self.settings.gpu_resource, (sum(amount for amount, _ in by_mode), 0))[0]
            model = stated_model(features, self.settings) or likely_model(features)
            gpus = counted_cards(total, sum(taken for _, taken in by_mode), "gpu", model)
            nodes.append(replace(node, cards=gpus + mic_cards(here)))
        return nodes

    def resolve(self, shell: Shell | None, spec: JobSpec, models: list[str] | None) -> dict[str, Any]:
        names = self._names
        # A job that names no mode takes GPUs in whichever the site keeps them.
        choices = [names[spec.gpu_mode]] if spec.gpu_mode in names else list(names.values())
        if shell is not None and spec.gpus and (told := if_told(self, shell, resources)) is not None:
            amounts = told.values()
            wanted, choices = (
                choices[0],
                [
                    name
                    for name in choices
                    if sum(here.get(name, (0, 0))[0] >= spec.gpus for here in amounts) >= spec.nodes
                ],
            )
            if not choices:
                raise Refused(
                    f"too few hosts have {spec.gpus} of {wanted}, so the job would wait for ever; "
                    "use another --gpu-mode, or name the site's resource in the setting mode_resources"
                )
        return {
            "resource": site_word(choices[0], "the resource"),
            "models": [site_word(model, "the GPU model") for model in models or ()],
        }

    def requirements(self, batch: Batch) -> dict[str, list[str]]:
        spec, models = batch.spec, batch.words["models"]
        memory = math.ceil((spec.mem or 0) / self.settings.memory_unit)
        amounts = {batch.words["resource"]: spec.gpus, "nmics": spec.mics, "mem": memory}
        slots = (spec.cpus or 1) if self.settings.reserve_per_slot else 1
        return {
            "select": [" || ".join(models)] if models else [],
            "rusage": [f"{name}={_share(amount, slots)}" for name, amount in amounts.items() if amount],
        }

    @around_spoilt
    def status(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        jobs = in_brief(shell, ids)
        # The table says neither why a job waits, nor why it failed, nor how many GPUs a shared site must count.
        listed, counting = [job for job in ids if job in jobs], shell.about
        waiting = [job for job in listed if jobs[job].state == "waiting"]
        others = [job for job in listed if jobs[job].reason == "EXIT" or (counting and jobs[job].node)]
        if unexplained := waiting[:_EXPLAINED] + others:
            details = self.in_detail(shell, "bjobs", unexplained)
            for job in details.keys() & unexplained:
                jobs[job] = _explained(jobs[job], details[job])
        return jobs


def _explained(row: Status, details: Status) -> Status:
    """The state is the table's, since in the long listing a job's name can pass for one."""
    row = replace(row, gpus=details.gpus, label=details.label or row.label)
    if details.state != row.state:
        return row
    exit_code = row.exit_code and (details.exit_code or row.exit_code)
    return replace(row, reason=details.reason, cause=details.cause, exit_code=exit_code)


def _share(amount: int, slots: int) -> str:
    """Rounded down, so that the slots together never need more than a host has."""
    return f"{amount * 10_000 // slots / 10_000:.4f}".rstrip("0").rstrip(".")
