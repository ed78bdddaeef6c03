"""From a connection and a request to a `Caller`. The daemon verifies forwarded tokens itself."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from gpuce.connections.envelope import Envelope
from gpuce.daemon.access import Caller, is_admin
from gpuce.daemon.remote.tokens import Tokens
from gpuce.daemon.settings import SettingsFollower
from gpuce.model.errors import Forbidden, GpuceError, Refused, Unauthorized
from gpuce.model.job import Principal
from gpuce.model.tokens import PREFIX
from gpuce.queue.queue import Queue

if TYPE_CHECKING:
    from gpuce.daemon.remote.issuers import Issuers


class Gate:
    def __init__(self, queue: Queue, settings: SettingsFollower) -> None:
        self._settings = settings
        self._site = queue.site
        self._tokens = Tokens(queue.store.tokens)
        self._issuers: Issuers | None = None

    async def identify(self, uid: int, request: Envelope) -> Caller:
        """`uid` is the kernel's word for who is connected. With a token, it counts for nothing."""
        system = self._site.home.system
        source = request["config"], request["config_required"], request["pretend"]
        if "bearer" not in request:
            principal = Principal(uid if system else os.getuid())
            return Caller(principal, request["repeats"], source, not system or is_admin(self._site, uid))

        with suppress(Refused):  # The last good settings hold.
            await self._settings.follow(source)
        principal, scopes = await self._verify(request["bearer"])
        if not system and principal.uid != os.getuid():
            raise Forbidden("this is a private queue, which cannot run jobs as the token's account")
        admin = principal.subject is None and (not system or is_admin(self._site, principal.uid))
        return Caller(principal, request["repeats"], source, admin, scopes)

    async def _verify(self, token: str) -> tuple[Principal, frozenset[str]]:
        issuers = self._site.settings.serve.issuers
        if token.startswith(PREFIX) or not issuers:
            return self._tokens.verify(token)
        if len(token) > 1 << 15:
            raise Unauthorized("the token is too long")
        if self._issuers is None:
            try:
                from gpuce.daemon.remote.issuers import Issuers
            except ImportError:
                raise GpuceError("checking WLCG tokens needs gpuce's extra `serve`") from None
            self._issuers = Issuers()
        return await self._issuers.verify(token, issuers)
