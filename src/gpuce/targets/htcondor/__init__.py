"""HTCondor."""

from gpuce.targets.htcondor.scheduler import HTCondor

__all__ = ["HTCondor"]
