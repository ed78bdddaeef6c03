"""A submission's files on their way to a host, and its results on their way back. These block."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import cast
from urllib.parse import quote

import msgspec

from gpuce.api import copies
from gpuce.api.requests import SandboxRequest
from gpuce.connections.base import Connection
from gpuce.connections.replies import keep_reply
from gpuce.connections.travel import choosing, fetching
from gpuce.connections.travel.fetching import Destination, shown
from gpuce.connections.travel.guarding import guarded_paths
from gpuce.connections.travel.sandboxes import gather, land
from gpuce.connections.travel.sending import make_copy
from gpuce.home import Home
from gpuce.model.errors import GpuceError, NotFound, Refused
from gpuce.model.job import StoredJob, Submission
from gpuce.model.payloads import PAYLOAD
from gpuce.model.placeholders import expand
from gpuce.model.sandbox import Sandbox, scheme_of
from gpuce.shepherd.sandbox import INPUTS, OUTPUT
from gpuce.system import disk
from gpuce.targets.host.settings import HostSettings
from gpuce.targets.payloads import payload_file, reply_file
from gpuce.targets.workspaces import frozen_project
from gpuce.workspace.landing import Landing
from gpuce.workspace.layout import Workspace, folders_above
from gpuce.workspace.manifest import Manifest, as_manifest, read_note
from gpuce.workspace.returning import Returned
from gpuce.workspace.roots import existing_folder


def send(connection: Connection, submission: Submission, settings: HostSettings, home: Home) -> list[str]:
    """Makes its private copy there, unless that has been done. Returns warnings."""
    try:
        luggage = _luggage(submission, settings, home)
        if submission.spec.payload:
            luggage = choosing.with_inputs(luggage, {PAYLOAD: payload_file(submission, home)})
    except Refused:
        # Its jobs may be running there, and then a refusal would be taken for their end.
        with suppress(NotFound):
            connection.call(copies.READ_WRITTEN, {"copy": submission.tag, "pieces": []})
            return []
        raise
    make_copy(connection, submission.tag, luggage)
    return list(luggage.warnings)


def sandbox_for_host(sandbox: Sandbox) -> SandboxRequest:
    """Its files here are in the copy, and `gather_outputs` sees to its destinations here."""
    return {
        **cast(SandboxRequest, msgspec.to_builtins(sandbox)),
        "inputs": [(name, source if scheme_of(source) else name) for name, source in sandbox.inputs],
        "outputs": [(pattern, None if _is_here(place) else place) for pattern, place in sandbox.outputs],
        "keep_paths": bool(sandbox.keep_paths),
    }


def bring_back(
    connection: Connection, job: StoredJob, home: Home, folder: str | None, is_last: bool = False
) -> Returned:
    """All that its submission's jobs wrote on its host, into `folder` or else the project."""
    submission = job.submission
    if job.spec.sandbox is not None:
        return Returned([], [])
    if folder is None and (workspace := frozen_project(submission, home)):
        destination = Destination(workspace.project, _frozen(workspace))
    else:
        destination = Destination(folder or f"{existing_folder(job.spec.cwd)}/job-{submission.id}")
    notes = f"{home.submission_folder(submission.id)}/returned/{quote(job.spec.target, safe='')}"
    try:
        return fetching.fetch(connection, submission.tag, destination, notes, submission.id, is_last)
    except NotFound:
        gone = f"{job.spec.target} no longer has the copy in which job {job.id} ran, or what it wrote there"
        return Returned([], [gone] if job.attempts else [])


def gather_outputs(connection: Connection, job: StoredJob, home: Home) -> list[str]:
    """Puts an ended job's reply and outputs where a local job's would be, and sends on what has a destination here.

    Returns warnings.
    """
    if job.spec.payload and job.native_id is not None:
        keep_reply(connection, int(job.native_id), reply_file(job, home))
    if job.spec.sandbox is None or job.native_id is None:
        return []
    kept = f"{home.job_folder(job.id)}/{OUTPUT}"
    try:
        shutil.rmtree(kept, ignore_errors=True)
        os.makedirs(kept, mode=0o700)
        outputs = gather(connection, int(job.native_id), kept)
    except OSError as error:
        raise GpuceError(
            f"cannot keep its outputs in {kept}: {error.strerror}; until it is purged, "
            f"`gpuce --server {connection.url} output {job.native_id}` fetches them"
        ) from None
    if job.cancelling:
        return []
    values, warnings = {**job.params, "id": str(job.id)}, []
    for pattern, place in job.spec.sandbox.outputs:
        if place and _is_here(place):
            names = dict(_matching(expand(pattern, values), outputs))
            warnings += _deliver(kept, names, expand(place, values), job, connection.environ)
    return warnings


def discard(connection: Connection, submission: Submission) -> list[str]:
    """Returns warnings."""
    return fetching.discard(connection, submission.tag)


def _luggage(submission: Submission, settings: HostSettings, home: Home) -> choosing.Luggage:
    if (workspace := frozen_project(submission, home)) is None:
        inputs = submission.spec.sandbox.inputs if submission.spec.sandbox else ()
        stored = f"{home.submission_folder(submission.id)}/{INPUTS}"
        return choosing.of_inputs(
            {name: f"{stored}/{name}" for name, source in inputs if not scheme_of(source)}
        )
    if disk.read_json(workspace.note("manifest.json"), 1 << 30) is None:
        raise Refused(f"the copy of its project, {workspace.copy}, has gone; submit the job again")
    named = disk.read_json(workspace.note("named.json")) or []
    return choosing.of_project(
        workspace.project, _frozen(workspace), named, settings.folders, settings.send, workspace.copy
    )


def _frozen(workspace: Workspace) -> Manifest:
    return as_manifest(read_note(workspace.note("manifest.json")))


def _is_here(place: str | None) -> bool:
    return bool(place and not scheme_of(place))


def _matching(pattern: str, names: list[str]) -> Iterator[tuple[str, str]]:
    """The outputs that it stands for, each with its name at a destination. They may have kept their paths."""
    patterns = os.path.normpath(pattern), os.path.basename(os.path.normpath(pattern))
    for name in names:
        for top in name, *folders_above(name):
            if any(
                top == one or (top.count("/") == one.count("/") and fnmatchcase(top, one)) for one in patterns
            ):
                yield name, os.path.basename(top) + name[len(top) :]
                break


def _deliver(
    kept: str, names: dict[str, str], place: str, job: StoredJob, environ: dict[str, str]
) -> list[str]:
    """A file that has been edited since the job was submitted stays. Returns warnings."""
    folder, only = os.path.split(place)
    if only and len(names) > 1:
        raise GpuceError(f"{shown(list(names))} cannot all be {place}; send them to a folder")
    landing = Landing(folder, f".gpuce-{job.id}", guarded_paths(folder, environ))
    beside = {}
    for name, there in names.items():
        try:
            landed = land(
                f"{kept}/{name}",
                only or there,
                landing,
                lambda _, old: old.st_ctime < job.submission.submitted_at,
            )
        except OSError as error:
            raise GpuceError(
                f"cannot deliver the output {shown([name])} to {place}: {error.strerror}; `gpuce output` fetches it"
            ) from None
        if landed != (only or there):
            beside[os.path.join(folder, only or there)] = os.path.join(folder, landed)
    return fetching.kept_beside(beside)
