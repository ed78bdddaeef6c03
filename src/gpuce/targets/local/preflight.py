"""What the shepherd will need of this machine, checked before a local job is accepted. These may block."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

import msgspec

from gpuce.model.errors import Refused
from gpuce.model.job import JobSpec
from gpuce.model.placeholders import names_in
from gpuce.settings import Settings
from gpuce.shepherd.containers import paths
from gpuce.shepherd.containers.runtime import RUNTIMES, choose_runtime, load_runtime
from gpuce.shepherd.steps import Failure
from gpuce.system import owners, tree
from gpuce.system.cgroups import Cgroup
from gpuce.system.interpreter import python_command
from gpuce.targets.target import Finding, Site

_NOBODY = 65534


def check(spec: JobSpec, environ: Mapping[str, str], site: Site, dry_run: bool) -> list[str]:
    """Returns warnings, or raises Refused."""
    problem = None
    if spec.image:
        problem = _container_problem(spec, spec.image, environ, site.settings)
    elif spec.isolate and not (site.home.system and _cgroups_keep_out_devices()):
        problem = _isolation_problem(owners.current_uid())
    # A dry run is often of a job for another machine.
    if problem and not dry_run:
        raise Refused(problem)
    return [problem] if problem else []


def diagnose(environ: Mapping[str, str], settings: Settings) -> list[Finding]:
    """Runs nothing: merely asking a runtime for its state may start its services or create its storage."""
    containers = settings.for_nodes["containers"]
    findings = []
    for name in RUNTIMES:
        runtime = load_runtime(name, containers, environ)
        if path := runtime.installed():
            findings.append(Finding(name, "ok", f"installed as {path}"))
        elif runtime.program != [name]:
            findings.append(
                Finding(name, "fault", f"cannot find {runtime.program[0]}; correct [containers] {name}")
            )
    for name in containers["run_options"].keys() - set(RUNTIMES):
        findings.append(Finding("run_options", "fault", f"{name} is not one of {', '.join(RUNTIMES)}"))
    if helper := settings.devices.mode_helper:
        found = shutil.which(helper[0])
        fault = f"cannot find {helper[0]}; correct [devices] mode_helper"
        findings.append(Finding("mode helper", "ok" if found else "fault", found or fault))
    return findings


def diagnose_confinement() -> Finding:
    """Tries out what the system daemon does for every job."""
    parent, missing = _try_a_cgroup()
    if not missing:
        return Finding("confinement", "ok", f"each job has a cgroup, under {parent}")
    lack = (
        f"jobs' cgroups cannot control {', '.join(missing)}" if parent else "the daemon can make no cgroups"
    )
    if "devices" in missing and _isolation_problem(_NOBODY):
        remedy = "give the daemon cgroups, or allow unprivileged user namespaces"
        return Finding("confinement", "fault", f"jobs can open every card, since {lack}; {remedy}")
    effects = ["other cards are hidden as by --isolate"] * ("devices" in missing)
    effects += ["--mem is not enforced"] * ("memory" in missing)
    return Finding("confinement", "warning", "; ".join([lack, *effects]))


@cache
def _cgroups_keep_out_devices() -> bool:
    return "devices" not in _try_a_cgroup()[1]


def _try_a_cgroup() -> tuple[str | None, list[str]]:
    """Where jobs' cgroups are made, if anywhere, and what they cannot control."""
    with owners.acting_as(0), subprocess.Popen(["sleep", "60"]) as probe:
        cgroup = Cgroup.of_shepherd(probe.pid, tree.birth(probe.pid) or 0)
        try:
            with suppress(OSError):
                if cgroup is not None:
                    cgroup.enclose(probe.pid)
                    return cgroup.parent, ["devices"] * (
                        not cgroup.set_devices([os.devnull], [])
                    ) + cgroup.missing()
            return None, ["devices", "memory"]
        finally:
            probe.kill()
            probe.wait()
            if cgroup is not None:
                cgroup.remove()


def _isolation_problem(uid: int) -> str:
    """In a process of its own, since it forks."""
    command = python_command("gpuce.shepherd.isolation")
    return str(subprocess.check_output(command, text=True, **owners.spawn_options(uid)))


def _container_problem(
    spec: JobSpec, image: str, environ: Mapping[str, str], settings: Settings
) -> str | None:
    try:
        choose_runtime(msgspec.to_builtins(spec), settings.for_nodes["containers"], environ)
        # A job with a sandbox runs in a folder that is still to be made, and filled. A sweep's jobs may
        # each have another folder.
        if spec.sandbox is None and not names_in(spec.cwd):
            paths.image_of(image, spec.cwd, environ)
            paths.job_mounts(spec.mount, spec.cwd, environ)
    except Failure as failure:
        return str(failure)
    return None
