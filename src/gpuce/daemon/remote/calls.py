"""The service's calls that exist for remote callers, and those that manage their tokens."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec

from gpuce.accounting.periods import parse_period, parse_zone
from gpuce.accounting.report import Report
from gpuce.daemon import inputs
from gpuce.daemon.access import Caller
from gpuce.daemon.remote import files, policy
from gpuce.daemon.remote.tokens import Tokens, uid_of
from gpuce.daemon.service import Service
from gpuce.daemon.site import Targets
from gpuce.model.attempt import Context
from gpuce.model.errors import Forbidden, GpuceError, Refused
from gpuce.model.job import Job
from gpuce.model.remote import RemoteJob
from gpuce.model.states import FINAL
from gpuce.settings import plain
from gpuce.shepherd.sandbox import OUTPUT
from gpuce.store.accounts.records import UsageGroup
from gpuce.system import owners
from gpuce.system.paths import same_file
from gpuce.targets.orders import log_paths
from gpuce.targets.target import Target

T = TypeVar("T")


class Opened(NamedTuple):
    """A reply that is an open file. The server sends the descriptor, and closes it."""

    descriptor: int


class RemoteService(Service):
    def __init__(self, targets: Targets, own_context: Context) -> None:
        super().__init__(targets, own_context)
        self._tokens = Tokens(self._ledger.database)
        self._uploading = asyncio.Lock()

    async def add_token(self, caller: Caller, hashed: str, user: str | None, **facts: Any) -> None:
        uid = caller.principal.uid if user is None else uid_of(user)
        if uid != caller.principal.uid:
            if not self._site.home.system:
                raise Refused("a private queue runs jobs only as you, so its tokens can only be yours")
            caller.must_be_admin("make a token for another user")
            if uid == 0:
                raise Forbidden("only root may make a token for root")
        self._tokens.add(hashed, uid, **facts)

    async def tokens(self, caller: Caller) -> list[dict[str, Any]]:
        return self._tokens.listed(None if caller.admin else caller.principal.uid)

    async def revoke_token(self, caller: Caller, token_id: str) -> None:
        self._tokens.revoke(token_id, None if caller.admin else caller.principal.uid)

    async def serve_limits(self, caller: Caller) -> dict[str, Any]:
        self._targets.follow(caller.settings)
        return {
            name: value for name, value in plain(self._site.settings.serve).items() if name.startswith("max_")
        }

    async def whoami(self, caller: Caller) -> dict[str, Any]:
        settings, owner = self._site.settings, caller.principal
        return {
            "user": owner.user,
            "subject": owner.subject,
            "vo": owner.vo,
            "admin": caller.admin,
            "scopes": sorted(caller.scopes or ()),
            "targets": sorted(settings.serve.allow_targets or {"local", *settings.targets}),
            "default_target": policy.default_target(settings),
        }

    async def may_submit(self, caller: Caller) -> None:
        """Does nothing, but is refused as a submission would be. It lets the service check before it reads."""

    async def submit_remote(self, caller: Caller, job: Any, dry_run: bool, nonce: str) -> dict[str, Any]:
        try:
            remote = msgspec.convert(job, RemoteJob)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise Refused(f"this is not a job: {error}") from None
        self._targets.follow(caller.settings)
        uploads = files.Uploads(self._site.home, caller.principal)
        environ = owners.login_environment(caller.principal.uid, self._site.environ)
        folder = await _on_disk(uploads.for_job, remote.upload)
        sent = policy.submission_for(remote, folder, environ, self._site.settings) | {"nonce": nonce}
        try:
            if dry_run:
                return await self.preview(caller, sent)
            accepted = await self.submit(caller, sent)
        except inputs.Missing as error:
            raise Refused(
                f"the input {error.name} was not uploaded, or an earlier job took it; "
                "upload it, and give that upload's id with the job"
            ) from None
        if remote.upload:
            await _on_disk(uploads.discard, remote.upload)
        return accepted

    async def begin_upload(self, caller: Caller, upload: str, name: str, part: str, size: int) -> Opened:
        if not self._site.room.enough():
            raise GpuceError(self._site.room.complaint)
        uploads = files.Uploads(self._site.home, caller.principal)
        # One at a time, or two could each fit within the limit and together pass it.
        async with self._uploading:
            return Opened(await _on_disk(uploads.begin, upload, name, part, size, self._site.settings.serve))

    async def end_upload(self, caller: Caller, **file: Any) -> None:
        await _on_disk(partial(files.Uploads(self._site.home, caller.principal).end, **file))

    async def open_log(self, caller: Caller, job: str, stream: str) -> Opened | None:
        """None if there is none yet, or if standard error shares the file of standard output."""
        found = self._own(caller, job)
        stdout, stderr = log_paths(found, self._site.home)
        path = stdout if stream == "stdout" else stderr
        with owners.on_behalf_of(found.submission.owner.uid):
            if not await asyncio.to_thread(os.path.exists, path):
                return None
            if stream != "stdout" and await asyncio.to_thread(same_file, stderr, stdout):
                return None
            return Opened(await asyncio.to_thread(files.open_plain, path, self._confine(caller, found)))

    async def outputs(self, caller: Caller, job: str) -> list[dict[str, object]]:
        found = self._ended(caller, job)
        with owners.on_behalf_of(found.submission.owner.uid):
            return await _on_disk(files.list_plain, f"{self._site.home.job_folder(found.id)}/{OUTPUT}")

    async def open_output(self, caller: Caller, job: str, name: str) -> Opened:
        found = self._ended(caller, job)
        own = self._site.home.job_folder(found.id)
        with owners.on_behalf_of(found.submission.owner.uid):
            return Opened(
                await asyncio.to_thread(files.open_plain, files.output_path(f"{own}/{OUTPUT}", name), own)
            )

    async def usage_report(
        self, caller: Caller, by: list[str], timezone: str | None, **period: Any
    ) -> dict[str, Any]:
        """What `usage` lets this caller see, summed. A subject sees its account's use only for its own VO."""
        owner, zone = caller.principal, parse_zone(timezone)
        units = [name for name in by if name not in UsageGroup._fields]
        if units not in ([], ["month"], ["day"]):
            raise Refused(f"by: choose from {', '.join(UsageGroup._fields)}, and one of month and day")
        unit: Any = units[0] if units else None
        span = parse_period(period.get("since"), period.get("until"), period.get("month"), zone)
        parts, left_out = await self.usage(caller, list(span), unit, timezone)
        parts = [part for part in parts if owner.subject is None or UsageGroup(*part[0][:-1]).vo == owner.vo]
        report = Report(span, unit, zone, parts, left_out)
        return {"by": by, "rows": report.rows(by), "total": report.total(), "warnings": left_out}

    async def site_facts(self, caller: Caller) -> dict[str, Any]:
        pretending = {"quality_level": "development"} if self._site.home.pretend else {}
        return plain(self._site.settings.site) | pretending

    async def targets(self, caller: Caller, names: list[str]) -> list[dict[str, Any]]:
        if caller.scopes is not None:
            site = self._site.settings
            names = [policy.allowed_target(name, site) for name in names or site.serve.allow_targets]
        return await super().targets(caller, names)

    def _target(self, caller: Caller, name: str | None) -> Target:
        remote = caller.scopes is not None
        return super()._target(caller, policy.allowed_target(name, self._site.settings) if remote else name)

    def _own(self, caller: Caller, word: str) -> Job:
        job = self._one(caller, word)
        if not (caller.admin or caller.owns(job)):
            raise Forbidden(f"job {job.id} is another user's")
        return job

    def _ended(self, caller: Caller, word: str) -> Job:
        job = self._own(caller, word)
        if job.spec.sandbox is None or job.state not in FINAL:
            raise Refused(
                f"job {job.id} " + ("has no sandbox" if job.spec.sandbox is None else f"is still {job.state}")
            )
        return job

    def _confine(self, caller: Caller, job: Job) -> str | None:
        """Subjects may share an account, so for them the account's rights are not enough."""
        return None if caller.principal.subject is None else self._site.home.job_folder(job.id)


async def _on_disk(work: Callable[..., T], *arguments: Any) -> T:
    try:
        return await asyncio.to_thread(work, *arguments)
    except OSError as error:
        raise GpuceError(f"cannot use the sandbox's files: {error.strerror}") from None
