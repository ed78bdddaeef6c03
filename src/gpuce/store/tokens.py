"""The hashes of the tokens that gpuce has issued."""

from __future__ import annotations

import json
from typing import NamedTuple

from gpuce.store.database import Database


class StoredToken(NamedTuple):
    hash: str
    uid: int
    name: str
    scopes: list[str]
    created_at: float
    expires_at: float
    # The fingerprint of its account, and the uid that made it. A token from format 1 has neither at first.
    account: str | None
    made_by: int | None


class TokenTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, hashed: str) -> StoredToken | None:
        return next(iter(self._select("hash = ?", hashed)), None)

    def of(self, uid: int | None) -> list[StoredToken]:
        """One user's, or with None everyone's."""
        return self._select("coalesce(?, uid) = uid ORDER BY created_at", uid)

    def add(self, token: StoredToken) -> None:
        """One that is there already stays as it is."""
        hashed, uid, name, scopes, *rest = token
        row = hashed, uid, json.dumps(name), " ".join(scopes), *rest
        self._database.write("INSERT OR IGNORE INTO tokens VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *row)

    def bind(self, token: StoredToken, account: str) -> None:
        self._database.write("UPDATE tokens SET account = ? WHERE hash = ?", account, token.hash)

    def delete(self, token: StoredToken) -> None:
        self._database.write("DELETE FROM tokens WHERE hash = ?", token.hash)

    def _select(self, condition: str, value: object) -> list[StoredToken]:
        rows = self._database.rows(f"SELECT * FROM tokens WHERE {condition}", value)
        return [
            StoredToken(hashed, uid, self._database.parsed(name), scopes.split(), *rest)
            for hashed, uid, name, scopes, *rest in rows
        ]
