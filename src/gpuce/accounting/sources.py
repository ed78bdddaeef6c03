"""Every `usage` table of a state folder: each host's store, and then what was imported."""

from __future__ import annotations

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Literal

from gpuce.accounting import imported
from gpuce.accounting.books import book_path
from gpuce.home import Home
from gpuce.model.errors import GpuceError
from gpuce.store.database import explain, open_read_only

# `allocation` is the store of a daemon that shared out a batch job's devices.
Origin = Literal["own", "allocation", "imported"]
# A condition for all queries. It leaves out the imported records of runs that gpuce made itself.
ONCE = "rowid NOT IN repeated"
# Two records with one id are of one run if their times overlap, give or take what clocks may differ by.
SAME_RUN = "system = ?1 AND native_id = ?2 AND started_at <= ?4 + 60 AND ended_at >= ?3 - 60"
_COPY_TRIES = 5


def visit_sources(home: Home, visit: Callable[[sqlite3.Connection, Origin], None]) -> list[str]:
    """Returns a complaint for each store that had to be left out."""
    left_out = []
    with ExitStack() as stack:
        book = None
        if os.path.exists(book_path(home, imported.NAME)):
            book = _begin(stack.enter_context(imported.open_imported(home)))
        hosts = os.path.dirname(home.local)
        for instance in _instances(hosts):
            host, in_allocation, _ = instance.partition("+")
            path = os.path.join(hosts, instance, os.path.basename(home.store))
            if not os.path.exists(path):
                continue
            with tempfile.TemporaryDirectory(prefix="gpuce-") as scratch:
                readable = path if host == os.uname().nodename else _copy(path, scratch)
                if readable is None:
                    left_out.append(
                        f"the jobs of {host} are left out, since its daemon is too busy; try again"
                    )
                    continue
                try:
                    _visit_store(readable, "allocation" if in_allocation else "own", visit, book)
                except sqlite3.Error as error:
                    raise GpuceError(explain(error, path)) from None
                except GpuceError as error:
                    raise GpuceError(str(error).replace(readable, path)) from None
        if book is not None:
            visit(book, "imported")
    return left_out


def _instances(hosts: str) -> list[str]:
    """A folder that may not be read must not pass for an empty one."""
    try:
        return sorted(os.listdir(hosts))
    except FileNotFoundError:
        return []


def _visit_store(
    path: str,
    origin: Origin,
    visit: Callable[[sqlite3.Connection, Origin], None],
    book: sqlite3.Connection | None,
) -> None:
    with closing(_begin(open_read_only(path))) as store:
        if store.execute("PRAGMA user_version").fetchone() == (0,):
            return  # Its daemon is only just creating it.
        visit(store, origin)
        if book is not None:
            runs = store.execute(
                "SELECT system, native_id, started_at, ended_at FROM usage WHERE system != 'local'"
            )
            book.executemany(f"INSERT OR IGNORE INTO repeated SELECT rowid FROM usage WHERE {SAME_RUN}", runs)


def _begin(connection: sqlite3.Connection) -> sqlite3.Connection:
    """All that is then read is of one moment."""
    connection.execute("CREATE TEMP TABLE repeated (id INTEGER PRIMARY KEY)")
    connection.execute("BEGIN")
    return connection


def _copy(path: str, folder: str) -> str | None:
    """Another host's store cannot be opened in place, because WAL's locks are in that host's memory.

    A copy is sound if the log was only appended to meanwhile: SQLite ignores a last commit that is cut off.
    """
    copy = os.path.join(folder, "store.db")
    for _ in range(_COPY_TRIES):
        before = _stamp(path)
        shutil.copyfile(path, copy)
        try:
            shutil.copyfile(path + "-wal", copy + "-wal")
        except FileNotFoundError:
            open(copy + "-wal", "w").close()
        if _stamp(path) == before:
            return copy
    return None


def _stamp(path: str) -> object:
    """Changes with a checkpoint, and when the log starts anew. Opening a file makes NFS ask its server."""
    with open(path, "rb") as store:
        status = os.fstat(store.fileno())
    try:
        with open(path + "-wal", "rb") as log:
            header = log.read(32)
    except FileNotFoundError:
        header = b""
    return status.st_mtime_ns, status.st_size, header
