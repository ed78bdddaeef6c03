"""The connection to a REST service. A call's row says which request stands for it."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Mapping
from contextlib import closing
from http import HTTPStatus
from typing import Any, BinaryIO, cast
from urllib.parse import quote

from gpuce.api import calls
from gpuce.api.calls import URL_NAMES, Call, Given, JobFilter, Params, Result, Stream
from gpuce.api.parameters import parameters_of
from gpuce.api.requests import JobRequest, RemoteJob
from gpuce.api.types import Accepted, JobView, Preview
from gpuce.connections.base import Connection
from gpuce.connections.credentials import find_token
from gpuce.connections.delays import waiting_for
from gpuce.connections.http import HttpSession
from gpuce.connections.remotejob import local_inputs, remote_job, upload_id
from gpuce.model.errors import NotFound, Refused

_PIECE = 1 << 20


class RestConnection(Connection):
    url: str
    # Each request takes long, and counts towards the service's rate limit.
    page_size = calls.PAGE_SIZE

    def __init__(self, address: str, environ: Mapping[str, str], token: str | None, timeout: float) -> None:
        self.environ = dict(environ)
        self._session = HttpSession(address, self.environ, lambda: find_token(self.environ, token), timeout)
        self._uploaded: set[str] = set()
        self.url = self._session.url

    def call(self, call: Call[Params, Result], params: Given[Params]) -> Result:
        if call.name in (calls.SUBMIT.name, calls.PREVIEW.name):
            return cast(Result, self._submit(cast(JobRequest, params), call.name == calls.PREVIEW.name))
        if call.route is None:
            raise Refused(f"`{call.name}` works only on the server's own machine")
        path, arguments = call.route.path, cast(Mapping[str, Any], params)
        given = _without_defaults(call.params, arguments)
        for name in arguments:
            if (place := f"{{{URL_NAMES.get(name, name)}}}") in path:
                value = str(given.pop(name))
                path = path.replace(place, _job_id(value) if name == "job" else quote(value, safe=""))
        query, body = {URL_NAMES.get(name, name): value for name, value in given.items()}, None
        if call.route.method == "POST":
            chooses_jobs = JobFilter.__required_keys__ <= arguments.keys()
            query, body = {}, {**given, "all": True} if chooses_jobs else given
        once = not call.is_repeatable(cast(Params, params))
        with waiting_for(f"{self.url} to answer", waits := arguments.get("timeout", 0)):
            try:
                return cast(
                    Result, self._session.json(call.route.method, path, query, body, once, waits=waits)
                )
            except NotFound as error:
                if str(error) != HTTPStatus.NOT_FOUND.phrase:
                    raise
                raise NotFound(
                    f"that needs a newer gpuce at {self.url}, which has no {call.route.path}"
                ) from None

    def glue(self, site: str, target: str) -> dict[str, list[dict[str, Any]]]:
        query = {"site": site, "on": target, "format": "json"}
        return cast(dict[str, list[dict[str, Any]]], self._session.json("GET", "/glue", query))

    def close(self) -> None:
        self._session.close()

    def send_inputs(self, request: JobRequest) -> None:
        if (upload := upload_id(request)) not in self._uploaded:
            self._upload(upload, request, empty=False)
            self._uploaded.add(upload)

    def copy_log(
        self, job: JobView, stream: Stream, offset: int, sink: BinaryIO, end: int | None = None
    ) -> int:
        def copy() -> None:
            nonlocal offset
            # The last byte is asked for again. If it is gone, the job has begun the file anew.
            known = int(offset > 0 and end is None)
            path = f"/jobs/{job['id']}/logs/{stream}"
            with closing(self._session.send("GET", path, {"offset": offset - known})) as response:
                if offset < 0:
                    offset = int(response.headers.get("gpuce-offset", 0))
                for piece in response.iter_bytes():
                    wanted = piece[known:] if end is None else piece[: max(end - offset, 0)]
                    sink.write(wanted)
                    offset, known = offset + len(wanted), 0
                    if end is not None and offset >= end:
                        break
            if known:
                offset = 0
                copy()

        self._session.retrying(copy)
        return offset

    def copy_output(self, job: int, name: str, file: BinaryIO) -> None:
        def copy() -> None:
            file.seek(0)
            file.truncate()
            path = f"/jobs/{job}/output/{quote(name)}"
            with closing(self._session.send("GET", path, {})) as response:
                file.writelines(response.iter_bytes())

        self._session.retrying(copy)

    def put_input(
        self, upload: str, name: str, file: BinaryIO, executable: bool, empty: bool = False
    ) -> None:
        """A dry run needs only the files' names, so it sends them `empty`."""
        route, size = f"/uploads/{upload}/{quote(name)}", 0 if empty else os.fstat(file.fileno()).st_size

        def put() -> None:
            # No more than was announced, even if the file grows meanwhile.
            pieces = (os.pread(file.fileno(), min(_PIECE, size - at), at) for at in range(0, size, _PIECE))
            query, headers = {"executable": executable}, {"Content-Length": str(size)}
            self._session.send("PUT", route, query, pieces, headers).read()

        self._session.retrying(put)

    def post_job(self, job: RemoteJob, commit: str | None, dry_run: bool) -> object:
        # A service that does not know a header passes over it, and would refuse such a parameter.
        headers = {"Gpuce-Commit": commit} if commit else {}
        body = _without_defaults(RemoteJob, job)
        return self._session.json("POST", "/jobs", {"dry_run": dry_run}, body, headers=headers)

    def _submit(self, request: JobRequest, dry_run: bool) -> Accepted | Preview:
        upload = "dry-run" if dry_run else upload_id(request)
        job = remote_job(request, upload)
        if dry_run:
            self._upload(upload, request, empty=True)
        else:
            self.send_inputs(request)
        answer = cast(Accepted | Preview, self.post_job(job, request["commit"], dry_run))
        answer["warnings"] = request["warnings"] + answer["warnings"]
        return answer

    def _upload(self, upload: str, request: JobRequest, empty: bool) -> None:
        if inputs := local_inputs(request):
            self.call(calls.WHOAMI, {})  # A bad token is better found before a large file is on its way.
        for name, path in inputs.items():
            with open(path, "rb") as file:
                self.put_input(
                    upload, name, file, bool(os.fstat(file.fileno()).st_mode & stat.S_IXUSR), empty
                )


def _without_defaults(params: type, arguments: Mapping[str, object]) -> dict[str, object]:
    """A service of an earlier release then meets no parameter that is new to it, unless that one is in use."""
    return {
        name: arguments[name]
        for name, (_, declared) in parameters_of(params).items()
        if declared.rest and arguments[name] != declared.default_value()
    }


def _job_id(word: str) -> str:
    if not re.fullmatch(r"[0-9]{1,18}", word.strip()):
        raise Refused(f"{word[:60]!r} is not one job's id")
    return str(int(word))
