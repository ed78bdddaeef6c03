"""Sending a live project and fetching its results, for a command that uses a host's queue with no daemon here.

STATE/sent/NAME/ has what this machine knows of a copy: which project it is of, what was sent, and what has come back.
The host is never asked for any of that.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from gpuce.api import calls
from gpuce.api.agent import HostSetup
from gpuce.api.requests import JobRequest
from gpuce.api.types import JobView
from gpuce.connections.base import Connection
from gpuce.connections.remotejob import local_inputs, upload_id
from gpuce.connections.travel import choosing
from gpuce.connections.travel.choosing import Luggage
from gpuce.connections.travel.fetching import Destination, discard, fetch, shown
from gpuce.connections.travel.places import own_state_folder
from gpuce.connections.travel.sending import make_copy
from gpuce.model.errors import NotFound, Refused
from gpuce.model.placeholders import names_in
from gpuce.system.localtext import for_daemon, from_daemon
from gpuce.workspace.bypasses import BypassFinder
from gpuce.workspace.layout import some_of
from gpuce.workspace.listing import ProjectFiles
from gpuce.workspace.manifest import Manifest, as_manifest, read_note, version_of, write_note
from gpuce.workspace.returning import Returned
from gpuce.workspace.roots import existing_folder, find_project

_LINES_LOOKED_AT = 1000
_WAITS = "after", "after_any", "after_each"


class SentProject(NamedTuple):
    """`copy` and `folder` are as a `TravellingJob` has them."""

    copy: str | None
    folder: str
    warnings: list[str]


def send_project(
    connection: Connection,
    request: JobRequest,
    setup: HostSetup | None = None,
    send: Sequence[str] = (),
    dry_run: bool = False,
) -> SentProject:
    """Or else its sandbox's inputs."""
    state = own_state_folder(connection.environ)
    with suppress(OSError):
        os.makedirs(state, mode=0o700, exist_ok=True)
    project, folder, warnings = (None, ".", []) if request["sandbox"] is not None else _place_of(request)
    if project is None:
        luggage = choosing.of_inputs(local_inputs(request))
    else:
        luggage = _luggage(request, project, folder, state, list(setup["folders"]) if setup else [], send)
        luggage = choosing.with_inputs(luggage, local_inputs(request))
    if request["sandbox"] is None and any(
        value for name, value in request["options"].items() if name in _WAITS
    ):
        warnings.append(choosing.NO_EARLIER_FILES)
    unsent = SentProject(None, for_daemon(folder), [*warnings, *luggage.warnings])
    if dry_run:
        return unsent
    # A repeat names the same copy. A key that is used again, after an edit, must not run the old files.
    contents = {path: version[:3] for path, version in luggage.manifest.items()}
    copy = _digest([upload_id(request), connection.url, project, contents])
    if request["sandbox"] is None:
        sent = {"server": connection.url, "project": project, "manifest": luggage.manifest}
        try:
            os.makedirs(notes := f"{state}/sent/{copy}", mode=0o700, exist_ok=True)
            write_note(f"{notes}/sent.json", sent)
        except OSError as error:
            raise Refused(f"cannot note in {state} what is sent: {error.strerror}") from None
    make_copy(connection, copy, luggage)
    return unsent._replace(copy=copy)


def copy_of(job: JobView) -> str | None:
    found = re.search(r"/copies/([0-9a-f]{12,64})/copy/", job["cwd"] or "")
    return found[1] if found else None


def fetch_results(
    connection: Connection, job: JobView, folder: str | None = None, is_last: bool = False
) -> Returned:
    """Into `folder`, or its project, or `job-ID` if this machine knows of none."""
    if (copy := copy_of(job)) is None:
        return Returned([], [])
    notes, sent = _notes_of(connection, copy)
    if folder is None and sent.get("project"):
        destination = Destination(sent["project"], as_manifest(sent["manifest"]))
    else:
        destination = Destination(os.path.abspath(folder or f"job-{job['sweep'] or job['id']}"))
    try:
        return fetch(connection, copy, destination, notes, job["sweep"] or job["id"], is_last)
    except NotFound as error:
        return Returned([], [str(error)])


def forget(connection: Connection, job: JobView) -> list[str]:
    """For a job that has been purged. It does nothing while its sweep has others. Returns warnings."""
    if (copy := copy_of(job)) is None:
        return []
    word = f"sweep:{job['sweep']}" if job["sweep"] else str(job["id"])
    if any(connection.every_job(calls.job_filter([word]), strict=False)):
        return []
    notes, sent = _notes_of(connection, copy)
    if not sent:
        # A queue that hands jobs over may have others in the same copy, and has yet to fetch from it.
        return [
            f"job {job['id']} was not submitted this way from here, so {shown([job['cwd'] or ''])} stays on the host"
        ]
    warnings = discard(connection, copy)
    shutil.rmtree(notes, ignore_errors=True)
    return warnings


def _notes_of(connection: Connection, copy: str) -> tuple[str, dict[str, Any]]:
    """A host that names another host's copy does not get into that one's project."""
    folder = f"{own_state_folder(connection.environ)}/sent/{copy}"
    sent = read_note(f"{folder}/sent.json")
    return (
        (folder, sent)
        if sent.get("server") == connection.url
        else (f"{folder}-{_digest(connection.url)}", {})
    )


def _place_of(request: JobRequest) -> tuple[str | None, str, list[str]]:
    """Its project, its folder in that, and warnings."""
    current = from_daemon(request["cwd"])
    cwd = os.path.abspath(os.path.join(current, from_daemon(str(request["options"].get("cwd", "")))))
    if (first := existing_folder(cwd)) != cwd and not names_in(cwd):
        raise Refused(f"cwd: there is no folder {cwd}")
    homes = [request["context"]["environ"].get("HOME") or "/", os.path.expanduser("~")]
    project, cwd, warnings = find_project(current, cwd, first, homes, travels=True)
    return project, os.path.relpath(cwd, project) if project else ".", warnings


def _luggage(
    request: JobRequest, project: str, folder: str, state: str, folders: list[str], send: Sequence[str]
) -> Luggage:
    try:
        files = ProjectFiles(project, state, request["context"]["environ"], travels=True)
    except OSError as error:
        raise Refused(f"sending the project: cannot list {error.filename}: {error.strerror}") from None
    manifest, warnings = _manifest_of(project, files, f"{state}/sent/{_digest(project)}.json")
    finder = BypassFinder(project, files, os.path.normpath(os.path.join(project, folder)))
    texts = {
        "the command": [*request["command"], *(request["lines"] or ())[:_LINES_LOOKED_AT]],
        "its script": [request["script"]["text"]] if request["script"] else [],
        "a parameter": [value for value in request["params"].values() if isinstance(value, str)],
        "a variable": [str(word) for word in request["options"].get("env", ())],
    }
    texts = {what: list(map(from_daemon, some)) for what, some in texts.items()}
    named, folders = finder.named_in(chain(*texts.values())), list(map(from_daemon, folders))
    luggage = choosing.of_project(project, manifest, named, folders, list(map(from_daemon, send)))
    return luggage._replace(warnings=[*warnings, *finder.on_a_host(texts), *luggage.warnings])


def _manifest_of(project: str, files: ProjectFiles, note: str) -> tuple[Manifest, list[str]]:
    """With warnings. The `note` has the last one, so that only what has changed is read."""
    last, unreadable = as_manifest(read_note(note)), []
    manifest = choosing.outline_of(project, files)
    for path in [path for path, version in manifest.items() if stat.S_ISREG(version.mode)]:
        try:
            status = os.lstat(live := f"{project}/{path}")
            manifest[path] = (
                last[path] if path in last and last[path].is_current(status) else version_of(live)
            )
        except OSError as error:
            del manifest[path]
            unreadable += [path] * (not isinstance(error, FileNotFoundError))
    if manifest != last:
        with suppress(OSError):
            os.makedirs(os.path.dirname(note), mode=0o700, exist_ok=True)
            write_note(note, manifest)
    return manifest, [f"{some_of(unreadable)} cannot be read, and is not sent"] * bool(unreadable)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
