"""The handlers for jobs that come over REST."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gpuce.api import calls
from gpuce.api.calls import NoParams, RemoteSubmission
from gpuce.api.requests import JobRequest
from gpuce.api.types import Accepted, Preview
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.jobs import JobHandlers
from gpuce.daemon.remote import policy
from gpuce.daemon.remote.files import Uploads, on_disk
from gpuce.daemon.settings import SettingsFollower
from gpuce.model.errors import Refused
from gpuce.system import owners
from gpuce.system.inputs import MissingInput
from gpuce.system.variables import FOR_SCHEDULERS, PASS, passed_on
from gpuce.targets.target import Site


class RemoteSubmissionHandlers:
    def __init__(self, site: Site, settings: SettingsFollower, jobs: JobHandlers) -> None:
        self._settings = settings
        self._site = site
        self._jobs = jobs

    def bindings(self) -> list[Binding]:
        return [
            bind(calls.MAY_SUBMIT, self.may_submit),
            bind(calls.SUBMIT_REMOTE, self.submit),
            bind(calls.PREVIEW_REMOTE, self.preview),
        ]

    async def may_submit(self, caller: Caller, params: NoParams) -> None:
        """The check of the token's scope, which comes before every handler, is all there is to it."""

    async def submit(self, caller: Caller, params: RemoteSubmission) -> Accepted:
        async with self._as_request(caller, params) as request:
            accepted = await self._jobs.submit(caller, request)
        if params["upload"]:
            await on_disk(Uploads(self._site.home, caller.principal).discard, params["upload"])
        return accepted

    async def preview(self, caller: Caller, params: RemoteSubmission) -> Preview:
        async with self._as_request(caller, params) as request:
            return await self._jobs.preview(caller, request)

    @asynccontextmanager
    async def _as_request(self, caller: Caller, job: RemoteSubmission) -> AsyncIterator[JobRequest]:
        """Within it, a missing input is reported without this machine's path."""
        await self._settings.follow(caller.settings)
        # A private queue runs a scheduler's commands in the job's context, and the system's in its own.
        also = () if self._site.home.system else FOR_SCHEDULERS
        environ = owners.login_environment(caller.principal.uid, self._site.environ)
        environ = passed_on({**environ, PASS: self._site.environ.get(PASS, "")}, also)
        uploads = Uploads(self._site.home, caller.principal)
        folder = await on_disk(uploads.for_job, job["upload"])
        try:
            yield policy.request_for(job, folder, environ, self._site.settings)
        except Refused as error:
            if job["upload"]:
                await on_disk(uploads.note_refusal, job["upload"])
            if isinstance(error, MissingInput):
                raise Refused(
                    f"the input {error.name} was not uploaded, or an earlier job took it; "
                    "upload it, and give that upload's id with the job"
                ) from None
            raise
