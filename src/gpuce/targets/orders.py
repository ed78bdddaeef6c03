"""From a job to what it runs, where its logs are, and its shepherd's order."""

from __future__ import annotations

import os

import msgspec

from gpuce.formats.shell import ends_in_background
from gpuce.home import Home
from gpuce.model.attempt import Order
from gpuce.model.job import StoredJob
from gpuce.model.placeholders import (
    ARRAY_JOB,
    expand,
    expand_folder,
    expand_padded,
    expand_with_id,
    names_in_log,
)
from gpuce.model.script import Script
from gpuce.settings import Settings
from gpuce.shepherd.sandbox import WORK
from gpuce.shepherd.script import from_variable
from gpuce.targets.jobfiles import context_file, files_of, prefix_of
from gpuce.targets.payloads import payload_file
from gpuce.targets.workspaces import workspace_of

# Many scripts begin by changing to it.
SUBMIT_DIR = "SLURM_SUBMIT_DIR"
# Only the node or the image knows whether it has bash.
_BASH_OR_SH = 'command -v bash >/dev/null && exec bash --norc -c "$0"; exec sh -c "$0"'
# Waits for all of a line's background work, and ends with the status of the last.
_WAIT = '\nwait "$!"; set -- "$?"; wait; exit "$1"'


def command_of(job: StoredJob) -> list[str]:
    """As its owner is shown it."""
    current = job.submission.edition > 1
    if job.line is not None:
        return ["bash" if current else "sh", "-c", expand(job.line, job.params)]
    if job.submission.sweep and current:
        return [expand_with_id(word, job.params, job.known_id) for word in job.spec.command]
    return [expand(word, job.params) for word in job.spec.command]


def folder_of(job: StoredJob, home: Home) -> str:
    """Where the program runs."""
    folder, workspace = _folder_asked_for(job, home), workspace_of(job.submission, home)
    return workspace.in_copy(folder) if workspace else folder


def _folder_asked_for(job: StoredJob, home: Home) -> str:
    """With `--snapshot` it is in the live project, where the job's logs stay so that they can be followed."""
    if job.spec.sandbox is not None:
        return f"{home.job_folder(job.id)}/{WORK}"
    return expand_folder(job.spec.cwd, job.params) if job.submission.edition > 1 else job.spec.cwd


def log_paths(job: StoredJob, home: Home) -> tuple[str, str]:
    """Where standard output and standard error go, unless they go to the terminal of `run`."""

    def path(template: str | None, default: str) -> str:
        if template is None:
            return prefix_of(job, home) + default
        values = {"name": job.name.replace("/", "_"), **job.params, "id": str(job.known_id)}
        if job.spec.script:
            values[ARRAY_JOB] = str(job.known_sweep)
            template = expand_padded(template, values)
        return os.path.join(_folder_asked_for(job, home), expand(template, values))

    is_joined = job.submission.origin is not None and job.submission.origin.joined_logs
    return path(job.spec.stdout, "stdout"), path(job.spec.stderr, "stdout" if is_joined else "stderr")


def order_for(job: StoredJob, home: Home, settings: Settings) -> Order:
    """The latest attempt's order, still without its devices."""
    stdout, stderr = log_paths(job, home)
    templates = {stdout: job.spec.stdout, stderr: job.spec.stderr} if job.submission.sweep else {}
    shared = [path for path, template in templates.items() if template and _may_be_shared(template, job)]
    order: Order = {
        "job": job.id,
        "name": job.name,
        "attempt": job.attempts,
        "token": job.token,
        "files": files_of(job, home),
        "context": context_file(job.submission, home),
        # The command is for the daemon's host, and may hold a secret.
        "spec": msgspec.to_builtins(msgspec.structs.replace(job.spec, notify_command=None)),
        "params": job.params,
        "command": command_of(job),
        "cwd": folder_of(job, home),
        "stdout": stdout,
        "stderr": stderr,
        "append": job.attempts > 1 or bool(shared),
        "grace": job.spec.grace,
        "settings": settings.for_nodes,
    }
    if job.submission.origin:
        order["known_as"] = job.known_id, job.known_attempt
    if job.line is not None and job.submission.edition > 1:
        line = order["command"][-1]
        order["line"] = line + _WAIT if ends_in_background(line) else line
        order["command"] = ["sh", "-c", _BASH_OR_SH, order["line"]]
    if job.spec.payload:
        order["payload"] = payload_file(job.submission, home)
    if script := job.spec.script:
        _add_script(order, script, job)
    if workspace := workspace_of(job.submission, home):
        order["workspace"] = {"project": workspace.project, "folder": workspace.folder}
        if script and SUBMIT_DIR in (variables := order["script"]["variables"]):
            variables[SUBMIT_DIR] = workspace.in_copy(variables[SUBMIT_DIR])
    if shared and job.submission.edition > 1 and not (script and script.append):
        # The other log is appended to as well, so it too must start empty.
        order["shared_logs"] = [path for path, template in templates.items() if template]
    return order


def _add_script(order: Order, script: Script, job: StoredJob) -> None:
    values = {**job.params, ARRAY_JOB: str(job.known_sweep)}
    variables = {name: expand(value, values) for name, value in script.variables.items()}
    if script.in_variable:
        order["command"] = from_variable(script.interpreter, order["command"][1:])
    order["append"] |= script.append
    order["script"] = {
        "interpreter": [] if script.in_variable else list(script.interpreter),
        "login": script.login and not job.spec.image,
        "variables": variables,
        "on_slurm": script.on_slurm,
        "all_gpus": script.all_gpus,
    }


def _may_be_shared(template: str, job: StoredJob) -> bool:
    """Whether other jobs of its sweep may write to the same file."""
    used = names_in_log(template)
    return "id" not in used and (job.line is not None or not used >= job.params.keys())
