"""The parts of a process that a job inherits from its submitter, and not from the daemon."""

from __future__ import annotations

import json
import os
import resource
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

from gpuce.model.context import Context

# What a shepherd changed in its job's environment, so that a job which submits jobs does not pass it on.
CHANGES = "GPUCE_CHANGES"
_LIMITS = "AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "STACK"
_UNLIMITED = 1 << 64
# The umask is read by setting it, so two threads that submit at once could leave it changed.
_reading_umask = threading.Lock()


def outside_job(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment without what a shepherd put there for the job that we may be running in."""
    restored = dict(environ)
    for name, (original, given) in json.loads(restored.pop(CHANGES, "{}")).items():
        if given is None or restored.get(name) == given:
            restored.pop(name, None)
            if original is not None:
                restored[name] = original
    return restored


def capture() -> Context:
    """This process's, without its variables."""
    with _reading_umask:
        os.umask(umask := os.umask(0o077))
    return {
        "umask": umask,
        "nice": os.getpriority(os.PRIO_PROCESS, 0),
        "affinity": sorted(os.sched_getaffinity(0)),
        "limits": {name: list(resource.getrlimit(_resource(name))) for name in _LIMITS},
    }


def out_of_reach(wanted: Context, own: Context) -> list[str]:
    """What an unprivileged process with the context `own` cannot give its children."""
    tighter = [
        f"RLIMIT_{name}"
        for name, (_, hard) in wanted.get("limits", {}).items()
        if hard % _UNLIMITED > own["limits"][name][1] % _UNLIMITED
    ]
    return tighter + (["niceness"] if wanted.get("nice", 20) < own["nice"] else [])


def adjustments(wanted: Context, own: Context) -> list[Callable[[], None]]:
    """What a child must do before `exec` to get the wanted context. Mostly nothing, which is much faster."""

    def adjust() -> None:
        for name, (soft, hard) in wanted["limits"].items():
            ceiling = min(hard, own["limits"][name][1], key=lambda limit: limit % _UNLIMITED)
            soft = min(soft, ceiling, key=lambda limit: limit % _UNLIMITED)
            resource.setrlimit(_resource(name), (soft, ceiling))
        os.setpriority(os.PRIO_PROCESS, 0, max(wanted["nice"], own["nice"]))
        with suppress(OSError):  # Those CPUs have gone offline, or are outside our cpuset.
            os.sched_setaffinity(0, wanted["affinity"])

    differs = any(key in wanted and wanted.get(key) != own.get(key) for key in ("limits", "nice", "affinity"))
    return [adjust] if differs else []


def _resource(name: str) -> int:
    return int(getattr(resource, "RLIMIT_" + name))
