"""Small things that the daemon keeps by name, each of a stated type."""

from __future__ import annotations

import json
from typing import Generic, TypeVar

from gpuce.store.database import Database

T = TypeVar("T")


class StoredValue(Generic[T]):
    def __init__(self, database: Database, name: str, default: T) -> None:
        self._database, self._name = database, name
        self._text = database.value("SELECT value FROM meta WHERE name = ?", name) or json.dumps(default)

    def get(self) -> T:
        value: T = self._database.parsed(self._text)
        return value

    def set(self, value: T) -> None:
        if (text := json.dumps(value, default=str)) != self._text:
            self._text = text
            self._database.write("INSERT OR REPLACE INTO meta VALUES (?, ?)", self._name, text)
