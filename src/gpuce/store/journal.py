"""A second record of what no job's files could prove: the accounts, the bans and the leases.

It is a file beside the store, with a line of JSON for each change, and it only grows. A store that has lost its last
commits, or that comes from a backup or a repair, catches up with it. Making a change again does no harm.
Each line is also committed with its change, and stays in the store until the file has it, however full the disk is.
"""

from __future__ import annotations

import json
import logging
import os
import sqlite3
import threading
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
_KEPT_LINES = "SELECT number, CAST(line AS BLOB) FROM main.unjournalled ORDER BY number"
_FORGET_LINES = "DELETE FROM main.unjournalled WHERE number <= ?"
_RETRY_SECONDS = 5.0

# Its number in the store, and its text.
_Line = tuple[int, bytes]


class _Written(NamedTuple):
    """The number of the file's last line, and its length."""

    number: int
    length: int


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
        self._written = _Written(0, self._read_up_to.get())
        # What a full disk has kept out of it so far.
        self._unwritten: list[_Line] = []
        self._appending, self._retrying = threading.Lock(), False

    def add_usage(self, rows: Sequence[Sequence[object]]) -> None:
        """Stores a run's rows, and notes them."""
        self._database.write_many(usage.insert(*usage.OWN_EXTRAS), rows)
        self._note(Change("usage", time.time(), rows))

    def set_identity(self, kind: Identity, key: int | str, row: Sequence[object] | None) -> None:
        """Stores a ban or a lease, or its end, and notes that."""
        self._make(change := Change(kind, time.time(), (key, row)))
        self._note(change)

    def catch_up(self) -> None:
        """For a daemon that is starting. It blocks."""
        length, kept = _length_of(self._path), _KeptLines(self._database.rows(_KEPT_LINES))
        # If it has lost its end, the store's bans and leases are the newer.
        is_cut = length < self._written.length
        for change in kept.changes(self._path, 0 if is_cut else self._written.length):
            if change.kind == "usage" or not is_cut:
                self._make(change)
        if is_cut:
            self._read_up_to.set(length)
        self._written = _Written(kept.written, length)
        self._append(*kept.unwritten())

    def _make(self, change: Change) -> None:
        for statement, values in change.statements():
            self._database.write(statement, *values)

    def _note(self, change: Change) -> None:
        database, written = self._database, self._written
        # The newest line always stays, so that no number is given twice.
        database.write("INSERT INTO unjournalled (line) VALUES (?)", line := to_json(change))
        number = database.value("SELECT last_insert_rowid()")
        database.write(_FORGET_LINES, written.number)
        self._read_up_to.set(written.length)
        database.write_beside(object(), partial(self._append, (number, line.encode())))

    def _append(self, *lines: _Line) -> None:
        with self._appending:
            self._unwritten += lines
            if not self._unwritten:
                return
            try:
                # The line before may have been cut short.
                length = _add_whole(self._path, b"".join(b"\n" + line for _, line in self._unwritten))
            except OSError as error:
                if lines:
                    log.warning("cannot write %s yet: %s", self._path, error.strerror)
                if not self._retrying:
                    self._retrying, timer = True, threading.Timer(_RETRY_SECONDS, self._retry)
                    timer.daemon = True
                    timer.start()
            else:
                self._written, self._unwritten = _Written(self._unwritten[-1][0], length), []

    def _retry(self) -> None:
        self._retrying = False
        self._append()


class _KeptLines:
    """The store's latest lines. They are written in order, so the file lacks those after the last that it has."""

    def __init__(self, lines: list[_Line]) -> None:
        self._lines = lines
        self.written = 0

    def changes(self, path: str, start: int) -> Iterator[Change]:
        """The file's and then those that it lacks, in order, and without those that are damaged."""
        numbers = {line: number for number, line in self._lines}
        with suppress(FileNotFoundError), open(path, "rb") as file:
            file.seek(start)
            for line in file:
                self.written = max(self.written, numbers.get(line.rstrip(), 0))
                yield from _if_sound(line)
        for _, line in self.unwritten():
            yield from _if_sound(line)

    def unwritten(self) -> list[_Line]:
        """Once `changes` have been read."""
        return [(number, line) for number, line in self._lines if number > self.written]


def path_beside(store: str) -> str:
    return os.path.join(os.path.dirname(store), "journal")


def replay(store: sqlite3.Connection, path: str, wanted: Callable[[Change], bool] | None = None) -> None:
    """The whole of it, into a store that no daemon is using. It blocks."""
    kept = _KeptLines(store.execute(_KEPT_LINES).fetchall())
    for change in filter(wanted, kept.changes(path, 0)):
        for statement, values in change.statements():
            store.execute(statement, values)
    store.execute(_FORGET_LINES, (kept.written,))
    store.execute("INSERT OR REPLACE INTO main.meta VALUES (?, ?)", (_READ_UP_TO, str(_length_of(path))))


def _if_sound(line: bytes) -> Iterator[Change]:
    with suppress(ValueError, TypeError):
        if (change := Change(*json.loads(line))).is_sound():
            yield change


def _add_whole(path: str, text: bytes) -> int:
    """Returns the new length. A part is taken back, since it could end in a change that a later one has undone."""
    with open(path, "ab", buffering=0, opener=partial(os.open, mode=0o600)) as file:
        start = file.tell()
        try:
            while text:
                text = text[file.write(text) :]
            os.fdatasync(file.fileno())
        except OSError:
            with suppress(OSError):
                file.truncate(start)
            raise
        return file.tell()


def _length_of(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0
