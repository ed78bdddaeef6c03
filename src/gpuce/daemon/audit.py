"""What goes into the audit log, and the call that reads it."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gpuce.accounting.periods import ALWAYS
from gpuce.api import calls
from gpuce.api.calls import Call
from gpuce.api.identity import AuditEntry, AuditParams
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.remote.tokens import ID_LENGTH
from gpuce.daemon.views import timestamp
from gpuce.home import Home
from gpuce.model.errors import Forbidden, GpuceError, Refused, Unauthorized
from gpuce.model.tokens import digest
from gpuce.model.users import user_name
from gpuce.store import audit
from gpuce.system import owners
from gpuce.system.reserve import DiskReserve

log = logging.getLogger(__name__)

# These change nothing, although their scopes do not say so.
_LOOKING = (
    *(calls.MAY_SUBMIT, calls.PREVIEW, calls.PREVIEW_REMOTE, calls.BEGIN_UPLOAD, calls.DISCARD_UPLOAD),
    *(calls.DOCTOR, calls.SERVE_LIMITS, calls.TOKENS, calls.LEASES, calls.BANS, calls.AUDIT, calls.ENTRANCE),
)
_ON_JOBS = (
    calls.SUBMIT,
    calls.SUBMIT_REMOTE,
    calls.END_UPLOAD,
    calls.CONTROL,
    calls.CONTROL_JOB,
    calls.GIVE_BACK,
)
_WITH_A_JOB = calls.SUBMIT, calls.SUBMIT_REMOTE, calls.PREVIEW, calls.PREVIEW_REMOTE
_OPENING = calls.OPEN_LOG, calls.OPEN_OUTPUT
# The parameters and results that are kept. A command or a variable may hold a secret.
_DETAILS = (
    *("id", "count", "target", "job", "ids", "states", "changed", "name", "search", "stream", "upload"),
    *("user", "scopes", "seconds", "who", "account", "what", "reason"),
)
_MAX_CHARACTERS = 300
_REPEAT_SECONDS = 3600
_MOST_REMEMBERED = 100_000
_FREEING = "cancel", "purge", "ban"
_SPARE_BYTES_EACH = 16 << 10


@dataclass
class Visit:
    """One call, and as much as has been found out about who makes it."""

    peer_uid: int
    peer_pid: int
    uid: int | None = None
    subject: str | None = None
    token: str | None = None
    address: str | None = None
    call: Call[Any, Any] | None = None
    params: Mapping[str, Any] | None = None


class AuditLog:
    """On a full disk, entries go into a spare file, and a call that there is no room to record is refused."""

    def __init__(self, home: Home, reserve: DiskReserve) -> None:
        self._folder, self._system, self._reserve = f"{home.local}/audit", home.system, reserve
        self._writer = ThreadPoolExecutor(1, "audit")
        self._read_at: dict[int, float] = {}
        self._spare = audit.Spare(self._folder)
        # The bytes that the spare file has taken in place of each other file, since it was last refilled.
        self._spared = Counter[tuple[str, audit.Kind]]()
        if home.system:
            self._writer.submit(self._refill, True)

    def bindings(self) -> list[Binding]:
        return [bind(calls.AUDIT, self.entries)]

    async def make_room(self, visit: Visit, caller: Caller) -> None:
        """For before a call is carried out. Nothing keeps an administrator from what frees a disk."""
        if not self._is_kept(visit, kind := _kind(visit)) or self._spare.room >= audit.SPARE_BYTES:
            return
        await asyncio.wrap_future(self._writer.submit(self._refill, self._reserve.enough()))
        if not (self._has_room(_file_of(visit), kind) or (caller.admin and _action(visit) in _FREEING)):
            raise GpuceError(f"the audit log has no room to record that, since {self._reserve.complaint}")

    async def record(self, visit: Visit, result: object = None, refusal: GpuceError | None = None) -> None:
        kind = "refusals" if refusal else _kind(visit)
        if not self._is_kept(visit, kind):
            return
        params = visit.params or {}
        action = _action(visit)
        details = _details({**params, **(result if isinstance(result, dict) else {})})
        if kind == "reads":
            action, details = (action, details) if visit.call in _OPENING else ("read", {})
            if self._is_repeat(hash((visit.subject, visit.token, visit.address, action, *details.values()))):
                return
        entry: AuditEntry = {
            "at": timestamp(time.time()),
            "user": None if visit.uid is None else user_name(visit.uid),
            "subject": visit.subject,
            "token": visit.token and visit.token[:_MAX_CHARACTERS],
            "address": visit.address and visit.address[:60],
            "peer_user": user_name(visit.peer_uid),
            "peer_pid": visit.peer_pid,
            "action": action,
            "details": details,
            "refused": None if refusal is None else _reason(visit, refusal),
        }
        await asyncio.wrap_future(self._writer.submit(self._write, _file_of(visit), kind, entry))

    def _is_kept(self, visit: Visit, kind: audit.Kind) -> bool:
        """Of a private queue's owner nothing is kept, and of a local user's reading only what is refused."""
        return visit.token is not None or (self._system and kind != "reads")

    def _has_room(self, file: str, kind: audit.Kind) -> bool:
        """Half of the spare file is kept for administrators, and nobody gets much of the rest."""
        return self._spare.room > audit.SPARE_BYTES // 2 and self._spared[file, kind] < _SPARE_BYTES_EACH

    def _refill(self, may_grow: bool) -> None:
        """In the writer's thread."""
        if may_grow or not self._spared:
            self._spare.refill(may_grow)
        if self._spare.room >= audit.SPARE_BYTES:
            self._spared.clear()

    def _write(self, file: str, kind: audit.Kind, entry: AuditEntry) -> None:
        """In the writer's thread."""
        with suppress(OSError):
            audit.append(self._folder, file, kind, entry)
            return
        # Nothing has happened, and a flood of these must not use up the room.
        if kind == "refusals" and not self._has_room(file, kind):
            return
        self._spared[file, kind] += len(line := audit.line_of(entry))
        try:
            self._spare.add(line)
        except OSError as error:
            log.error("the audit log cannot take this entry (%s): %s", error.strerror, line.decode().strip())

    def _is_repeat(self, reading: int) -> bool:
        now = time.monotonic()
        if reading in self._read_at and now - self._read_at[reading] < _REPEAT_SECONDS:
            return True
        if len(self._read_at) >= _MOST_REMEMBERED:
            self._read_at.clear()
        self._read_at[reading] = now
        return False

    async def entries(self, caller: Caller, params: AuditParams) -> list[AuditEntry]:
        caller.must_be_admin("read the audit log")
        user, subject, token = params["user"], params["subject"], params["token"]
        since = "" if params["since"] is None else timestamp(params["since"])
        until = None if params["until"] is None else timestamp(params["until"])

        def wanted(entry: AuditEntry) -> bool:
            return (
                user in (None, entry["user"])
                and subject in (None, entry["subject"])
                and (token is None or (entry["token"] or "").startswith(token))
                and (entry["refused"] is not None or not params["refused"])
                and (until is None or entry["at"] < until)
            )

        text = token or subject or user or ""
        with owners.on_behalf_of(os.geteuid()):
            return await asyncio.to_thread(audit.latest, self._folder, params["limit"], since, text, wanted)


def _action(visit: Visit) -> str:
    """The call's name, unless users know it by another."""
    if visit.call is None:
        return "unknown"
    if visit.call in (calls.RECENT, calls.JOBS, calls.LISTING):
        return "ls"
    if visit.call is calls.DRAIN and visit.params and visit.params["reason"] is None:
        return "undrain"
    return (visit.params or {}).get("verb") or visit.call.name.removesuffix("_remote")


def _kind(visit: Visit) -> audit.Kind:
    assert visit.call is not None
    if visit.call in _LOOKING or visit.call.scope(visit.params) in ("compute.read", "any"):
        return "reads"
    return "jobs" if visit.call in _ON_JOBS else "site"


def _reason(visit: Visit, refusal: GpuceError) -> str:
    """A complaint about a job may quote its command or its variables. One about its sender does not."""
    is_of_job = isinstance(refusal, Refused) and not isinstance(refusal, Forbidden | Unauthorized)
    if is_of_job and (visit.call in _WITH_A_JOB or (visit.params or {}).get("options")):
        return "the job is not valid, or is past a limit"
    return str(refusal)[:_MAX_CHARACTERS]


def _details(values: Mapping[str, Any]) -> dict[str, str]:
    details = {}
    for name in _DETAILS:
        if (value := values.get(name)) not in (None, "", []):
            words = value[:_MAX_CHARACTERS] if isinstance(value, list) else [value]
            details[name] = ",".join(str(word)[:_MAX_CHARACTERS] for word in words)[:_MAX_CHARACTERS]
    if "verb" in values and (options := values.get("options")):
        details["options"] = ",".join(options)[:_MAX_CHARACTERS]  # Only their names.
    if (at := values.get("at")) is not None:
        details["at"] = timestamp(at) if ALWAYS.since <= at < ALWAYS.until else str(at)
    # Someone may have given a whole token in place of its id.
    if token_id := values.get("hashed") or values.get("token_id"):
        details["token_id"] = token_id[:ID_LENGTH]
    return details


def _file_of(visit: Visit) -> str:
    if visit.subject is not None:
        return f"subject-{digest(visit.subject)[:24]}"
    uid = visit.peer_uid if visit.uid is None else visit.uid
    # With a user namespace, one user has thousands of uids that have no name.
    is_nameless = user_name(uid) == str(uid) and (visit.token is None or visit.uid is None)
    return f"{'strangers' if visit.uid is None else 'user'}-{'nameless' if is_nameless else uid}"
