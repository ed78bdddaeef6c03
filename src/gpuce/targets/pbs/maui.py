"""Torque under Maui, which counts GPUs as a generic resource. The shepherd picks them and sets their mode."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from gpuce.model.units import counted
from gpuce.targets.batch import (
    Assignment,
    Batch,
    BatchSettings,
    JobSpec,
    Node,
    Refused,
    Shell,
    Status,
    site_word,
)
from gpuce.targets.batch.rows import around_spoilt
from gpuce.targets.pbs.common import listing
from gpuce.targets.pbs.records import Records, jobs_from_xml
from gpuce.targets.pbs.torque import Torque, slots, statuses


class MauiSettings(BatchSettings, frozen=True, kw_only=True):
    # The generic resource that stands for GPUs.
    gres: str = "gpu"
    # How many each node has, where only Maui's own configuration says so.
    node_gpus: dict[str, int] = {}  # noqa: RUF012


class Maui(Torque):
    Settings = MauiSettings
    assignment = Assignment()

    def inventory(self, shell: Shell) -> list[Node] | None:
        nodes = super().inventory(shell)
        # Torque need not know of the GPUs at all, and its silence must not refuse every job.
        return nodes if any(node.cards for node in nodes or ()) else None

    def gpu_count(self, name: str, node: Mapping[str, str]) -> int:
        return int(self.settings.node_gpus.get(name, super().gpu_count(name, node)))

    def taken(self, shell: Shell, nodes: Records) -> dict[str, set[int]]:
        """Only the number is known, so the first cards stand for those in use."""
        counts: Counter[str] = Counter()
        for job in self.running(shell, nodes):
            counts.update(self._held(job))
        return {host: set(range(count)) for host, count in counts.items()}

    @around_spoilt
    def status(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        jobs = listing(shell, ["-x"], jobs_from_xml, ids)
        return statuses(jobs, lambda job: sum(self._held(job).values()) or None)

    def _held(self, job: Mapping[str, str]) -> dict[str, int]:
        """How many GPUs it has on each host."""
        gres = re.search(rf"(?i:GRES):{re.escape(self.settings.gres)}\b(?:@(\d+))?", job.get("x", ""))
        return {host: tasks * int(gres[1] or 1) for host, tasks in slots(job).items()} if gres else {}

    def resolve(self, shell: Shell | None, spec: JobSpec, models: list[str] | None) -> dict[str, Any]:
        site_word(self.settings.gres, "the setting gres")
        if spec.gpus % (spec.cpus or 1):
            raise Refused(
                f"Maui counts GPUs for each CPU, so it cannot give {counted(spec.gpus, 'GPU')} to "
                f"{spec.cpus} CPUs; leave out --cpus, or make --gpus a multiple of it"
            )
        return super().resolve(shell, spec, models)

    def gpu_words(self, spec: JobSpec) -> list[str]:
        """Maui would take `gpus=2` for a node feature that no node has."""
        return []

    def directives(self, batch: Batch) -> list[str]:
        each = batch.spec.gpus // (batch.spec.cpus or 1)
        return super().directives(batch) + ([f"-W x=GRES:{self.settings.gres}@{each}"] if each else [])
