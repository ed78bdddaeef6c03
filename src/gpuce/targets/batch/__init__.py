"""The runner that all batch systems share. The names in `__all__` are what a scheduler is written against."""

from gpuce.model.errors import Refused
from gpuce.model.job import JobSpec
from gpuce.targets.batch.eachnode import NodeLauncher
from gpuce.targets.batch.scheduler import (
    Assignment,
    Batch,
    BatchSettings,
    Card,
    Handover,
    Node,
    Origin,
    Scheduler,
    Status,
    Tracked,
    site_word,
)
from gpuce.targets.batch.shell import CommandFailed, Shell, Unreadable

__all__ = [
    "Assignment",
    "Batch",
    "BatchSettings",
    "Card",
    "CommandFailed",
    "Handover",
    "JobSpec",
    "Node",
    "NodeLauncher",
    "Origin",
    "Refused",
    "Scheduler",
    "Shell",
    "Status",
    "Tracked",
    "Unreadable",
    "site_word",
]
