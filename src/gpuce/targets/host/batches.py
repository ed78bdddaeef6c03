"""A batch as its host is sent it, and the note that is kept of it. These block.

The note is on the disk before the batch is sent, so a store that has lost the attempts finds them again.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple, cast

import msgspec
from msgspec import Struct

from gpuce.api.agent import TravellingJob
from gpuce.api.handover import HandedBatch, HandedJob, QueueName
from gpuce.api.requests import ScriptText
from gpuce.home import Home
from gpuce.model.context import Context
from gpuce.model.job import Awaited, JobSpec, Submission
from gpuce.model.variables import FileVariable
from gpuce.system import disk
from gpuce.targets import jobfiles
from gpuce.targets.host import files
from gpuce.targets.host.attempts import HandedAttempt
from gpuce.targets.host.settings import HostSettings

_OF_A_TERMINAL = "TERM", "COLORTERM"


class BatchNote(Struct, frozen=True, kw_only=True):
    queue: QueueName
    key: str
    # Each job's id here, and its attempt's serial.
    attempts: list[tuple[int, int]]


class Waits(NamedTuple):
    """By the host's ids: what all the jobs of a batch wait for, and what each alone needs to succeed."""

    common: list[Awaited]
    each: dict[int, list[int]]


def sample(spec: JobSpec, context: Context, settings: HostSettings) -> TravellingJob:
    """Enough for the host to check what is asked for."""
    line = None if spec.command or spec.image else ":"
    job: HandedJob = {"id": 1, "attempts": 0, "params": {}, "line": line, "after": []}
    batch: HandedBatch = {"folder": "", "submission": 1, "sweep": False, "joined_logs": False, "jobs": [job]}
    return _without_files(spec, context, settings, batch)


def _batch_of(attempts: list[HandedAttempt], waits: Waits) -> HandedBatch:
    first = attempts[0].job
    return {
        "folder": attempts[0].handle["queue"]["folder"],
        "submission": first.known_sweep,
        "sweep": first.submission.sweep,
        "joined_logs": first.spec.stdout is not None and first.spec.stdout == first.spec.stderr,
        "jobs": [
            {
                "id": job.known_id,
                "attempts": job.known_attempt - 1,
                "params": job.params,
                "line": job.line,
                "after": waits.each[job.id],
            }
            for job in (one.job for one in attempts)
        ],
    }


def _without_files(
    spec: JobSpec, context: Context, settings: HostSettings, batch: HandedBatch
) -> TravellingJob:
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
        "run_input": context.get("run_input"),
        "batch": batch,
        "nonce": os.urandom(16).hex(),
    }


def whole(
    submission: Submission,
    context: Context,
    settings: HostSettings,
    attempts: list[HandedAttempt],
    waits: Waits,
) -> TravellingJob:
    spec = submission.spec
    job = _without_files(spec, context, settings, _batch_of(attempts, waits))
    job["options"] |= {
        "key": attempts[0].handle["key"],
        "after": [one.id for one in waits.common if one.needs_success],
        "after_any": [one.id for one in waits.common if not one.needs_success],
    }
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


def write_note(submission: Submission, home: Home, attempts: list[HandedAttempt]) -> None:
    handle, serials = attempts[0].handle, [(one.job.id, one.job.serial) for one in attempts]
    note = BatchNote(queue=handle["queue"], key=handle["key"], attempts=serials)
    provide_folder(submission, home)
    disk.write_json(f"{_folder(submission, home)}/{note.key}", msgspec.to_builtins(note), durable=True)


def provide_folder(submission: Submission, home: Home) -> None:
    """It shows that a host may have some of the submission's files."""
    if not was_sent(submission, home):
        os.makedirs(_folder(submission, home), exist_ok=True)
        disk.sync_folder(home.submission_folder(submission.id))


def was_sent(submission: Submission, home: Home) -> bool:
    return os.path.isdir(_folder(submission, home))


def notes(submission: Submission, home: Home) -> list[BatchNote]:
    found, folder = [], _folder(submission, home)
    for key in jobfiles.listed(folder):
        with suppress(msgspec.ValidationError):
            found.append(msgspec.convert(disk.read_json(f"{folder}/{key}"), BatchNote))
    return found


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
