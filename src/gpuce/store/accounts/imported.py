"""Where the records from batch systems' own logs are kept.

Runs that gpuce made itself are kept here too. `sources` leaves them out when they are read, so
it does not matter which of the two learns of a run first.
"""

from __future__ import annotations

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

from gpuce.home import Home
from gpuce.model.usage import RunUsage
from gpuce.store.accounts.faults import UNREPORTABLE
from gpuce.store.accounts.files import open_accounts, transaction
from gpuce.store.accounts.merging import merged, same_run
from gpuce.store.usage import OWN_EXTRAS, from_rows, insert, to_rows

_Row = tuple[Any, ...]
NAME = "imported"
_BATCH = 10_000
# The `usage` table of a store, with one more index, and with `utc_offset` in place of `verified`.
_FORMAT_1 = (
    """CREATE TABLE usage (
        system TEXT NOT NULL, native_id TEXT NOT NULL, target TEXT NOT NULL, user TEXT NOT NULL,
        started_at REAL NOT NULL, ended_at REAL NOT NULL, queue TEXT, vo TEXT, subject TEXT,
        cpus INTEGER, nodes INTEGER, cpu_seconds REAL, host_memory_bytes INTEGER,
        part INTEGER NOT NULL, model TEXT, devices REAL NOT NULL, kind TEXT NOT NULL,
        measured_seconds REAL NOT NULL, used_seconds REAL NOT NULL, energy_joules REAL
    )""",
    "CREATE INDEX usage_in_batch ON usage (system) WHERE system != 'local'",
    """CREATE INDEX usage_by_group ON usage (
        user, vo, model, target, ended_at, started_at, part, devices, measured_seconds, used_seconds, energy_joules
    )""",
    "CREATE UNIQUE INDEX usage_by_id ON usage (system, native_id, ended_at, part)",
)
_FORMAT_2 = (
    "ALTER TABLE usage ADD COLUMN utc_offset INTEGER",
    f"CREATE INDEX usage_unreportable ON usage (part) WHERE {UNREPORTABLE}",
)
_INSERT = insert("utc_offset")
_DELETE = "DELETE FROM usage WHERE system = ? AND native_id = ? AND ended_at = ?"
_OF_JOBS = (
    "SELECT * FROM usage WHERE system = ? AND native_id IN (SELECT value FROM json_each(?)) ORDER BY rowid"
)


class ImportCounts(NamedTuple):
    new: int
    # Imported before.
    known: int
    # Those of the known that this import changed.
    corrected: int


def add_records(home: Home, records: Iterable[RunUsage]) -> ImportCounts:
    """Takes any number in flat memory. If it is interrupted, adding them again completes the work."""
    counts: Counter[str] = Counter()
    remaining = iter(records)
    with open_imported(home) as connection:
        connection.execute("PRAGMA cache_size = -16000")
        while batch := [to_rows(record, record.utc_offset) for record in islice(remaining, _BATCH)]:
            with transaction(connection):
                for system, some in groupby(batch, lambda rows: rows[0][0]):
                    _add(connection, system, list(some), counts)
    return ImportCounts(*(counts[name] for name in ImportCounts._fields))


def _add(
    connection: sqlite3.Connection, system: str, records: list[list[_Row]], counts: Counter[str]
) -> None:
    """Nearly every record is a job's first, or is stored just as it is. Only the others need comparing."""
    ids = [rows[0][1] for rows in records]
    stored = connection.execute(_OF_JOBS, (system, json.dumps(ids))).fetchall()
    mentions = Counter(chain(ids, (row[1] for row in stored)))
    as_stored = set(stored)
    first, others = [], []
    for job, rows in zip(ids, records, strict=True):
        if mentions[job] == 1:
            first.append(rows)
        elif mentions[job] > len(rows) + 1 or not as_stored.issuperset(rows):
            others.append(rows)
    counts.update(new=len(first), known=len(records) - len(first) - len(others))
    connection.executemany(_INSERT, chain.from_iterable(first))
    jobs: dict[str, dict[float, RunUsage]] = {rows[0][1]: {} for rows in others}
    for run in from_rows(row for row in stored if row[1] in jobs):
        jobs[run.native_id][run.ended_at] = run
    for rows in others:
        (record,) = from_rows(rows)
        counts.update(_reconcile(connection, record, jobs[record.native_id]))


def _reconcile(connection: sqlite3.Connection, record: RunUsage, runs: dict[float, RunUsage]) -> list[str]:
    """With its job's `runs`, which are kept as they are stored. Returns the counts that it adds to."""
    earlier = list(same_run(record, runs))
    kept = merged(earlier[0], record) if earlier else record
    if earlier != [kept]:
        for run in earlier:
            connection.execute(_DELETE, (run.system, run.native_id, run.ended_at))
            del runs[run.ended_at]
        connection.executemany(_INSERT, to_rows(kept, kept.utc_offset))
        runs[kept.ended_at] = kept
    if not earlier:
        return ["new"]
    unchanged = earlier == [kept._replace(utc_offset=earlier[0].utc_offset)]
    return ["known"] if unchanged else ["known", "corrected"]


def table_of(runs: Iterable[RunUsage]) -> sqlite3.Connection:
    """A `usage` table in memory, to be asked what any other is."""
    connection = sqlite3.connect(":memory:")
    for statement in *_FORMAT_1[:-1], *(f"ALTER TABLE usage ADD COLUMN {name}" for name in OWN_EXTRAS):
        connection.execute(statement)
    rows = (row for run in runs for row in to_rows(run, *(getattr(run, name) for name in OWN_EXTRAS)))
    connection.executemany(insert(*OWN_EXTRAS), rows)
    connection.commit()
    return connection


def open_imported(home: Home) -> AbstractContextManager[sqlite3.Connection]:
    return open_accounts(home, NAME, _FORMAT_1, _FORMAT_2)
