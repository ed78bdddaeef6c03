"""Bearer tokens that gpuce issues itself. Only their hashes are stored, so a stolen store lets nobody in."""

from __future__ import annotations

import asyncio
import os
import re
import time
from datetime import datetime

from gpuce.api import calls
from gpuce.api.calls import AddTokenParams, NoParams, RevokeTokenParams
from gpuce.api.types import CallerView, TokenView
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.remote.accounts import fingerprint, uid_of
from gpuce.daemon.views import timestamp
from gpuce.model.errors import Forbidden, NotFound, Refused, Unauthorized, suggestion
from gpuce.model.tokens import SCOPES, digest
from gpuce.model.units import format_duration
from gpuce.model.users import user_name
from gpuce.settings.remote import offered_targets
from gpuce.store.tokens import StoredToken, TokenTable
from gpuce.targets.target import Site

ID_LENGTH = 10
_USUAL_SECONDS = 90 * 86400
_MOST_TOKENS = 1000
_LONGEST_NAME = 200


class Tokens:
    def __init__(self, table: TokenTable) -> None:
        self._table = table

    async def verify(self, token: str, longest_life: float) -> StoredToken:
        stored = self._table.get(digest(token))
        if stored is None or _expiry(stored, longest_life) <= time.time():
            raise Unauthorized(
                "the token is unknown, has expired or was revoked; `gpuce token create` makes one"
            )
        if stored.account != await asyncio.to_thread(fingerprint, stored.uid):
            raise Unauthorized("the token's account has been removed, renamed or given to someone else")
        return stored

    async def bind_older(self) -> None:
        """A token from format 1 is for whoever has its uid now. If nobody has, its account may have been removed."""
        for token in (token for token in self._table.of(None) if token.account is None):
            if (account := await asyncio.to_thread(fingerprint, token.uid)) or token.uid == os.getuid():
                self._table.bind(token, account)
            else:
                self._table.delete(token)

    def add(self, token: StoredToken) -> None:
        if not re.fullmatch("[0-9a-f]{64}", token.hash):
            raise Refused("that is not a token's hash")
        if len(token.name) > _LONGEST_NAME:
            raise Refused(f"a token's name may have {_LONGEST_NAME} characters at most")
        for scope in (scope[:60] for scope in token.scopes if scope not in SCOPES):
            raise Refused(
                f"unknown scope {scope!r}{suggestion(scope, SCOPES) or '; there are ' + ', '.join(SCOPES)}"
            )
        others = self._table.of(token.uid)
        expired = [other for other in others if other.expires_at <= token.created_at]
        if len(others) - len(expired) >= _MOST_TOKENS:
            raise Refused(f"a user may have {_MOST_TOKENS:,} tokens; revoke some")
        if len(others) >= _MOST_TOKENS:
            self._table.delete(expired[0])
        self._table.add(token._replace(scopes=list(dict.fromkeys(token.scopes))))

    def listed(self, uid: int | None, longest_life: float) -> list[TokenView]:
        """One user's, or with None everyone's."""
        return [
            {
                "id": token.hash[:ID_LENGTH],
                "user": user_name(token.uid),
                "name": token.name,
                "scopes": token.scopes,
                "created_at": timestamp(token.created_at),
                "expires_at": timestamp(_expiry(token, longest_life)),
            }
            for token in self._table.of(uid)
        ]

    def revoke(self, token_id: str, uid: int | None) -> None:
        # A client chooses its token's hash, and so could give it the id of another user's.
        if not (found := [token for token in self._table.of(uid) if token.hash[:ID_LENGTH] == token_id]):
            raise NotFound("you have no token with that id; `gpuce token list` shows the ids")
        for token in found:
            self._table.delete(token)


def _expiry(token: StoredToken, longest_life: float) -> float:
    return min(token.expires_at, token.created_at + longest_life)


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
        uid = (
            caller.principal.uid
            if params["user"] is None
            else await asyncio.to_thread(uid_of, params["user"])
        )
        if uid != caller.principal.uid:
            if not self._site.home.system:
                raise Refused("a private queue runs jobs only as you, so its tokens can only be yours")
            caller.must_be_admin("make a token for another user")
            if uid == 0:
                raise Forbidden("only root may make a token for root")
        serve, user = self._site.settings.serve, user_name(uid)
        if uid != os.getuid() and serve.maps_to(uid, user):
            raise Forbidden(
                f"{user} is an account for an issuer's users, and can have no token of gpuce's own"
            )
        seconds = (
            min(_USUAL_SECONDS, serve.max_token_life) if params["seconds"] is None else params["seconds"]
        )
        if not 0 <= seconds <= serve.max_token_life:
            raise Refused(f"a token may hold for {format_duration(serve.max_token_life)} at most")
        account, now = await asyncio.to_thread(fingerprint, uid), time.time()
        self._tokens.add(
            StoredToken(
                hash=params["hashed"],
                uid=uid,
                name=params["name"],
                scopes=params["scopes"],
                created_at=now,
                expires_at=now + seconds,
                account=account,
                made_by=caller.principal.uid,
            )
        )

    async def listed(self, caller: Caller, params: NoParams) -> list[TokenView]:
        whose = None if caller.admin else caller.principal.uid
        return self._tokens.listed(whose, self._site.settings.serve.max_token_life)

    async def revoke(self, caller: Caller, params: RevokeTokenParams) -> None:
        self._tokens.revoke(params["token_id"], None if caller.admin else caller.principal.uid)

    async def whoami(self, caller: Caller, params: NoParams) -> CallerView:
        offered, owner = offered_targets(self._site.settings), caller.principal
        now = datetime.now().astimezone()
        return {
            "user": owner.user,
            "subject": owner.subject,
            "vo": owner.vo,
            "admin": caller.admin,
            "scopes": sorted(caller.scopes or ()),
            "targets": sorted(offered),
            "default_target": offered[0],
            "max_sandbox": self._site.settings.serve.max_sandbox,
            "pretend": self._site.home.pretend,
            "now": now.isoformat(timespec="milliseconds"),
            "timezone": f"{now:%Z}",
        }
