"""The variables that a job's script starts with. Slurm stores them, so the submitter's others are left out."""

from __future__ import annotations

import os

from gpuce.model.context import Context
from gpuce.system import disk
from gpuce.targets.batch import Batch, Shell

_OF_THE_SUBMITTER = "PATH", "HOME", "USER", "LOGNAME", "SLURM_CONF"


def write_exported(shell: Shell, batch: Batch) -> None:
    """For `--export-file`. `--export=NONE` would also make every `srun` in the job lose its variables."""
    variables = {name: shell.environ[name] for name in _OF_THE_SUBMITTER if name in shell.environ}
    # sbatch sets these itself, and then forgets them if it is given a file.
    variables["SLURM_JOB_NAME"] = batch.name
    context: Context | None = disk.read_json(batch.orders[0]["context"])
    for name, (soft, _) in (context or {}).get("limits", {}).items():
        # The node applies only those that the site propagates. No limit is the largest unsigned number.
        variables[f"SLURM_RLIMIT_{name}"] = str(soft % (1 << 64))
    with open(f"{batch.folder}/exported", "wb") as file:
        file.write(b"".join(os.fsencode(f"{name}={value}\0") for name, value in variables.items()))
