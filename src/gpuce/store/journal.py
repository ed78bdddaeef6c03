"""A second record of what no job's files could prove: the accounts, the bans and the leases.

It is a file beside the store, with a line of JSON for each change, and it only grows. A store that has lost its last
commits, or that comes from a backup or a repair, catches up with it. Making a change again does no harm.
"""

from __future__ import annotations

import json
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

from gpuce.store import usage
from gpuce.store.database import Database, to_json
from gpuce.store.values import StoredValue

log = logging.getLogger(__name__)

Identity = Literal["ban", "lease"]
# The name in `meta` of a length of the file, up to which the store has every change.
_READ_UP_TO = "journal_read_up_to"
_KEEP = """
    INSERT INTO identities VALUES (?, ?, ?)
    ON CONFLICT (kind, key) DO UPDATE SET document = excluded.document WHERE document != excluded.document
"""
_DROP = "DELETE FROM identities WHERE kind = ? AND key = ?"


class Change(NamedTuple):
    kind: Literal["usage"] | Identity
    at: float
    # A run's rows. Otherwise a key and its ban or lease, which is None if that has ended.
    value: Any

    def is_sound(self) -> bool:
        if self.kind == "usage":
            return all(len(row) == usage.ROW_LENGTH for row in self.value)
        return self.kind in get_args(Identity) and len(self.value) == 2

    def statements(self) -> list[tuple[str, Sequence[object]]]:
        if self.kind == "usage":
            return [(usage.INSERT_IF_MISSING, row) for row in self.value]
        key, row = self.value
        if row is None:
            return [(_DROP, (self.kind, to_json(key)))]
        return [(_KEEP, (self.kind, to_json(key), to_json(row)))]


class Journal:
    def __init__(self, database: Database) -> None:
        self._database, self._path = database, path_beside(database.path)
        self._read_up_to = StoredValue(database, _READ_UP_TO, 0)
        self._length = self._read_up_to.get()
        # What a full disk has kept out of it so far.
        self._unwritten = b""

    def add_usage(self, rows: Sequence[Sequence[object]]) -> None:
        """Stores a run's rows, and notes them."""
        self._database.write_many(usage.insert("verified"), rows)
        self._note(Change("usage", time.time(), rows))

    def set_identity(self, kind: Identity, key: int | str, row: Sequence[object] | None) -> None:
        """Stores a ban or a lease, or its end, and notes that."""
        self._make(change := Change(kind, time.time(), (key, row)))
        self._note(change)

    def catch_up(self) -> None:
        """For a daemon that is starting. It blocks."""
        length = _length_of(self._path)
        # If it has lost its end, the store's bans and leases are the newer.
        is_cut = length < self._length
        for change in _changes(self._path, 0 if is_cut else self._length):
            if change.kind == "usage" or not is_cut:
                self._make(change)
        if is_cut:
            self._read_up_to.set(length)
        self._length = length

    def _make(self, change: Change) -> None:
        for statement, values in change.statements():
            self._database.write(statement, *values)

    def _note(self, change: Change) -> None:
        self._read_up_to.set(self._length)
        self._database.write_beside(object(), partial(self._append, to_json(change).encode()))

    def _append(self, line: bytes) -> None:
        # The line before may have been cut short.
        self._unwritten += b"\n" + line
        try:
            with open(self._path, "ab", opener=partial(os.open, mode=0o600)) as file:
                file.write(self._unwritten)
                file.flush()
                os.fdatasync(file.fileno())
                length = file.tell()
        except OSError as error:
            log.warning("cannot write %s yet: %s", self._path, error.strerror)
        else:
            self._unwritten, self._length = b"", length


def path_beside(store: str) -> str:
    return os.path.join(os.path.dirname(store), "journal")


def replay(store: sqlite3.Connection, path: str, wanted: Callable[[Change], bool] | None = None) -> None:
    """The whole of it, into a store that no daemon is using. It blocks."""
    for change in filter(wanted, _changes(path, 0)):
        for statement, values in change.statements():
            store.execute(statement, values)
    store.execute("INSERT OR REPLACE INTO main.meta VALUES (?, ?)", (_READ_UP_TO, str(_length_of(path))))


def _changes(path: str, start: int) -> Iterator[Change]:
    """In order, and without those that are damaged."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(start)
        for line in file:
            with suppress(ValueError, TypeError):
                if (change := Change(*json.loads(line))).is_sound():
                    yield change


def _length_of(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0
