"""From a connection and a request to a `Caller`. The daemon verifies forwarded tokens itself."""

from __future__ import annotations

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from gpuce.api import calls
from gpuce.connections.envelope import Envelope
from gpuce.daemon.access import Caller, is_admin
from gpuce.daemon.audit import Visit
from gpuce.daemon.binding import Binding
from gpuce.daemon.remote.accounts import subordinate_to, subordinates_version
from gpuce.daemon.remote.bans import Bans
from gpuce.daemon.remote.pools import Pools
from gpuce.daemon.remote.socketguard import refuse_remote_job
from gpuce.daemon.remote.tokens import ID_LENGTH, Tokens
from gpuce.daemon.settings import SettingsFollower
from gpuce.model.errors import Forbidden, GpuceError, Refused, Unauthorized
from gpuce.model.job import Principal
from gpuce.model.tokens import PREFIX, SCOPES, digest
from gpuce.model.users import user_name
from gpuce.queue.queue import Queue
from gpuce.store.identities import BanTable, LeaseTable

if TYPE_CHECKING:
    from gpuce.daemon.remote.issuers import Issuers

T = TypeVar("T")


class Gate:
    def __init__(self, queue: Queue, settings: SettingsFollower) -> None:
        self._queue, self._site, self._settings = queue, queue.site, settings
        self._tokens = Tokens(queue.store.tokens)
        self._issuers: Issuers | None = None
        # For each nameless uid, the version of the subordinate ids that it was found not to be among.
        self._cleared_in: dict[int, object] = {}
        # For each uid, its calls in progress.
        self._calling = Counter[int]()
        database, journal = queue.store.database, queue.store.journal
        leases, bans = LeaseTable(database, journal), BanTable(database, journal)
        self._bans = Bans(queue, bans, leases)
        self._pools = Pools(queue, leases, bans, lambda uid: self._calling[uid] > 0)

    def bindings(self) -> list[Binding]:
        return [*self._bans.bindings(), *self._pools.bindings()]

    def is_banned(self, owner: Principal) -> bool:
        return self._bans.on(owner.uid, owner.subject) is not None

    async def start(self) -> None:
        self._site.spawn(self._bans.enforce_all())
        await self._tokens.bind_older()

    async def identify(self, visit: Visit, request: Envelope) -> Caller:
        """Notes in `visit` what it finds out. With a token, who is connected counts for nothing."""
        system = self._site.home.system
        source = request["config"], request["config_required"], request["pretend"]
        scopes = None
        if "bearer" in request:
            with suppress(Refused):  # The last good settings hold.
                await self._settings.follow(source)
            visit.token, visit.address = digest(request["bearer"])[:ID_LENGTH], request.get("address") or None
            is_own = request["bearer"].startswith(PREFIX) or not self._site.settings.serve.issuers
            principal, scopes = await (self._by_own_token if is_own else self._by_issuer)(
                visit, request["bearer"]
            )
        else:
            principal = await self._by_uid(visit, request["method"])
        self._bans.refuse(principal.uid, principal.subject)
        admin = principal.subject is None and (not system or is_admin(self._site, principal.uid))
        return Caller(principal, request["repeats"], source, admin, scopes)

    async def escort(self, caller: Caller, visit: Visit, binding: Binding) -> object:
        """Makes the call, and sees that a ban which comes meanwhile holds for it too."""
        uid, subject = caller.principal.uid, caller.principal.subject
        if binding.call is calls.SUBMIT and visit.params:
            subject = subject or visit.params["identity"]["subject"]
        self._bans.refuse(uid, subject)
        self._calling[uid] += 1
        try:
            answer = binding.handler(caller, visit.params)
            # Other calls are soon over, and are not safe to break off.
            return await (
                _unless(self._bans.until_on(uid, subject), answer) if binding.call is calls.WAIT else answer
            )
        finally:
            self._calling[uid] -= 1
            if ban := self._bans.on(uid, subject):
                await self._bans.enforce(ban)
                self._bans.refuse(uid, subject)

    async def _by_uid(self, visit: Visit, method: str) -> Principal:
        uid = visit.uid = visit.peer_uid if self._site.home.system else os.getuid()
        self._refuse_pool_account(uid)
        # Otherwise one user would be thousands, none of them banned, confined or limited.
        is_nameless = uid != os.getuid() and user_name(uid) == str(uid)
        if is_nameless and self._cleared_in.get(uid) != (version := subordinates_version()):
            if user := await asyncio.to_thread(subordinate_to, uid):
                raise Forbidden(f"uid {uid} is one of {user}'s subordinate ids; use the queue as {user}")
            self._cleared_in[uid] = version
        await refuse_remote_job(self._queue, uid, visit.peer_pid, method)
        return Principal(uid)

    async def _by_own_token(self, visit: Visit, token: str) -> tuple[Principal, frozenset[str]]:
        stored = await self._tokens.verify(token, self._site.settings.serve.max_token_life)
        visit.uid = stored.uid
        self._refuse_pool_account(stored.uid)
        # An administrator has seen the tokens that they made for others.
        if stored.made_by != stored.uid and self._bans.on(stored.made_by, None):
            raise Forbidden("this site has banned the administrator who made the token; ask for another")
        if not self._site.home.system and stored.uid != os.getuid():
            raise Forbidden("this is a private queue, which cannot run jobs as the token's account")
        return Principal(stored.uid, remote=True, guest=stored.made_by not in (None, stored.uid)), frozenset(
            stored.scopes
        )

    async def _by_issuer(self, visit: Visit, token: str) -> tuple[Principal, frozenset[str]]:
        if len(token) > 1 << 15:
            raise Unauthorized("the token is too long")
        if self._issuers is None:
            try:
                from gpuce.daemon.remote.issuers import Issuers
            except ImportError:
                raise GpuceError("checking WLCG tokens needs gpuce's extra `serve`") from None
            self._issuers = Issuers()
        bearer = await self._issuers.verify(token, self._site.settings.serve.issuers)
        visit.subject, visit.token = bearer.subject, bearer.token_id
        # Neither of these is worth an account of the pool.
        self._bans.refuse(None, bearer.subject)
        if bearer.scopes.isdisjoint(SCOPES):
            raise Forbidden("the token has no compute scope, and no group that stands for them")
        visit.uid = await self._pools.uid_for(bearer)
        return Principal(visit.uid, bearer.subject, bearer.issuer.vo, remote=True, guest=True), bearer.scopes

    def _refuse_pool_account(self, uid: int) -> None:
        if self._pools.is_mapped(uid):
            raise Forbidden(
                f"{user_name(uid)} is an account for an issuer's users, so it reaches the queue only with "
                "that issuer's token, through `gpuce --server`"
            )
        if lease := self._pools.lease_on(uid):
            raise Forbidden(
                f"{lease.account} is still leased to one of an issuer's users; "
                f"an administrator can give it back with `gpuce leases end {lease.account}`"
            )


async def _unless(interruption: Awaitable[None], work: Awaitable[T]) -> T | None:
    tasks = asyncio.ensure_future(work), asyncio.ensure_future(interruption)
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return tasks[0].result() if tasks[0].done() else None
    finally:
        for task in tasks:
            task.cancel()
