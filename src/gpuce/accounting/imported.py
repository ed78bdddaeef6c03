"""Where the records from batch systems' own logs are kept.

Runs that gpuce made itself are kept here too. `accounting.sources` leaves them out when they are read, so
it does not matter which of the two learns of a run first.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable
from contextlib import AbstractContextManager, closing
from importlib.resources import files
from itertools import islice
from typing import NamedTuple

from gpuce.accounting.books import open_book, transaction
from gpuce.home import Home
from gpuce.model.usage import Usage
from gpuce.store.usage import INSERT, to_rows

NAME = "imported"
_BATCH = 10_000


class Added(NamedTuple):
    new: int
    # Imported before: the same system, id and end.
    known: int


def add_records(home: Home, records: Iterable[Usage]) -> Added:
    """Takes any number in flat memory. If it is interrupted, adding them again completes the work."""
    new = total = 0
    remaining = iter(records)
    with open_imported(home) as book:
        cursor = book.execute("PRAGMA cache_size = -16000")
        while batch := [to_rows(record) for record in islice(remaining, _BATCH)]:
            total += len(batch)
            with transaction(book):
                for rows in batch:
                    if cursor.execute(INSERT, rows[0]).rowcount:
                        new += 1
                        if len(rows) > 1:
                            cursor.executemany(INSERT, rows[1:])
    return Added(new, total - new)


def open_imported(home: Home) -> AbstractContextManager[sqlite3.Connection]:
    """It has the same `usage` table as a store."""
    with closing(sqlite3.connect(":memory:")) as store:
        store.executescript(files("gpuce.store").joinpath("schema.sql").read_text())
        schema = [sql for (sql,) in store.execute("SELECT sql FROM sqlite_master WHERE tbl_name = 'usage'")]
    unique = "CREATE UNIQUE INDEX usage_by_id ON usage (system, native_id, ended_at, part)"
    return open_book(home, NAME, [*schema, unique])
