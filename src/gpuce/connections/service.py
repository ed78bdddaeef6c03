"""A site's REST service as a host. It answers the agent's rows itself, in terms of what a service has."""

from __future__ import annotations

import hashlib
import os
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

from gpuce.api import agent, calls, copies
from gpuce.api.agent import HostSetup, TravellingJob
from gpuce.api.calls import Call, Given, Params, Result, TargetParams
from gpuce.api.copies import CopyOrder, MissingContents, OneCopy, WrittenPage
from gpuce.api.requests import RemoteJob, SandboxRequest
from gpuce.api.types import Accepted, CallerView, FindingView, Preview
from gpuce.connections.answers import checked_result, plain
from gpuce.connections.credentials import find_token
from gpuce.connections.rest import RestConnection
from gpuce.connections.servicecopies import KeptCopy
from gpuce.connections.sitetoken import SiteToken
from gpuce.connections.travel.places import own_state_folder
from gpuce.model.attempt import PACKED_PROJECT
from gpuce.model.errors import GpuceError, NotFound, Refused, TooLarge, Unauthorized, Unreachable
from gpuce.model.payloads import PAYLOAD
from gpuce.model.units import format_size

# Without one of these, a job could be neither followed nor stopped.
_SCOPES = "compute.read", "compute.create", "compute.cancel"


class ServiceConnection(RestConnection):
    def __init__(
        self,
        address: str,
        environ: Mapping[str, str],
        timeout: float,
        setup: HostSetup | None = None,
        name: str | None = None,
        token_file: str | None = None,
    ) -> None:
        if "://" not in address:
            raise Refused("a host's server is ssh://DESTINATION or https://HOST[:PORT]")
        super().__init__(address, environ, None, timeout)
        self._session.is_patient = False
        self.token = SiteToken(self.url, environ, token_file)
        self._session.token, self._trusted = self.token.read, self.environ
        self._setup, self._name, self._timeout = setup, name or self.url, timeout
        self._renewal = f"; to give it one, set BEARER_TOKEN and run `gpuce host login {name}`" * bool(
            name and not token_file
        )
        self._copies = f"{own_state_folder(environ)}/sent/{_digest(self._name)}"
        self._gathering = threading.Lock()
        # A parcel names no copy. It is for the one that its thread has last asked for.
        self._making = threading.local()
        self._own_rows: dict[str, Callable[[Any], object]] = {
            agent.PREVIEW_THERE.name: self._preview_there,
            agent.SUBMIT_THERE.name: self._submit_there,
            calls.DOCTOR.name: self._doctor,
            copies.MAKE_COPY.name: self._make_copy,
            copies.STORE_CONTENTS.name: lambda parcel: self._making.copy.store(parcel),
            copies.LIST_WRITTEN.name: self._written,
            copies.READ_WRITTEN.name: lambda params: self._copy(params).read(params["pieces"]),
            copies.DISCARD_COPY.name: lambda params: self._copy(params).discard(),
        }

    def call(self, call: Call[Params, Result], params: Given[Params]) -> Result:
        if (environ := self.environ) is not self._trusted:
            self._session.trust(environ)
            self._trusted = environ
        if answer := self._own_rows.get(call.name):
            return cast(Result, answer(params))
        with self._troubles():
            return checked_result(call, super().call(call, params), self.url)

    def log_in(self) -> None:
        """Gives it the token that --server would use, which is kept only if the site takes it."""
        token = find_token(self.environ)
        with RestConnection(self.url, self.environ, token, self._timeout) as trial:
            try:
                trial.call(calls.WHOAMI, {})
            except GpuceError as error:
                raise Unreachable(f"cannot log in to {self._name}: {plain(str(error))}") from None
        self.token.keep(token)

    def copy_output(self, job: int, name: str, file: BinaryIO) -> None:
        with self._troubles():
            super().copy_output(job, name, file)

    def _preview_there(self, job: TravellingJob) -> Preview:
        self._check_service()
        with self._troubles():
            reply = self.post_job(_remote_job(job, None), job["commit"], dry_run=True)
            return checked_result(agent.PREVIEW_THERE, reply, self.url)

    def _submit_there(self, job: TravellingJob) -> Accepted:
        room, upload = self._check_service()["max_sandbox"], None
        if job["copy"] is not None:
            copy, key = self._copy({"copy": job["copy"]}), str(job["options"].get("key", job["nonce"]))
            self._upload_copy(copy, upload := _digest(key), job["sandbox"] is None, room)
            copy.note_batch(key, [one["id"] for one in job["batch"]["jobs"]] if job["batch"] else [])
        with self._troubles():
            try:
                reply = self.post_job(_remote_job(job, upload), job["commit"], dry_run=False)
            except TooLarge as error:
                remedy = "; a lower max_queued in the host's settings makes smaller requests"
                raise TooLarge(str(error) + remedy * ("a request's body" in str(error))) from None
            return checked_result(agent.SUBMIT_THERE, reply, self.url)

    def _upload_copy(self, copy: KeptCopy, upload: str, is_project: bool, room: int) -> None:
        """A project goes in one request. A sandbox's own inputs go as they are."""
        manifest = copy.manifest()
        if is_project:
            with tempfile.TemporaryFile(dir=self._copies) as archive:
                copy.pack(archive)
                _check_size("the project, packed,", archive.tell(), room)
                with self._troubles():
                    self.put_input(upload, PACKED_PROJECT, archive, executable=False)
            manifest = {name: version for name, version in manifest.items() if name == PAYLOAD}
        _check_size("the input sandbox", sum(version.size for version in manifest.values()), room)
        for name, version in manifest.items():
            with copy.open(version.content) as file, self._troubles():
                self.put_input(upload, name, file, bool(version.mode & stat.S_IXUSR))

    def _make_copy(self, order: CopyOrder) -> MissingContents:
        self._making.copy = copy = self._copy(order)
        return copy.make(order)

    def _written(self, params: OneCopy) -> WrittenPage:
        with self._gathering:
            return self._copy(params).written(self)

    def _doctor(self, params: TargetParams) -> list[FindingView]:
        """A site examines itself only for its own users, so this is about what a token gets there."""
        caller = self._check_service()
        target, offered = params["target"] or caller["default_target"], caller["targets"]
        findings: list[FindingView] = [
            {
                "check": "token",
                "status": "ok",
                "detail": plain(f"it stands for {caller['subject'] or caller['user']}"),
            },
            {
                "check": "target",
                "status": "ok" if target in offered else "fault",
                "detail": plain(f"jobs go to {target}, and the site offers {', '.join(offered)}"),
            },
        ]
        if "compute.modify" not in caller["scopes"]:
            lack = "without compute.modify, jobs there cannot be held or updated"
            findings.append({"check": "scopes", "status": "warning", "detail": lack})
        return findings

    def _check_service(self) -> CallerView:
        """That jobs which it is given can be followed, before it is given any."""
        for setting in (name for name, value in (self._setup or {}).items() if value):
            raise Refused(
                f"a site's service runs each job in a sandbox, so the host's setting `{setting}` cannot work; "
                "remove it, and use --image or a script in the project"
            )
        caller = self.call(calls.WHOAMI, {})
        if lacking := [scope for scope in _SCOPES if scope not in caller["scopes"]]:
            raise Unreachable(f"the token for {self._name} lacks the scope {', '.join(lacking)}")
        try:
            self.call(calls.FOLLOW, {"keys": [], "jobs": [], "cursor": None, "timeout": 0})
        except NotFound:
            raise Refused(
                f"the gpuce at {self.url} is too old to be a target; ask the site to upgrade it, or use "
                f"`gpuce --server {self.url}`"
            ) from None
        return caller

    def _copy(self, params: OneCopy) -> KeptCopy:
        return KeptCopy(self._copies, params["copy"])

    @contextmanager
    def _troubles(self) -> Iterator[None]:
        """A bad token says nothing about a job, so it is no refusal."""
        try:
            yield
        except GpuceError as error:
            is_the_token, words = isinstance(error, Unauthorized), plain(str(error))
            if isinstance(error, Refused) and not is_the_token:
                raise type(error)(words) from None
            raise Unreachable(
                f"{self._name} is out of reach: {words}{self._renewal * is_the_token}"
            ) from None


def _remote_job(job: TravellingJob, upload: str | None) -> RemoteJob:
    sandbox: SandboxRequest = job["sandbox"] or {
        "inputs": [(PACKED_PROJECT, PACKED_PROJECT)] if upload else [],
        "project": job["folder"],
    }
    return {
        "command": job["command"],
        "options": {"key": job["nonce"], **job["options"]},
        "params": job["params"],
        "table": job["table"],
        "commands": job["lines"],
        "file_variables": job["variables"],
        "sandbox": sandbox,
        "script": job["script"],
        "batch": job["batch"],
        "upload": upload,
        "vo": job["vo"],
    }


def _check_size(what: str, size: int, room: int) -> None:
    if size > room:
        raise TooLarge(f"{what} is {format_size(size)}, and the site takes up to {format_size(room)}")


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
