"""The handlers for logs, output files and uploads. Each file is opened as its owner, and handed over open."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import BinaryIO

from gpuce.api import calls
from gpuce.api.calls import BeginUploadParams, EndUploadParams, LogParams, OneJob, OneUpload, OutputParams
from gpuce.api.types import SandboxFile
from gpuce.connections.logs import log_file
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.remote import files
from gpuce.model.errors import Forbidden, GpuceError, Refused
from gpuce.model.job import StoredJob
from gpuce.model.payloads import REPLY
from gpuce.model.states import FINAL
from gpuce.shepherd.sandbox import OUTPUT
from gpuce.system import owners, ownertasks
from gpuce.targets.orders import log_paths
from gpuce.targets.payloads import reply_file
from gpuce.targets.target import Site


class SandboxHandlers:
    def __init__(self, site: Site, find_job: Callable[[Caller, str], Awaitable[StoredJob]]) -> None:
        self._site = site
        self._find_job = find_job
        self._uploading = asyncio.Lock()

    def bindings(self) -> list[Binding]:
        return [
            bind(calls.BEGIN_UPLOAD, self.begin_upload),
            bind(calls.END_UPLOAD, self.end_upload),
            bind(calls.DISCARD_UPLOAD, self.discard_upload),
            bind(calls.OPEN_LOG, self.open_log),
            bind(calls.OUTPUTS, self.outputs),
            bind(calls.OPEN_OUTPUT, self.open_output),
        ]

    async def begin_upload(self, caller: Caller, params: BeginUploadParams) -> BinaryIO:
        if not self._site.reserve.enough():
            raise GpuceError(self._site.reserve.complaint)
        uploads = files.Uploads(self._site.home, caller.principal)
        # One at a time, or two could each fit within the limit and together pass it.
        async with self._uploading:
            return await files.on_disk(uploads.begin, params, self._site.settings.serve)

    async def end_upload(self, caller: Caller, params: EndUploadParams) -> None:
        await files.on_disk(files.Uploads(self._site.home, caller.principal).end, params)

    async def discard_upload(self, caller: Caller, params: OneUpload) -> None:
        await files.on_disk(files.Uploads(self._site.home, caller.principal).discard, params["upload"])

    async def open_log(self, caller: Caller, params: LogParams) -> BinaryIO | None:
        job = await self._own(caller, params["job"])
        stdout, stderr = log_paths(job, self._site.home)
        # Subjects may share an account, so for them the account's rights are not enough.
        within = None if caller.principal.subject is None else self._site.home.job_folder(job.id)
        async with _as_owner(caller, job):
            path = await asyncio.to_thread(log_file, params["stream"], stdout, stderr)
            return None if path is None else await asyncio.to_thread(files.open_plain, path, within)

    async def outputs(self, caller: Caller, params: OneJob) -> list[SandboxFile]:
        job = await self._ended(caller, params["job"])
        async with _as_owner(caller, job):
            return await files.on_disk(files.list_plain, f"{self._site.home.job_folder(job.id)}/{OUTPUT}")

    async def open_output(self, caller: Caller, params: OutputParams) -> BinaryIO:
        if params["name"] == REPLY:
            return await self._open_reply(caller, await self._own(caller, params["job"]))
        job = await self._ended(caller, params["job"])
        folder = self._site.home.job_folder(job.id)
        path = files.output_path(f"{folder}/{OUTPUT}", params["name"])
        async with _as_owner(caller, job):
            return await asyncio.to_thread(files.open_plain, path, folder)

    async def _open_reply(self, caller: Caller, job: StoredJob) -> BinaryIO:
        if not job.spec.payload or job.state not in FINAL:
            raise Refused(
                f"job {job.id} " + (f"is still {job.state}" if job.spec.payload else "has no payload")
            )
        path = reply_file(job, self._site.home)
        async with _as_owner(caller, job):
            return await asyncio.to_thread(files.open_plain, path, os.path.dirname(path))

    async def _own(self, caller: Caller, word: str) -> StoredJob:
        job = await self._find_job(caller, word)
        if not caller.may_see(job):
            raise Forbidden(f"job {job.id} is another user's")
        return job

    async def _ended(self, caller: Caller, word: str) -> StoredJob:
        job = await self._own(caller, word)
        if job.spec.sandbox is None or job.state not in FINAL:
            raise Refused(
                f"job {job.id} " + ("has no sandbox" if job.spec.sandbox is None else f"is still {job.state}")
            )
        return job


@asynccontextmanager
async def _as_owner(caller: Caller, job: StoredJob) -> AsyncIterator[None]:
    """Only their owner waits for files that hang."""
    uid = job.submission.owner.uid
    try:
        async with asyncio.timeout(None if caller.owns(job) else ownertasks.PATIENCE_SECONDS):
            with owners.on_behalf_of(uid):
                yield
    except TimeoutError:
        raise GpuceError(ownertasks.hung_files(uid)) from None
