"""What APEL has been told, and the messages that are written but not yet in SSM's queue."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from gpuce.home import Home
from gpuce.model.usage import RunUsage
from gpuce.store.accounts.files import open_accounts, transaction
from gpuce.store.accounts.merging import ZONE_RANGE, ZONE_STEP
from gpuce.store.accounts.records import UsageRecords
from gpuce.store.accounts.sources import SAME_RUN

_FORMAT_1 = (
    "CREATE TABLE pending (staged BLOB PRIMARY KEY, layout TEXT NOT NULL)",
    """CREATE TABLE runs (
        system TEXT, native_id TEXT, started_at REAL, ended_at REAL, site TEXT, kind TEXT, origin TEXT,
        PRIMARY KEY (system, native_id, site, kind, ended_at)
    ) WITHOUT ROWID""",
    "CREATE TABLE months (site TEXT, kind TEXT, month TEXT, digest TEXT, PRIMARY KEY (site, kind, month))",
)
# A run may have been published from its batch system's log before gpuce's own record of it was made.
_PUBLISHED = (
    f"SELECT 1 FROM runs WHERE {SAME_RUN} AND site = ?5 AND kind = ?6 AND (ended_at = ?4 OR origin != ?7)"
)
# Published runs that may be this one, as it was read in another time zone.
_SHIFTED = f"""
    SELECT ended_at FROM runs WHERE system = ?1 AND native_id = ?2 AND site = ?5 AND kind = ?6 AND origin = ?7
    AND ended_at BETWEEN ?4 - {ZONE_RANGE} AND ?4 + {ZONE_RANGE} AND (ended_at - ?4) % {ZONE_STEP} = 0
"""
_MOVE = """
    UPDATE runs SET started_at = ?3, ended_at = ?4
    WHERE (system, native_id, site, kind, ended_at) = (?1, ?2, ?5, ?6, ?7)
"""


@contextmanager
def open_published(home: Home) -> Iterator[Published]:
    with open_accounts(home, "published", _FORMAT_1) as connection:
        yield Published(connection)


class Published:
    """`kind` is one of APEL's kinds of record. Every change belongs in a `transaction`."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def transaction(self) -> AbstractContextManager[None]:
        return transaction(self._connection)

    def add_run(self, site: str, kind: str, run: RunUsage, source: UsageRecords) -> bool:
        """False if it was published before."""
        row = run.system, run.native_id, run.started_at, run.ended_at, site, kind, source.origin
        if self._connection.execute(_PUBLISHED, row).fetchone():
            return False
        if source.origin == "imported" and run.system == "slurm":
            # The server would keep a job with a corrected end beside the first, and count both.
            for (ended_at,) in self._connection.execute(_SHIFTED, row).fetchall():
                if not source.has_run(run.system, run.native_id, ended_at):
                    self._connection.execute(_MOVE, (*row[:-1], ended_at))
                    return False
        self._connection.execute("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        return True

    def add_month(self, site: str, kind: str, month: str, digest: str) -> bool:
        """False if the month's records had this digest when they were last published."""
        row = site, kind, month, digest
        query = "SELECT 1 FROM months WHERE (site, kind, month, digest) = (?, ?, ?, ?)"
        if self._connection.execute(query, row).fetchone():
            return False
        self._connection.execute("INSERT OR REPLACE INTO months VALUES (?, ?, ?, ?)", row)
        return True

    def add_pending(self, path: str, layout: str) -> None:
        self._connection.execute("INSERT INTO pending VALUES (?, ?)", (os.fsencode(path), layout))

    def pending(self) -> list[tuple[str, str]]:
        """Each message's path and its queue's layout, the oldest first."""
        rows = self._connection.execute("SELECT staged, layout FROM pending ORDER BY rowid")
        return [(os.fsdecode(path), layout) for path, layout in rows]

    def clear_pending(self) -> None:
        self._connection.execute("DELETE FROM pending")
