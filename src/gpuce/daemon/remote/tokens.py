"""Bearer tokens that gpuce issues itself. Only their hashes are stored, so a stolen store lets nobody in."""

from __future__ import annotations

import json
import pwd
import re
import time
from typing import Any

from gpuce.daemon.views import timestamp
from gpuce.model.errors import Forbidden, NotFound, Refused, Unauthorized, suggestion
from gpuce.model.job import Principal
from gpuce.model.tokens import SCOPES, digest
from gpuce.model.users import user_name
from gpuce.store.database import Database

_ID_LENGTH = 10


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    def verify(self, token: str) -> tuple[Principal, frozenset[str]]:
        query = "SELECT uid, scopes FROM tokens WHERE hash = ? AND expires_at > ?"
        for uid, scopes in self._database.rows(query, digest(token), time.time()):
            return Principal(uid), frozenset(scopes.split())
        raise Unauthorized("the token is unknown, has expired or was revoked; `gpuce token create` makes one")

    def add(self, hashed: str, uid: int, name: str, scopes: list[str], seconds: float) -> None:
        """The client makes the token, so that repeating the call makes no second one."""
        if not re.fullmatch("[0-9a-f]{64}", hashed):
            raise Refused("that is not a token's hash")
        for scope in set(scopes) - set(SCOPES):
            raise Refused(
                f"unknown scope {scope!r}{suggestion(scope, SCOPES) or '; there are ' + ', '.join(SCOPES)}"
            )
        now = time.time()
        row = (
            hashed,
            uid,
            json.dumps(str(name)),
            " ".join(scopes),
            now,
            now + min(max(0, float(seconds)), 4e8),
        )
        self._database.write("INSERT OR IGNORE INTO tokens VALUES (?, ?, ?, ?, ?, ?)", *row)

    def listed(self, uid: int | None) -> list[dict[str, Any]]:
        """One user's, or with None everyone's."""
        rows = self._database.rows(
            "SELECT * FROM tokens WHERE coalesce(?1, uid) = uid ORDER BY created_at", uid
        )
        return [
            {
                "id": hashed[:_ID_LENGTH],
                "user": user_name(owner),
                "name": json.loads(name),
                "scopes": scopes.split(),
                "created_at": timestamp(created),
                "expires_at": timestamp(expires),
            }
            for hashed, owner, name, scopes, created, expires in rows
        ]

    def revoke(self, token_id: str, uid: int | None) -> None:
        if token_id not in [token["id"] for token in self.listed(uid)]:
            raise NotFound("you have no token with that id; `gpuce token list` shows the ids")
        # A client chooses its token's hash, and so could give it the id of another user's.
        query = "DELETE FROM tokens WHERE substr(hash, 1, ?) = ? AND coalesce(?, uid) = uid"
        self._database.write(query, _ID_LENGTH, token_id, uid)


def uid_of(user: str) -> int:
    try:
        return int(user) if user.isdecimal() and int(user) < 2**32 - 1 else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise Forbidden(f"there is no account {user!r} on this machine") from None
