"""This machine's CPUs and memory, and how jobs share them.

On the machine's one queue, each GPU has a share that only the job on it can use. What a job asks for beyond its GPUs'
shares comes from the common rest. So no job's reservation can keep others from starting on a free GPU.
A private queue keeps nothing back.
"""

from __future__ import annotations

from math import ceil
from typing import NamedTuple

from gpuce.model.device import MAX_SHARES
from gpuce.model.job import JobSpec


class Amounts(NamedTuple):
    cpus: int
    mem: int


class HostResources(NamedTuple):
    cpus: int
    mem: int
    gpus: int
    # The part of the CPUs and the memory that makes up the GPUs' shares.
    kept: float

    @property
    def common(self) -> Amounts:
        kept = self.kept if self.gpus else 0
        return Amounts(max(self.cpus - int(self.cpus * kept), 1), self.mem - int(self.mem * kept))

    def own(self, spec: JobSpec) -> Amounts:
        """What comes with a job's devices. CPUs are not a cap, so each GPU has at least one, even if they are few."""
        part = self.kept / self.gpus if self.gpus else 0
        devices = (spec.gpus + spec.mics) / (MAX_SHARES if spec.share else 1)
        return Amounts(int(devices * ceil(self.cpus * part)), int(devices * self.mem * part))

    def drawn(self, spec: JobSpec) -> Amounts:
        """What a job reserves of the common rest."""
        asked = spec.cpus or 0, spec.mem or 0
        return Amounts(
            *(
                min(max(amount - own, 0), common)
                for amount, own, common in zip(asked, self.own(spec), self.common, strict=True)
            )
        )

    def cpu_weight(self, spec: JobSpec) -> int:
        own = self.own(spec).cpus
        return max(min(spec.cpus or own, own + self.common.cpus), 1)

    def in_gpus(self, spec: JobSpec) -> float:
        """What a job is charged: the largest part that it takes of the GPUs, the CPUs or the memory."""
        cpus = spec.cpus or (0 if spec.gpus else 1)
        return max(spec.gpus, max(cpus / self.cpus, (spec.mem or 0) / self.mem) * max(self.gpus, 1))
