"""The kinds of target: gpuce's own, and those that other packages add by an entry point."""

from __future__ import annotations

from functools import cache
from pkgutil import resolve_name
from typing import Any

from gpuce.model.errors import Refused, suggestion
from gpuce.model.usage import HOST
from gpuce.targets.target import Target

ENTRY_POINTS = "gpuce.schedulers"
KINDS = {
    "local": "gpuce.targets.local.target:LocalTarget",
    "slurm": "gpuce.targets.slurm:Slurm",
    "gridengine": "gpuce.targets.gridengine:GridEngine",
    "htcondor": "gpuce.targets.htcondor:HTCondor",
    "kubernetes": "gpuce.targets.kubernetes:Kubernetes",
    "torque": "gpuce.targets.pbs.torque:Torque",
    "maui": "gpuce.targets.pbs.maui:Maui",
    "openpbs": "gpuce.targets.pbs.openpbs:OpenPBS",
    "pbs": "gpuce.targets.pbs.detect:AnyPBS",
    "lsf": "gpuce.targets.lsf.current:LSF",
    "lsf-legacy": "gpuce.targets.lsf.legacy:LegacyLSF",
    "mesos": "gpuce.targets.mesos.target:MesosTarget",
    HOST: "gpuce.targets.host.target:HostTarget",
}
# The grid's names for them.
ALIASES = {"sge": "gridengine", "condor": "htcondor"}


def plugins() -> dict[str, str]:
    """The kinds that other packages declare, and each one's class."""
    from importlib import invalidate_caches
    from importlib.metadata import entry_points

    invalidate_caches()
    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINTS)}


def load_kind(kind: str, other_names: list[str]) -> type[Target[Any]]:
    path = KINDS.get(ALIASES.get(kind, kind)) or plugins().get(kind)
    if path is None:
        known = sorted({*KINDS, *plugins(), *other_names} - {kind, HOST})
        hint = suggestion(kind, known) or f"; there are {', '.join(known)}"
        if kind in other_names:
            hint = f", so [targets.{kind}] needs a `kind`{hint}"
        raise Refused(f"unknown target {kind!r}{hint}")
    try:
        return _load(path)
    except Exception as error:
        raise Refused(f"the target {kind} ({path}) did not load: {error!r}") from error


@cache
def _load(path: str) -> type[Target[Any]]:
    found = resolve_name(path)
    if isinstance(found, type) and issubclass(found, Target):
        return found
    from gpuce.targets.batch import Scheduler
    from gpuce.targets.batch.target import BatchTarget

    if not (isinstance(found, type) and issubclass(found, Scheduler)):
        raise TypeError("it is not a subclass of Scheduler")
    if found.__abstractmethods__:
        raise TypeError(f"it lacks {', '.join(sorted(found.__abstractmethods__))}")
    return BatchTarget.for_scheduler(found)
