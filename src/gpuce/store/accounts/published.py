"""What APEL has been told, and the messages that are written but not yet in SSM's queue."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from gpuce.home import Home
from gpuce.model.usage import RunUsage
from gpuce.store.accounts.files import open_accounts, transaction
from gpuce.store.accounts.merging import ZONE_RANGE, ZONE_STEP
from gpuce.store.accounts.records import UsageRecords
from gpuce.store.usage import SAME_RUN

_FORMAT_1 = (
    "CREATE TABLE pending (staged BLOB PRIMARY KEY, layout TEXT NOT NULL)",
    """CREATE TABLE runs (
        system TEXT, native_id TEXT, started_at REAL, ended_at REAL, site TEXT, kind TEXT, origin TEXT,
        PRIMARY KEY (system, native_id, site, kind, ended_at)
    ) WITHOUT ROWID""",
    "CREATE TABLE months (site TEXT, kind TEXT, month TEXT, digest TEXT, PRIMARY KEY (site, kind, month))",
)
_FORMAT_2 = (
    # `unchecked` runs were sent by 0.1.1. They become `doubtful` once one of its messages is known to be bad.
    "ALTER TABLE runs ADD COLUMN state TEXT NOT NULL DEFAULT 'unchecked'",
    # The end that the server has, if the run has since been imported in another zone.
    "ALTER TABLE runs ADD COLUMN sent_end REAL",
    "CREATE INDEX runs_by_id ON runs (native_id COLLATE NOCASE)",
    "ALTER TABLE months RENAME TO record_sets",
    "ALTER TABLE record_sets RENAME COLUMN month TO name",
    "ALTER TABLE record_sets ADD COLUMN records TEXT",
)
# In `record_sets`, the kind of a month whose summaries are held back, under whatever name the site publishes.
_DOUBTED = "doubted"
# A run may have been published from its batch system's log before gpuce's own record of it was made.
_OF_RUN = f"{SAME_RUN} AND site = ?5 AND kind = ?6 AND (ended_at = ?4 OR origin != ?7)"
# Published runs that may be this one, as it was read in another time zone.
_SHIFTED = f"""
    SELECT ended_at FROM runs WHERE system = ?1 AND native_id = ?2 AND site = ?5 AND kind = ?6 AND origin = ?7
    AND ended_at BETWEEN ?4 - {ZONE_RANGE} AND ?4 + {ZONE_RANGE} AND (ended_at - ?4) % {ZONE_STEP} = 0
"""
_MOVE = """
    UPDATE runs SET started_at = ?3, ended_at = ?4, sent_end = ifnull(sent_end, ended_at)
    WHERE (system, native_id, site, kind, ended_at) = (?1, ?2, ?5, ?6, ?7)
"""
_RIVAL = """
    SELECT 1 FROM runs INDEXED BY runs_by_id WHERE native_id = ? COLLATE NOCASE AND site = ? AND kind = 'jobs'
    AND CAST(ifnull(sent_end, ended_at) AS INTEGER) = ?
"""


class SentRun(NamedTuple):
    ended_at: float
    state: str


class RecordSet(NamedTuple):
    """Records that are replaced together: those of a month, or of a corrected run."""

    # Changes when they are to be sent again.
    digest: str
    # As the server has them. 0.1.1 did not keep them.
    records: Sequence[Mapping[str, object]] | None


@contextmanager
def open_published(home: Home, site: str) -> Iterator[Published]:
    with open_accounts(home, "published", _FORMAT_1, _FORMAT_2) as connection:
        yield Published(connection, site)


def doubt_months(home: Home, months: Iterable[str]) -> None:
    """The server's summaries of these may count runs that the accounts have lost."""
    with open_published(home, "") as published, published.transaction():
        for month in months:
            published.keep_record_set(_DOUBTED, month, RecordSet("", []))


class Published:
    """Under one site's name. `kind` is one of APEL's kinds of record. Every change belongs in a `transaction`."""

    def __init__(self, connection: sqlite3.Connection, site: str) -> None:
        self._connection = connection
        self._site = site

    def transaction(self) -> AbstractContextManager[None]:
        return transaction(self._connection)

    def sent_run(self, kind: str, run: RunUsage, source: UsageRecords) -> SentRun | None:
        """A run that has since been imported in another zone is recognised, and noted under its new times."""
        row = self._row(kind, run, source)
        query = f"SELECT ifnull(sent_end, ended_at), state FROM runs WHERE {_OF_RUN}"
        found = self._connection.execute(query, row).fetchone()
        if not found and source.origin == "imported" and run.system == "slurm" and not source.corrected:
            # The server would keep a job with a corrected end beside the first, and count both.
            for (ended_at,) in self._connection.execute(_SHIFTED, row).fetchall():
                if not source.has_run(run.system, run.native_id, ended_at):
                    self._connection.execute(_MOVE, (*row[:-1], ended_at))
                    return self.sent_run(kind, run, source)
        return found and SentRun(*found)

    def add_run(self, kind: str, run: RunUsage, source: UsageRecords, sent: SentRun | None) -> None:
        """`sent` is what `sent_run` says of it."""
        row = self._row(kind, run, source)
        if sent:
            self._connection.execute(f"UPDATE runs SET state = 'sent' WHERE {_OF_RUN}", row)
        else:
            self._connection.execute(
                "INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, 'sent', NULL)", row
            )

    def has_job(self, native_id: str, end: int) -> bool:
        """Whether the server has a job under that key."""
        return self._connection.execute(_RIVAL, (native_id, self._site, end)).fetchone() is not None

    def doubt_unchecked_jobs(self) -> None:
        self._connection.execute(
            "UPDATE runs SET state = 'doubtful' WHERE site = ? AND kind = 'jobs' AND state = 'unchecked'",
            [self._site],
        )

    def record_sets(self, kind: str) -> dict[str, RecordSet]:
        query = "SELECT name, digest, records FROM record_sets WHERE site = ? AND kind = ?"
        rows = self._connection.execute(query, (self._site, kind))
        return {name: RecordSet(digest, records and json.loads(records)) for name, digest, records in rows}

    def keep_record_set(self, kind: str, name: str, kept: RecordSet) -> None:
        row = self._site, kind, name, kept.digest, json.dumps(kept.records)
        self._connection.execute("INSERT OR REPLACE INTO record_sets VALUES (?, ?, ?, ?, ?)", row)

    def doubted_months(self) -> set[str]:
        query = "SELECT name FROM record_sets WHERE kind = ?"
        return {month for (month,) in self._connection.execute(query, [_DOUBTED])}

    def trust_month(self, month: str) -> None:
        self._connection.execute("DELETE FROM record_sets WHERE kind = ? AND name = ?", (_DOUBTED, month))

    def add_pending(self, path: str, layout: str) -> None:
        self._connection.execute("INSERT INTO pending VALUES (?, ?)", (os.fsencode(path), layout))

    def pending(self) -> list[tuple[str, str]]:
        """Each message's path and its queue's layout, the oldest first."""
        rows = self._connection.execute("SELECT staged, layout FROM pending ORDER BY rowid")
        return [(os.fsdecode(path), layout) for path, layout in rows]

    def clear_pending(self) -> None:
        self._connection.execute("DELETE FROM pending")

    def _row(self, kind: str, run: RunUsage, source: UsageRecords) -> tuple[object, ...]:
        return run.system, run.native_id, run.started_at, run.ended_at, self._site, kind, source.origin
