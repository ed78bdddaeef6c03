"""From a job that has travelled to a request for this host's daemon, as `gpuce submit` would make it in the copy."""

from __future__ import annotations

import hashlib
import os
import threading
import time
from contextlib import suppress
from itertools import islice
from math import inf

from gpuce.agent.copies import REQUESTS, Copies
from gpuce.agent.dispatch import Agent
from gpuce.agent.setup import after_setup
from gpuce.api import calls
from gpuce.api.agent import TravellingJob
from gpuce.api.requests import JobRequest
from gpuce.api.types import Accepted, Preview
from gpuce.formats import sweep
from gpuce.formats.options import canonical
from gpuce.formats.table import as_table
from gpuce.model.errors import NoProgram, Refused
from gpuce.model.payloads import PAYLOAD
from gpuce.model.placeholders import expand_folder, names_in
from gpuce.model.sandbox import scheme_of
from gpuce.submitting import submission
from gpuce.submitting.scripts import FOR_SBATCH
from gpuce.system import disk
from gpuce.workspace.layout import is_within
from gpuce.workspace.manifest import read_note, write_note

# A check is followed by its submission, and `conda activate` takes seconds.
_SETUP_LASTS_SECONDS = 60
_MOST_FOLDERS_MADE = 10_000
_WHAT_A_HOST_LACKS = (
    "environments and what git ignores are not sent; in the host's settings, `setup` can activate an environment "
    "there, and `folders` can put one in the project"
)


class FarSubmitter:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._setting_up = threading.Lock()
        self._environ: dict[str, str] = {}
        self._set_up_at = -inf

    def preview(self, job: TravellingJob, copies: Copies) -> Preview:
        if job["copy"] is None:
            copies.folder_links()
        top = None if job["copy"] is None else copies.find(job["copy"]).copy
        return self._agent.call(calls.PREVIEW, _request(job, top, self.variables()))

    def submit(self, job: TravellingJob, copies: Copies) -> Accepted:
        if job["copy"] is None:
            return self._agent.call(calls.SUBMIT, _request(job, os.path.expanduser("~"), self.variables()))
        workspace, key = copies.find(job["copy"]), str(job["options"].get("key", job["nonce"]))
        note = workspace.note(f"{REQUESTS}/{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}")
        # Only the daemon knows whether it took the first try, so no setup line may refuse a repeat in its place.
        if is_first := not (environ := read_note(note)):
            write_note(note, environ := self.variables())
            disk.sync_folder(os.path.dirname(note))
        try:
            accepted = self._agent.call(calls.SUBMIT, _request(job, workspace.copy, environ))
        except Refused as error:
            if is_first:
                _remove(note)
            if isinstance(error, NoProgram):
                raise NoProgram(f"{error} ({_WHAT_A_HOST_LACKS})") from None
            raise
        if job["sandbox"] is not None and job["batch"] is None:
            _remove(note)  # The daemon has the inputs now, and nobody else would delete the copy.
            _remove(workspace.own(PAYLOAD))
        return accepted

    def variables(self) -> dict[str, str]:
        """Those of the login and the setup lines."""
        with self._setting_up:
            if time.monotonic() - self._set_up_at > _SETUP_LASTS_SECONDS:
                self._environ = after_setup(self._agent.setup["setup"], self._agent.environ)
                self._set_up_at = time.monotonic()
            return self._environ


def _request(job: TravellingJob, top: str | None, environ: dict[str, str]) -> JobRequest:
    """`top` is None if its files are not here."""
    options = canonical(job["options"], "job")
    # The copy is private already, whatever this host's defaults say.
    options["snapshot"] = False
    if top is not None and "payload" in options:
        options["payload"] = f"{top}/{PAYLOAD}"
    # A parameter counts only in the option, and a script's own --chdir only without it.
    parts = os.path.normpath(job["folder"]).split("/")
    fixed = next((place for place, part in enumerate(parts) if names_in(part)), len(parts))
    if parts[fixed:]:
        options["cwd"] = "/".join(parts[fixed:])
    request = submission(
        environ,
        command=job["command"],
        options=options,
        params=job["params"],
        table=job["table"],
        lines=job["lines"],
        identity={"subject": None, "vo": job["vo"]},
        foreground=job["foreground"],
    )
    request["cwd"] = os.path.normpath(os.path.join(top or os.path.expanduser("~"), *parts[:fixed]))
    request["commit"], request["nonce"] = job["commit"], job["nonce"]
    request["file_variables"], request["sandbox"] = job["variables"], job["sandbox"]
    request["batch"], request["unseen"] = job["batch"], top is None
    if run_input := job["run_input"]:
        request["context"]["run_input"] = run_input
    if script := job["script"]:
        variables = {name: value for name, value in environ.items() if name.startswith(FOR_SBATCH)}
        request["script"] = {**script, "variables": variables, "one_job": False}
    if top is not None and (sandbox := job["sandbox"]) is not None:
        # It must not need the copy later, as for a retry.
        inputs = [
            (name, one if scheme_of(one) else f"{top}/{one}") for name, one in sandbox.get("inputs", ())
        ]
        request["cwd"], request["sandbox"] = os.path.expanduser("~"), {**sandbox, "inputs": inputs}
    elif top is not None:
        _make_folders(job, top)
    return request


def _make_folders(job: TravellingJob, top: str) -> None:
    """Those in which its jobs run may be ignored by git, and so have not come."""
    if not names_in(job["folder"]):
        each: list[dict[str, str]] = [{}]
    elif job["batch"]:
        each = [one["params"] for one in job["batch"]["jobs"]]
    else:
        table = None if job["table"] is None else as_table(job["table"])
        each = list(
            islice(sweep.combinations(sweep.parse_parameters(job["params"]), table), _MOST_FOLDERS_MADE)
        )
    for folder in {os.path.normpath(expand_folder(os.path.join(top, job["folder"]), one)) for one in each}:
        if not is_within(folder, top):
            raise Refused(f"a job would run in {folder}, which is outside the copy of its project")
        with suppress(OSError):  # The daemon says that it is not there.
            os.makedirs(folder, exist_ok=True)


def _remove(note: str) -> None:
    """A copy that has no such note is cleared away in time."""
    with suppress(OSError):
        os.unlink(note)
