"""The process that works on a workspace for a daemon, as the project's owner. It reads a task and prints an outcome."""

from __future__ import annotations

import json
import os
import sys
from itertools import chain
from typing import Literal, TypedDict, Union

from gpuce.model.errors import GpuceError, Refused
from gpuce.model.units import format_size
from gpuce.system import disk, tree
from gpuce.workspace import links
from gpuce.workspace.bypasses import BypassFinder
from gpuce.workspace.checkout import commit_around
from gpuce.workspace.freezing import freeze
from gpuce.workspace.layout import Workspace, some_of
from gpuce.workspace.listing import ProjectFiles, purpose
from gpuce.workspace.returning import bring_back, unlock_folders

# A copy must leave the queue room to go on.
_BYTES_TO_SPARE = 16 << 20


class FreezeTask(TypedDict):
    do: Literal["freeze"]
    project: str
    # None for a dry run.
    folder: str | None
    state: str
    most_bytes: int
    # It is for a host, and so may never run here.
    travels: bool
    submitters_variables: dict[str, str]
    # Of the first job, to see what would bypass the snapshot. In a container, its Python is not this machine's.
    cwd: str
    command: list[str]
    variables: dict[str, str] | None
    texts: dict[str, list[str]]


class ReturnTask(TypedDict):
    """`finish` is the last before the workspace is deleted."""

    do: Literal["return", "finish"]
    project: str
    folder: str
    job: int


WorkspaceTask = Union[FreezeTask, ReturnTask]


class WorkspaceOutcome(TypedDict, total=False):
    warnings: list[str]
    commit: str
    dirty: bool
    # The name of an error's kind, and its message.
    error: tuple[str, str]


def main() -> None:
    # The next daemon deletes what this one was still copying.
    tree.die_with_parent()
    os.umask(0o077)
    task: WorkspaceTask = json.load(sys.stdin)
    try:
        outcome = _freeze(task) if task["do"] == "freeze" else _return(task)
    except GpuceError as error:
        outcome = {"error": (type(error).__name__, str(error))}
    json.dump(outcome, sys.stdout)


def _freeze(task: FreezeTask) -> WorkspaceOutcome:
    project, label = task["project"], purpose(task["travels"])
    try:
        files = ProjectFiles(
            project, task["state"], task["submitters_variables"], task["most_bytes"], task["travels"]
        )
    except OSError as error:
        raise Refused(f"{label}: cannot list {error.filename}: {error.strerror}") from None
    finder = BypassFinder(project, files, task["cwd"])
    warnings = finder.on_a_host(task["texts"]) if task["travels"] else _bypasses(task, finder)
    outcome: WorkspaceOutcome = {"warnings": warnings}
    if commit := commit_around(project):
        outcome["commit"] = commit
    if folder := task["folder"]:
        try:
            _check_room(folder, sum(files.sizes.values()), task["state"], label)
            warnings += freeze(files, workspace := Workspace(project, folder))
            if task["travels"]:
                named = finder.named_in(chain(task["command"], *task["texts"].values()))
                disk.write_json(workspace.note("named.json"), named, durable=bool(named))
        except OSError as error:
            raise GpuceError(f"{label}: cannot copy {project} to {task['state']}: {error.strerror}") from None
        # An edit that was made during the copy counts too.
        outcome["dirty"] = bool(commit) and (files.is_dirty() or commit_around(project) != commit)
    return outcome


def _bypasses(task: FreezeTask, finder: BypassFinder) -> list[str]:
    warnings = finder.in_texts(task["texts"]) + finder.in_command(task["command"])
    if task["variables"] is not None:
        warnings += finder.in_installs("".join(task["command"][:1]), task["variables"])
        warnings += finder.in_uv(" ".join(chain(*task["texts"].values())), task["variables"])
    return warnings


def _check_room(folder: str, size: int, state: str, label: str) -> None:
    space = os.statvfs(folder)
    # Some file systems do not count their blocks, and say zero.
    if space.f_blocks and (free := space.f_bavail * space.f_frsize) < size + _BYTES_TO_SPARE:
        raise GpuceError(
            f"{label}: the copy needs {format_size(size + _BYTES_TO_SPARE)} on the disk that holds {state}, "
            f"which has {format_size(free)} free; `gpuce purge` deletes the copies of ended jobs"
        )


def _return(task: ReturnTask) -> WorkspaceOutcome:
    workspace = Workspace(task["project"], task["folder"])
    if task["do"] == "finish":
        unlock_folders(workspace)
    links.leave(workspace, task["job"])
    paths, warnings, problem = bring_back(workspace, task["job"])
    if task["do"] == "finish":
        # Its jobs have had the warnings about earlier files.
        warnings = [f"brought back to {workspace.project}: {some_of(paths)}", *warnings] if paths else []
    outcome: WorkspaceOutcome = {"warnings": warnings}
    if problem:
        outcome["error"] = GpuceError.__name__, problem
    return outcome
