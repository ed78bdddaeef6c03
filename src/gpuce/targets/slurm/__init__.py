"""Slurm."""

from gpuce.targets.slurm.scheduler import Slurm

__all__ = ["Slurm"]
