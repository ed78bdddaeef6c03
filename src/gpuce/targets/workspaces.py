"""The daemon's side of a submission's workspace. A process of the owner's does the work, and these wait for it."""

from __future__ import annotations

import json
import os
import subprocess
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from gpuce.home import Home
from gpuce.model.attempt import Receipt
from gpuce.model.errors import KINDS, GpuceError
from gpuce.model.job import StoredJob, Submission
from gpuce.shepherd.snapshot import note_undelivered
from gpuce.system import owners
from gpuce.system.interpreter import missing_installation, python_command
from gpuce.workspace.layout import SNAPSHOT, Workspace

if TYPE_CHECKING:
    from gpuce.workspace.worker import WorkspaceOutcome, WorkspaceTask

_LONGEST_OUTCOME = 256 << 10


def workspace_of(submission: Submission, home: Home) -> Workspace | None:
    """The copy in which its jobs run. It needs no look at the disk."""
    return frozen_project(submission, home) if submission.spec.snapshot else None


def frozen_project(submission: Submission, home: Home) -> Workspace | None:
    """The same copy, which a job for a host has too."""
    if submission.project is None:
        return None
    return Workspace(submission.project, f"{home.submission_folder(submission.id)}/{SNAPSHOT}")


def carry_out(task: WorkspaceTask, uid: int) -> WorkspaceOutcome:
    """An error in the outcome is raised."""
    from gpuce.workspace.worker import WorkspaceOutcome

    try:
        with subprocess.Popen(
            python_command("gpuce.workspace.worker"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if owners.is_other(uid) else None,
            cwd="/",
            env=owners.login_environment(uid, os.environ),
            **owners.spawn_options(uid),
        ) as worker:
            assert worker.stdin and worker.stdout
            with suppress(BrokenPipeError), worker.stdin:
                worker.stdin.write(json.dumps(task).encode())
            printed = worker.stdout.read(_LONGEST_OUTCOME)
            worker.kill()
        outcome = msgspec.convert(json.loads(printed), WorkspaceOutcome)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        why = missing_installation() or getattr(error, "strerror", "it was killed, or failed")
        raise GpuceError(
            f"no answer from the process that copies the files of {task['project']}: {why}"
        ) from None
    if "error" in outcome:
        kind, message = outcome["error"]
        raise KINDS.get(kind, GpuceError)(message)
    return outcome


def bring_back(job: StoredJob, home: Home, is_last: bool = False) -> list[str]:
    """Whatever its shepherds have not. Returns warnings."""
    if (workspace := frozen_project(job.submission, home)) is None:
        return []
    task: WorkspaceTask = {
        "do": "finish" if is_last else "return",
        "project": workspace.project,
        "folder": workspace.folder,
        "job": job.id,
    }
    return carry_out(task, job.submission.owner.uid).get("warnings", [])


def after_lost_shepherd(job: StoredJob, home: Home, progress: Receipt) -> Receipt:
    """Does the part of a shepherd that was killed. If that was all that it had left to do, this is its receipt."""
    receipt = progress.copy()
    if receipt.pop("delivering", False):
        receipt["ended_at"] = (receipt.get("started_at") or 0) + (receipt.get("seconds") or 0)
    try:
        if warnings := bring_back(job, home):
            receipt["warnings"] = [*receipt.get("warnings", ()), *warnings]
    except GpuceError as error:
        note_undelivered(receipt, str(error))
    return receipt
