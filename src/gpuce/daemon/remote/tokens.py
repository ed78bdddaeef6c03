"""Bearer tokens that gpuce issues itself. Only their hashes are stored, so a stolen store lets nobody in."""

from __future__ import annotations

import pwd
import re
import time

from gpuce.api import calls
from gpuce.api.calls import AddTokenParams, NoParams, RevokeTokenParams
from gpuce.api.types import CallerView, TokenView
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.views import timestamp
from gpuce.model.errors import Forbidden, NotFound, Refused, Unauthorized, suggestion
from gpuce.model.job import Principal
from gpuce.model.tokens import SCOPES, digest
from gpuce.model.users import user_name
from gpuce.settings.remote import offered_targets
from gpuce.store.tokens import StoredToken, TokenTable
from gpuce.targets.target import Site

_ID_LENGTH = 10


class Tokens:
    def __init__(self, table: TokenTable) -> None:
        self._table = table

    def verify(self, token: str) -> tuple[Principal, frozenset[str]]:
        if (stored := self._table.get(digest(token))) and stored.expires_at > time.time():
            return Principal(stored.uid), frozenset(stored.scopes)
        raise Unauthorized("the token is unknown, has expired or was revoked; `gpuce token create` makes one")

    def add(self, hashed: str, uid: int, name: str, scopes: list[str], seconds: float) -> None:
        if not re.fullmatch("[0-9a-f]{64}", hashed):
            raise Refused("that is not a token's hash")
        for scope in set(scopes) - set(SCOPES):
            raise Refused(
                f"unknown scope {scope!r}{suggestion(scope, SCOPES) or '; there are ' + ', '.join(SCOPES)}"
            )
        now = time.time()
        self._table.add(StoredToken(hashed, uid, name, scopes, now, now + min(max(0, seconds), 4e8)))

    def listed(self, uid: int | None) -> list[TokenView]:
        """One user's, or with None everyone's."""
        return [
            {
                "id": token.hash[:_ID_LENGTH],
                "user": user_name(token.uid),
                "name": token.name,
                "scopes": token.scopes,
                "created_at": timestamp(token.created_at),
                "expires_at": timestamp(token.expires_at),
            }
            for token in self._table.of(uid)
        ]

    def revoke(self, token_id: str, uid: int | None) -> None:
        # A client chooses its token's hash, and so could give it the id of another user's.
        if not (found := [token for token in self._table.of(uid) if token.hash[:_ID_LENGTH] == token_id]):
            raise NotFound("you have no token with that id; `gpuce token list` shows the ids")
        for token in found:
            self._table.delete(token)


class TokenHandlers:
    def __init__(self, site: Site, table: TokenTable) -> None:
        self._site = site
        self._tokens = Tokens(table)

    def bindings(self) -> list[Binding]:
        return [
            bind(calls.ADD_TOKEN, self.add),
            bind(calls.TOKENS, self.listed),
            bind(calls.REVOKE_TOKEN, self.revoke),
            bind(calls.WHOAMI, self.whoami),
        ]

    async def add(self, caller: Caller, params: AddTokenParams) -> None:
        uid = caller.principal.uid if params["user"] is None else uid_of(params["user"])
        if uid != caller.principal.uid:
            if not self._site.home.system:
                raise Refused("a private queue runs jobs only as you, so its tokens can only be yours")
            caller.must_be_admin("make a token for another user")
            if uid == 0:
                raise Forbidden("only root may make a token for root")
        self._tokens.add(params["hashed"], uid, params["name"], params["scopes"], params["seconds"] or 0)

    async def listed(self, caller: Caller, params: NoParams) -> list[TokenView]:
        return self._tokens.listed(None if caller.admin else caller.principal.uid)

    async def revoke(self, caller: Caller, params: RevokeTokenParams) -> None:
        self._tokens.revoke(params["token_id"], None if caller.admin else caller.principal.uid)

    async def whoami(self, caller: Caller, params: NoParams) -> CallerView:
        offered, owner = offered_targets(self._site.settings), caller.principal
        return {
            "user": owner.user,
            "subject": owner.subject,
            "vo": owner.vo,
            "admin": caller.admin,
            "scopes": sorted(caller.scopes or ()),
            "targets": sorted(offered),
            "default_target": offered[0],
        }


def uid_of(user: str) -> int:
    try:
        return int(user) if user.isdecimal() and int(user) < 2**32 - 1 else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise Forbidden(f"there is no account {user!r} on this machine") from None
