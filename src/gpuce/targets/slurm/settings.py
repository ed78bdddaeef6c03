"""The settings under `[targets.slurm]`."""

from __future__ import annotations

from gpuce.targets.batch import (
    BatchSettings,
)


class SlurmSettings(BatchSettings, frozen=True, kw_only=True):
    # The generic resources that stand for GPUs and for Xeon Phi cards. With no `gres`, a job gets whole nodes.
    gres: str = "gpu"
    mic_gres: str = "mic"
