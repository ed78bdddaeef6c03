"""The SQLite file: its format version, and one commit for all that a turn of the loop has written."""

from __future__ import annotations

import asyncio
import json
import os
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from importlib.resources import files
from typing import Any, NoReturn
from urllib.parse import quote

from gpuce.model.errors import GpuceError

FORMAT = 1
# Writes that nobody waits for ride along with the next commit, or go alone after this long.
_LAZY_SECONDS = 0.05
# Twice what SQLite lets its write-ahead log grow to between checkpoints. Only a large sweep needs more.
_MAX_LOG_BYTES = 8 << 20


def open_read_only(path: str) -> sqlite3.Connection:
    """Refuses a store that is damaged or of a newer format, and leaves it as it is."""
    connection = sqlite3.connect(f"file:{quote(os.fsencode(path))}?mode=ro", uri=True)
    try:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
    except sqlite3.Error as error:
        connection.close()
        raise GpuceError(explain(error, path)) from None
    if version > FORMAT:
        connection.close()
        raise GpuceError(
            f"the store {path} has format {version}, and this gpuce knows only up to {FORMAT}. "
            "Upgrade gpuce, or set GPUCE_HOME to another folder."
        )
    return connection


def create_tables(connection: sqlite3.Connection) -> None:
    schema = files(__package__).joinpath("schema.sql").read_text()
    connection.executescript(f"BEGIN; {schema}; PRAGMA user_version = {FORMAT}; COMMIT")


def explain(error: sqlite3.Error, path: str) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
        return f"cannot write {path} ({error}): the disk is full or failing. Free some space; no job is lost."
    if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return (
            f"the store {path} is damaged ({error}) and was left as it is. `gpuce repair` saves what it can."
        )
    return f"cannot use the store {path}: {error}"


class Database:
    """`fail` is called when a write fails. Memory then knows more than the disk, so it must not return."""

    def __init__(self, path: str, fail: Callable[[str], NoReturn]) -> None:
        self.path = path
        self._fail = fail
        self._after_commit: list[Callable[[], object]] = []
        self._scheduled: asyncio.Handle | None = None
        if os.path.exists(path):
            open_read_only(path).close()
        try:
            self._connection = sqlite3.connect(path, isolation_level=None)
            self._connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            self._connection.execute(f"PRAGMA journal_size_limit = {_MAX_LOG_BYTES}")
            with suppress(OSError, sqlite3.Error):
                # A write that filled the disk has left the log that large.
                if os.path.getsize(path + "-wal") > _MAX_LOG_BYTES:
                    self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            if self.value("PRAGMA user_version") == 0:
                create_tables(self._connection)
        except sqlite3.Error as error:
            raise GpuceError(explain(error, path)) from None

    def rows(self, query: str, *values: object) -> list[Any]:
        try:
            return self._connection.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise GpuceError(explain(error, self.path)) from error

    def value(self, query: str, *values: object) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(query, *values)
        return rows[0][0] if rows else None

    def write(self, statement: str, *values: object) -> None:
        self.write_many(statement, [values])

    def write_many(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        try:
            if not self._connection.in_transaction:
                self._connection.execute("BEGIN IMMEDIATE")
                self._scheduled = asyncio.get_running_loop().call_later(_LAZY_SECONDS, self.commit)
            self._connection.executemany(statement, rows)
        except sqlite3.Error as error:
            self._fail(explain(error, self.path))

    def recall(self, name: str, default: Any = None) -> Any:
        stored = self.value("SELECT value FROM meta WHERE name = ?", name)
        return default if stored is None else json.loads(stored)

    def remember(self, name: str, value: object) -> None:
        if value != self.recall(name):
            self.write("INSERT OR REPLACE INTO meta VALUES (?, ?)", name, json.dumps(value, default=str))

    def after_commit(self, action: Callable[[], object]) -> None:
        """Acts once all that has been written is on the disk. Actions keep their order."""
        if not self._connection.in_transaction and not self._after_commit:
            action()
            return
        if not self._after_commit:
            asyncio.get_running_loop().call_soon(self.commit)
        self._after_commit.append(action)

    async def durable(self) -> None:
        if self._connection.in_transaction:
            done = asyncio.Event()
            self.after_commit(done.set)
            await done.wait()

    def commit(self) -> None:
        if self._scheduled is not None:
            self._scheduled.cancel()
        try:
            self._connection.commit()
        except sqlite3.Error as error:
            self._fail(explain(error, self.path))
        actions, self._after_commit = self._after_commit, []
        for action in actions:
            action()

    def close(self) -> None:
        with closing(self._connection):
            self.commit()
