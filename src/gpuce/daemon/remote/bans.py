"""Bans of subjects and users. The gate refuses their calls, and their jobs are cancelled here."""

from __future__ import annotations

import asyncio
import os
import time

from gpuce.api import calls
from gpuce.api.calls import NoParams
from gpuce.api.identity import BanParams, BanView, UnbanParams
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.remote.accounts import find_uid
from gpuce.daemon.views import timestamp
from gpuce.model.errors import Forbidden, NotFound, Refused
from gpuce.model.states import UNFINISHED
from gpuce.model.users import user_name
from gpuce.queue.controls import Control
from gpuce.queue.queue import Queue
from gpuce.store.identities import Ban, BanTable, LeaseTable
from gpuce.store.jobs import Criteria, Whose
from gpuce.store.selection import Selection
from gpuce.store.tallies import EVERY_ID
from gpuce.targets.local import confinement
from gpuce.targets.local.orphans import LocalAttempt

_MAX_CHARACTERS = 1000
_REASON = "its owner was banned"


class Bans:
    def __init__(self, queue: Queue, table: BanTable, leases: LeaseTable) -> None:
        self._queue, self._table, self._leases = queue, table, leases
        self._added = asyncio.Event()

    def bindings(self) -> list[Binding]:
        return [bind(calls.BAN, self.ban), bind(calls.UNBAN, self.unban), bind(calls.BANS, self.listed)]

    def on(self, uid: int | None, subject: str | None) -> Ban | None:
        """A ban of an account is one of its holder too, whom other groups might get another account."""
        held = [lease.uid for lease in self._leases.by_subject.get(subject or "", ())]
        return next((self._table.all[who] for who in (uid, subject, *held) if who in self._table.all), None)

    def refuse(self, uid: int | None, subject: str | None) -> None:
        if self.on(uid, subject):
            raise Forbidden("this site has banned you; ask its administrator")

    async def until_on(self, uid: int, subject: str | None) -> None:
        while not self.on(uid, subject):
            await self._added.wait()

    async def enforce_all(self) -> None:
        """The last daemon may have stopped halfway through."""
        for ban in list(self._table.all.values()):
            await self.enforce(ban)

    async def enforce(self, ban: Ban) -> int:
        """Returns how many jobs it has cancelled."""
        if isinstance(ban.who, str):
            return await self._cancel(Whose(subject=ban.who))
        holder = self._leases.by_uid.get(ban.who)
        return await self._cancel(Whose(ban.who)) + (
            await self._cancel(Whose(subject=holder.subject)) if holder else 0
        )

    async def _cancel(self, whose: Whose) -> int:
        queue = self._queue
        if not queue.store.tallies.total(whose, UNFINISHED):
            return 0
        jobs = Selection(queue.store, [EVERY_ID], Criteria(whose)).only(UNFINISHED)
        started = jobs.with_open_attempts()
        control = Control(queue, "cancel", jobs, time.time(), _REASON)
        for job in started:
            queue.cancel(job, _REASON)
            # Their owner chose their grace, so they get none here. A batch system gives its own.
            if attempt := queue.targets.local.attempts.get(job.id):
                queue.site.spawn(_kill(attempt))
        await control.carry_out()
        return len(control.changed)

    async def ban(self, caller: Caller, params: BanParams) -> int:
        caller.must_be_admin("ban anyone")
        if len(params["who"]) > _MAX_CHARACTERS or len(params["reason"]) > _MAX_CHARACTERS:
            raise Refused(f"a subject and a reason may each have {_MAX_CHARACTERS:,} characters at most")
        who = await self._named(params["who"])
        if who in (0, os.getuid(), caller.principal.uid):
            raise Refused("you cannot ban root or yourself")
        first = self._table.all.get(who, Ban(who, "", caller.principal.user, time.time()))
        self._table.add(ban := first._replace(reason=params["reason"] or first.reason))
        self._added.set()
        self._added = asyncio.Event()
        return await self.enforce(ban)

    async def unban(self, caller: Caller, params: UnbanParams) -> None:
        caller.must_be_admin("lift a ban")
        who = params["who"] if params["who"] in self._table.all else await self._named(params["who"])
        if who in self._table.all:
            self._table.remove(who)
        elif not caller.repeats:
            raise NotFound(f"{params['who'][:300]} is not banned; `gpuce ban` lists those who are")

    async def listed(self, caller: Caller, params: NoParams) -> list[BanView]:
        caller.must_be_admin("see who is banned")
        return [
            {
                "user": user_name(ban.who) if isinstance(ban.who, int) else None,
                "subject": ban.who if isinstance(ban.who, str) else None,
                "reason": ban.reason,
                "banned_by": ban.banned_by,
                "banned_at": timestamp(ban.banned_at),
            }
            for ban in self._table.all.values()
        ]

    async def _named(self, word: str) -> int | str:
        """A uid or a subject. A ban that could match nobody is a mistake, and must not pass for done."""
        if (uid := await asyncio.to_thread(find_uid, word)) is not None:
            return uid
        urls = [issuer.url for issuer in self._queue.site.settings.serve.issuers]
        is_issuers = any(word.startswith(f"{url},") and word != f"{url}," for url in urls)
        if word.isprintable() and (is_issuers or word.startswith(("/", "CN="))):
            return word
        if word in self._leases.by_subject or self._queue.store.tallies.total(
            Whose(subject=word), UNFINISHED
        ):
            return word
        example = f"{urls[0] if urls else 'ISSUER'},SUB"
        raise NotFound(
            f"{word[:300]!r} is neither a user nor a subject; write a subject as {example}, "
            "as `gpuce leases` and `gpuce audit` show it"
        )


async def _kill(attempt: LocalAttempt) -> None:
    if attempt.life is not None:
        await asyncio.to_thread(confinement.kill, attempt, False)
