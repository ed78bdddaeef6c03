"""Whole copies of the SQLite files, made while they are in use. These block."""

from __future__ import annotations

import json
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing

import msgspec

from gpuce.model.errors import GpuceError
from gpuce.model.job import Submission
from gpuce.store import snapshots
from gpuce.store.database import explain, open_read_only
from gpuce.store.migration import migrate
from gpuce.store.repair import is_sound

_WAIT_SECONDS = 120


def copy_store(path: str, copy: str, in_place: bool) -> None:
    """As it was at one moment, in today's format. Reading a write-ahead log keeps no writer waiting."""
    with tempfile.TemporaryDirectory(dir=os.path.dirname(copy)) as scratch:
        if (readable := path if in_place else snapshots.copy(path, scratch)) is None:
            raise GpuceError(f"the store {path} changes too fast to be copied over a network; try again")
        _copy(open_read_only(readable), path, copy)
    migrate(copy)


def copy_accounts(path: str, copy: str) -> None:
    _copy(sqlite3.connect(path, timeout=_WAIT_SECONDS), path, copy)


def submissions_in(copy: str) -> Iterator[Submission]:
    with closing(sqlite3.connect(copy)) as store:
        for (document,) in store.execute("SELECT document FROM submissions"):
            yield msgspec.convert(json.loads(document), Submission)


def count_jobs(copy: str) -> int:
    with closing(sqlite3.connect(copy)) as store:
        return int(store.execute("SELECT coalesce(sum(count), 0) FROM totals").fetchone()[0])


def count_rows(path: str) -> int | None:
    """In all its tables. None for a file that is absent or damaged."""
    if not (os.path.exists(path) and is_sound(path)):
        return None
    with closing(sqlite3.connect(path, timeout=_WAIT_SECONDS)) as file:
        tables = file.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall()
        return sum(file.execute(f'SELECT count(*) FROM "{table}"').fetchone()[0] for (table,) in tables)


def _copy(source: sqlite3.Connection, path: str, copy: str) -> None:
    try:
        with closing(source), closing(sqlite3.connect(copy)) as copied:
            source.backup(copied)
    except sqlite3.Error as error:
        raise GpuceError(f"no backup was made: {explain(error, f'{path} or its copy {copy}')}") from None
    if not is_sound(copy):
        raise GpuceError(f"no backup was made, since {path} is damaged")
