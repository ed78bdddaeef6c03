"""Where the records from batch systems' own logs are kept.

Runs that gpuce made itself are kept here too. `accounting.sources` leaves them out when they are read, so
it does not matter which of the two learns of a run first.
"""

from __future__ import annotations

import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, closing
from importlib.resources import files
from itertools import chain, groupby, islice
from operator import attrgetter
from typing import Any, NamedTuple

from gpuce.accounting.books import open_book, transaction
from gpuce.accounting.merging import merged, same_run
from gpuce.home import Home
from gpuce.model.usage import SYSTEMS, Usage
from gpuce.store.usage import INSERT, from_rows, read_usage, to_rows

Row = tuple[Any, ...]
NAME = "imported"
_BATCH = 10_000
# With its `utc_offset`.
_INSERT = INSERT.replace("(", "(?, ")
_DELETE = "DELETE FROM usage WHERE system = ? AND native_id = ? AND ended_at = ?"
_OF_JOBS = "system = ? AND native_id IN (SELECT value FROM json_each(?))"


class Added(NamedTuple):
    new: int
    # Imported before.
    known: int
    # Those of the known that this import changed.
    corrected: int


def add_records(home: Home, records: Iterable[Usage]) -> Added:
    """Takes any number in flat memory. If it is interrupted, adding them again completes the work."""
    counts: Counter[str] = Counter()
    remaining = iter(records)
    with open_imported(home) as book:
        book.execute("PRAGMA cache_size = -16000")
        while batch := list(islice(remaining, _BATCH)):
            with transaction(book):
                for system, some in groupby(batch, attrgetter("system")):
                    _add(book, SYSTEMS.get(system, system), list(some), counts)
    return Added(*(counts[name] for name in Added._fields))


def _add(book: sqlite3.Connection, system: str, records: list[Usage], counts: Counter[str]) -> None:
    rows = [_rows(record) for record in records]
    # As they are stored.
    ids = [parts[0][1] for parts in rows]
    jobs: dict[str, dict[float, Usage]] = defaultdict(dict)
    for run in read_usage(book, _OF_JOBS, (system, json.dumps(ids))):
        jobs[run.native_id][run.ended_at] = run
    # By id and end.
    changes: dict[tuple[str, float], list[Row]] = {}
    replaced = []
    for job, record, parts in zip(ids, records, rows, strict=True):
        runs = jobs[job]
        if earlier := runs and list(same_run(record, runs)):
            counts["known"] += 1
            if earlier == [record]:
                continue
            record = merged(earlier[0], *from_rows(parts))
            parts = _rows(record)
            if earlier == [record]:
                continue
            counts["corrected"] += earlier != [record._replace(utc_offset=earlier[0].utc_offset)]
            for run in earlier:
                del runs[run.ended_at]
                changes.pop((job, run.ended_at), None)
                replaced.append((system, job, run.ended_at))
        else:
            counts["new"] += 1
        runs[record.ended_at] = record
        changes[job, record.ended_at] = parts
    book.executemany(_DELETE, replaced)
    book.executemany(_INSERT, chain.from_iterable(changes.values()))


def _rows(record: Usage) -> list[Row]:
    return [(*row, record.utc_offset) for row in to_rows(record)]


def open_imported(home: Home) -> AbstractContextManager[sqlite3.Connection]:
    """It has the `usage` table of a store, with one more column."""
    with closing(sqlite3.connect(":memory:")) as store:
        store.executescript(files("gpuce.store").joinpath("schema.sql").read_text())
        schema = [sql for (sql,) in store.execute("SELECT sql FROM sqlite_master WHERE tbl_name = 'usage'")]
    unique = "CREATE UNIQUE INDEX usage_by_id ON usage (system, native_id, ended_at, part)"
    return open_book(home, NAME, [*schema, unique], ["ALTER TABLE usage ADD COLUMN utc_offset INTEGER"])
