"""Slurm, as the batch runner sees it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any

from gpuce.model.traits import Traits
from gpuce.targets.batch import (
    Batch,
    Handover,
    JobSpec,
    Node,
    Scheduler,
    Shell,
    Status,
    Unreadable,
)
from gpuce.targets.slurm import listings, nodes, request
from gpuce.targets.slurm.settings import SlurmSettings
from gpuce.targets.slurm.tables import plain


class Slurm(Scheduler):
    Settings = SlurmSettings
    expresses = frozenset(
        {"gpus", "gpu_model", "gpu_mem", "mics", "cpus", "mem", "time", "nodes", "priority"}
        | {"queue", "account", "qos", "constraint", "native"}
    )
    verbs = frozenset({"cancel", "hold", "release", "suspend", "resume"})
    programs = ("sbatch", "squeue", "sinfo", "scancel", "scontrol")
    job_variables = ("SLURM_", "SLURMD_", "SRUN_CPUS_PER_TASK")
    site_variables = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
    max_array = 1000
    throttles_arrays = True
    full = r"(Max|Grp)SubmitJob"
    answers_root = True

    def inventory(self, shell: Shell) -> list[Node]:
        return nodes.inventory(shell, self.settings)

    def traits(self, shell: Shell) -> Traits:
        return nodes.traits(shell)

    def resolve(self, shell: Shell | None, spec: JobSpec, models: list[str] | None) -> dict[str, Any]:
        return request.resolve(shell, spec, models)

    def render(self, batch: Batch) -> Handover:
        return request.render(batch, self.settings)

    def prepare(self, shell: Shell, batch: Batch) -> None:
        # Slurm stores what is exported. `--export=NONE` would also make every `srun` in the job lose its variables.
        names = [name for name in ("PATH", "HOME", "USER", "LOGNAME", "SLURM_CONF") if name in shell.environ]
        with open(f"{batch.folder}/exported", "wb") as file:
            file.write(b"".join(os.fsencode(f"{name}={shell.environ[name]}\0") for name in names))

    def submit(self, shell: Shell, batch: Batch, handover: Handover) -> list[str]:
        # sbatch lets its variables override a script's directives, which would drop part of the request.
        overriding = tuple(
            f"SBATCH_{name}" for name in ("GRES", "GPUS", "ARRAY", "OUTPUT", "REQUEUE", "WAIT")
        )
        overriding += ("SBATCH_TIMELIMIT",) * bool(batch.spec.time) + ("SBATCH_MEM",) * bool(batch.spec.mem)
        return super().submit(shell.without(*overriding), batch, handover)

    def parse_ids(self, reply: str, size: int) -> list[str]:
        if not (match := re.search(r"^(\d+)(;\S+)?\s*$", reply, re.M)):
            raise Unreadable(f"sbatch printed no job id: {reply.strip()!r}")
        return listings.task_ids(match[1], size)

    def find(self, shell: Shell, name: str, size: int) -> list[str] | None:
        return listings.find(shell, name, size)

    def find_ended(self, shell: Shell, name: str, size: int) -> list[str] | None:
        return listings.find_ended(shell, name, size)

    def status(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        return listings.status(shell, ids, self.settings)

    def history(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        return listings.history(shell, ids, self.settings)

    def control(self, shell: Shell, verb: str, ids: Sequence[str]) -> None:
        if verb == "cancel":
            plain(shell)("scancel", "--quiet", *ids)
        else:
            shell("scontrol", "uhold" if verb == "hold" else verb, ",".join(ids))
