"""The SQLite file: its format, and how writes reach the disk without holding up the loop.

Writes gather in one transaction. Committing it only copies them to the log in the kernel's cache, and a thread
then waits for the disk. Nothing is acknowledged or started before that thread is done.
"""

from __future__ import annotations

import asyncio
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from importlib.resources import files
from typing import Any, NoReturn
from urllib.parse import quote

from gpuce.model.errors import GpuceError
from gpuce.system import disk
from gpuce.system.storeformat import FORMAT as FORMAT

# Writes that nobody waits for ride along with the next commit, or go alone after this long.
_LAZY_SECONDS = 0.05
# Twice what SQLite lets its write-ahead log grow to between checkpoints.
_MAX_LOG_BYTES = 8 << 20
# After so many changed rows the thread copies the log into the store, which leaves little of that to the loop.
_COPY_AFTER_ROWS = 4000

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def open_read_only(path: str) -> sqlite3.Connection:
    """Refuses a store that is damaged or of a newer format, and leaves it as it is."""
    connection = sqlite3.connect(_uri(path, "mode=ro"), uri=True)
    try:
        _known_format(connection, path)
    except GpuceError:
        connection.close()
        raise
    return connection


def connect(path: str) -> sqlite3.Connection:
    """To write. On a network file system it uses no locks, which may be missing, and no mapped file, which faults
    when a quota is reached. Other processes must then read a copy.
    """
    alone = disk.on_network(os.path.dirname(path))
    # A journal is left by a kill while the store changes to its write-ahead log. Only a writer can undo that.
    if os.path.exists(path) and not os.path.exists(path + "-journal"):
        # Closing a connection that may write would copy the log into a store that is to be left as it is.
        with closing(sqlite3.connect(_uri(path, "immutable=1" if alone else "mode=ro"), uri=True)) as reader:
            _known_format(reader, path)
    connection = sqlite3.connect(_uri(path, "vfs=unix-none" * alone), uri=True, isolation_level=None)
    if alone:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    if _known_format(connection, path) == 0:
        create_tables(connection)
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
    return connection


def create_tables(connection: sqlite3.Connection, version: int = FORMAT) -> None:
    schema = files(__package__).joinpath(f"formats/{version}.sql").read_text()
    # With this, the file shrinks when jobs are purged.
    shrinking = "PRAGMA auto_vacuum = FULL;" * (version > 1)
    connection.executescript(f"{shrinking} BEGIN; {schema}; PRAGMA user_version = {version}; COMMIT")


def explain(error: sqlite3.Error | OSError, path: str) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if isinstance(error, OSError) or _is_disk_fault(error) or name.startswith("SQLITE_CANTOPEN"):
        return (
            f"cannot write {path} ({error}): the disk is full or failing, or your quota is used up. "
            "Free some space; no job is lost."
        )
    if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return _damaged(path, error)
    return f"cannot use the store {path}: {error}"


def _damaged(path: str, sign: object) -> str:
    return f"the store {path} is damaged ({sign}) and was left as it is. `gpuce repair` saves what it can."


def _is_disk_fault(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR"))


def _uri(path: str, options: str) -> str:
    return f"file:{quote(os.fsencode(path))}?{options}"


def _known_format(connection: sqlite3.Connection, path: str) -> int:
    try:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
    except sqlite3.Error as error:
        raise GpuceError(explain(error, path)) from None
    if version > FORMAT:
        raise GpuceError(
            f"the store {path} has format {version}, and this gpuce knows only up to {FORMAT}. "
            "Upgrade gpuce, or set GPUCE_HOME to another folder."
        )
    return int(version)


class Database:
    """`fail` is called when a write or the disk fails. Memory then knows more than the disk, so it must not return."""

    def __init__(self, path: str, fail: Callable[[str], NoReturn]) -> None:
        self.path = path
        self._fail = fail
        self._syncer = ThreadPoolExecutor(1, "store")
        self._syncing = False
        # Whether the next commit, and the one that is on its way to the disk, have a write that must be waited for.
        self._next_is_awaited = self._this_is_awaited = False
        self._copied_at_rows = 0
        self._is_alone = disk.on_network(os.path.dirname(path))
        self._scheduled: asyncio.TimerHandle | None = None
        # What waits for the next commit, and what waits for the one that is on its way to the disk.
        self._after_next: list[Callable[[], object]] = []
        self._after_this: list[Callable[[], object]] = []
        self._beside: dict[object, Callable[[], object]] = {}
        self._file_writer = ThreadPoolExecutor(1, "beside")
        try:
            self._connection = connect(path)
            self._connection.execute("PRAGMA synchronous = NORMAL")
            self._connection.execute(f"PRAGMA journal_size_limit = {_MAX_LOG_BYTES}")
            self.value("SELECT 1 FROM meta")
            self._log = os.open(path + "-wal", os.O_RDONLY)
        except sqlite3.Error as error:
            raise GpuceError(explain(error, path)) from None
        with suppress(sqlite3.Error):
            # A write that filled the disk has left the log that large.
            if os.fstat(self._log).st_size > _MAX_LOG_BYTES:
                self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def rows(self, query: str, *values: object) -> list[Any]:
        try:
            return self._connection.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            if _is_disk_fault(error):
                # NFS reports a failed write at a later read, and SQLite may then have dropped the open transaction.
                self._fail(explain(error, self.path))
            raise GpuceError(explain(error, self.path)) from error

    def value(self, query: str, *values: object) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(query, *values)
        return rows[0][0] if rows else None

    def parsed(self, document: str) -> Any:
        """A column of JSON. SQLite does not notice if the last page of a long value is spoilt."""
        try:
            return json.loads(document)
        except ValueError:
            raise GpuceError(_damaged(self.path, "a value cannot be read")) from None

    def write(self, statement: str, *values: object) -> None:
        self.write_many(statement, [values])

    def write_many(self, statement: str, rows: Iterable[Sequence[object]], awaited: bool = True) -> None:
        """Without `awaited`, nothing waits for these rows by themselves, but only for a later write."""
        self._next_is_awaited |= awaited
        try:
            if not self._connection.in_transaction:
                self._connection.execute("BEGIN IMMEDIATE")
                self._scheduled = asyncio.get_running_loop().call_later(_LAZY_SECONDS, self._commit)
            self._connection.executemany(statement, rows)
        except sqlite3.Error as error:
            self._fail(explain(error, self.path))

    def write_beside(self, key: object, work: Callable[[], object]) -> None:
        """Has a thread do this file work after the next commit, in place of any other that has the same key.

        Nothing waits for it, and an error in it is ignored.
        """
        self._beside[key] = work

    def after_commit(self, action: Callable[[], object]) -> None:
        """Acts once all that has been written is on the disk. Actions keep their order."""
        if self._next_is_awaited:
            if not self._after_next:
                asyncio.get_running_loop().call_soon(self._commit)
            self._after_next.append(action)
        elif self._syncing and self._this_is_awaited:
            self._after_this.append(action)
        else:
            action()

    async def durable(self) -> None:
        done = asyncio.Event()
        self.after_commit(done.set)
        await done.wait()

    def close(self) -> None:
        try:
            with closing(self._connection):
                self._connection.commit()
                os.fdatasync(self._log)
        except (sqlite3.Error, OSError) as error:
            self._fail(explain(error, self.path))
        self._after_this += self._after_next
        self._next_is_awaited = False
        self._act()
        if self._scheduled is not None:
            self._scheduled.cancel()
        self._start_file_work()
        self._file_writer.shutdown()
        self._syncer.shutdown()
        os.close(self._log)
        self._log = -1

    def _commit(self) -> None:
        """While the disk is busy with one commit, the next goes on gathering."""
        if self._syncing or self._log < 0 or not self._connection.in_transaction:
            return
        if self._scheduled is not None:
            self._scheduled.cancel()
        try:
            self._connection.commit()
        except sqlite3.Error as error:
            self._fail(explain(error, self.path))
        self._syncing, self._after_this, self._after_next = True, self._after_next, []
        self._this_is_awaited, self._next_is_awaited = self._next_is_awaited, False
        self._syncer.submit(self._sync, asyncio.get_running_loop())
        self._start_file_work()
        if not self._is_alone and self._connection.total_changes > self._copied_at_rows + _COPY_AFTER_ROWS:
            self._copied_at_rows = self._connection.total_changes
            self._syncer.submit(self._copy_log)

    def _start_file_work(self) -> None:
        for work in self._beside.values():
            self._file_writer.submit(work)
        self._beside = {}

    def _copy_log(self) -> None:
        """The log can start anew only between two writes, so the loop still makes its own checkpoints."""
        with suppress(sqlite3.Error), closing(sqlite3.connect(_uri(self.path, "mode=rw"), uri=True)) as store:
            store.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _sync(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            os.fdatasync(self._log)
        except OSError as error:
            loop.call_soon_threadsafe(self._fail, explain(error, self.path))
        else:
            loop.call_soon_threadsafe(self._synced)

    def _synced(self) -> None:
        self._act()
        self._syncing = False
        if self._after_next or (self._scheduled and self._scheduled.when() <= time.monotonic()):
            self._commit()

    def _act(self) -> None:
        for action in self._after_this:
            action()
        self._after_this = []
