"""What the shepherd will need of this machine, checked before a local job is accepted. These may block."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Mapping

import msgspec

from gpuce.model.errors import Refused
from gpuce.model.job import JobSpec
from gpuce.settings import Settings
from gpuce.shepherd.containers import paths
from gpuce.shepherd.containers.runtime import RUNTIMES, choose_runtime, load_runtime
from gpuce.shepherd.steps import Failure
from gpuce.system import owners
from gpuce.system.interpreter import python_command
from gpuce.targets.target import Finding


def check(spec: JobSpec, environ: Mapping[str, str], settings: Settings, dry_run: bool) -> list[str]:
    """Returns warnings, or raises Refused."""
    problem = None
    if spec.image:
        problem = _container_problem(spec, spec.image, environ, settings)
    elif spec.isolate:
        # In a process of its own, since it forks.
        problem = subprocess.check_output(
            python_command("gpuce.shepherd.isolation"),
            text=True,
            **owners.spawn_options(owners.current_uid()),
        )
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


def _container_problem(
    spec: JobSpec, image: str, environ: Mapping[str, str], settings: Settings
) -> str | None:
    try:
        choose_runtime(msgspec.to_builtins(spec), settings.for_nodes["containers"], environ)
        # A job with a sandbox runs in a folder that is still to be made, and filled.
        if spec.sandbox is None:
            paths.image_of(image, spec.cwd, environ)
            paths.job_mounts(spec.mount, spec.cwd, environ)
    except Failure as failure:
        return str(failure)
    return None
