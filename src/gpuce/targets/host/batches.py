"""A batch as its host is sent it, and the note that is kept of it. These block.

The note is on the disk before the batch is sent. So a batch with no note was never sent, and one that is sent
again is the same.
"""

from __future__ import annotations

import os
from typing import cast

import msgspec
from msgspec import Struct

from gpuce.api.agent import TravellingJob
from gpuce.api.handover import HandedBatch
from gpuce.api.requests import ScriptText
from gpuce.home import Home
from gpuce.model.context import Context
from gpuce.model.job import JobSpec, StoredJob, Submission
from gpuce.model.variables import FileVariable
from gpuce.system import disk
from gpuce.targets import jobfiles
from gpuce.targets.host import files
from gpuce.targets.host.settings import HostSettings

_OF_A_TERMINAL = "TERM", "COLORTERM"


class BatchNote(Struct, frozen=True, kw_only=True):
    key: str
    batch: HandedBatch
    # Each job's id here, and its attempt's serial.
    attempts: list[tuple[int, int]]
    # What all its jobs wait for, by the host's ids.
    after: list[int] = []
    after_any: list[int] = []

    @property
    def waits_for_others(self) -> bool:
        return bool(self.after or self.after_any) or any(job["after"] for job in self.batch["jobs"])


def batch_of(jobs: list[StoredJob], awaited: dict[int, list[int]]) -> HandedBatch:
    """For jobs whose attempts are open. `awaited` has what each alone waits for, by the host's ids."""
    spec = jobs[0].spec
    return {
        "submission": jobs[0].known_sweep,
        "sweep": jobs[0].submission.sweep,
        "joined_logs": spec.stdout is not None and spec.stdout == spec.stderr,
        "jobs": [
            {
                "id": job.known_id,
                "attempts": job.known_attempt - 1,
                "params": job.params,
                "line": job.line,
                "after": awaited.get(job.id, []),
                "held": False,
            }
            for job in jobs
        ],
    }


def without_files(
    spec: JobSpec, context: Context, settings: HostSettings, batch: HandedBatch
) -> TravellingJob:
    """Enough for the host to check what it asks for."""
    options = {
        name: value
        for name, value in context["for_host"]["options"].items()
        if name not in ("stdout", "stderr")
    }
    return {
        "copy": None,
        "folder": ".",
        "command": list(spec.command),
        "options": options | ({"on": settings.on} if settings.on else {}),
        "params": {},
        "table": None,
        "lines": None,
        "variables": _variables(spec, context),
        "sandbox": None,
        "script": cast(ScriptText | None, context["for_host"]["script"]),
        "vo": None,
        "commit": None,
        "foreground": False,
        "batch": batch,
        "nonce": os.urandom(16).hex(),
    }


def whole(submission: Submission, context: Context, settings: HostSettings, note: BatchNote) -> TravellingJob:
    spec = submission.spec
    job = without_files(spec, context, settings, note.batch)
    job["options"] |= {"key": note.key, "after": note.after, "after_any": note.after_any}
    if spec.sandbox is not None:
        logs = {"stdout": spec.stdout, "stderr": spec.stderr}
        job["options"] |= {name: path for name, path in logs.items() if path and not os.path.isabs(path)}
    return {
        **job,
        "copy": submission.tag,
        "folder": os.path.relpath(spec.cwd, submission.project) if submission.project else ".",
        "sandbox": None if spec.sandbox is None else files.sandbox_for_host(spec.sandbox),
        "vo": submission.owner.vo,
        "commit": submission.git and submission.git[0],
        "foreground": spec.foreground,
    }


def write_note(submission: Submission, home: Home, note: BatchNote) -> None:
    provide_folder(submission, home)
    disk.write_json(f"{_folder(submission, home)}/{note.key}", msgspec.to_builtins(note), durable=True)


def provide_folder(submission: Submission, home: Home) -> None:
    """It shows that a host may have some of the submission's files."""
    if not was_sent(submission, home):
        os.makedirs(_folder(submission, home), exist_ok=True)
        disk.sync_folder(home.submission_folder(submission.id))


def was_sent(submission: Submission, home: Home) -> bool:
    return os.path.isdir(_folder(submission, home))


def read_note(submission: Submission, home: Home, key: str) -> BatchNote | None:
    try:
        return msgspec.convert(disk.read_json(f"{_folder(submission, home)}/{key}", 1 << 30), BatchNote)
    except msgspec.ValidationError:
        return None


def notes(submission: Submission, home: Home) -> list[BatchNote]:
    found = (read_note(submission, home, key) for key in jobfiles.listed(_folder(submission, home)))
    return list(filter(None, found))


def _folder(submission: Submission, home: Home) -> str:
    """For the target of this revision of it. That may be called anything."""
    name = os.fsencode(submission.spec.target).hex()[:200]
    return f"{home.submission_folder(submission.id)}/{jobfiles.HANDED}/{name}"


def _variables(spec: JobSpec, context: Context) -> list[FileVariable]:
    environ, referring = context["environ"], {one["name"]: one for one in context.get("referring", ())}
    named = {name: environ[name] for name in _OF_A_TERMINAL if spec.foreground and name in environ}
    named |= context.get("named", {})
    return [
        referring.get(name) or {"name": name, "pieces": [value], "where": ""} for name, value in named.items()
    ]
