"""Making a store from a backup fit to be used, although the world has gone on since. These block."""

from __future__ import annotations

import json
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from gpuce.model.job import StoredJob, Submission
from gpuce.store.identities import Lease
from gpuce.store.repair import hold_waiting_jobs

_HELD = "held when a backup was restored, since it may have been cancelled; `gpuce release` lets it start"
_LOST = "it may have run since the backup that was restored, and nothing shows; `gpuce retry` runs it"
# Lists in `meta`, whose rows are told apart by their first value.
_JOINED = "bans", "leases"
_CARRY_OVER_JOBS = """
    CREATE TEMP TABLE newer AS SELECT id FROM later.submissions
        WHERE whole AND id >= coalesce((SELECT value + 0 FROM main.meta WHERE name = 'next_id'), 1);
    CREATE TEMP TABLE carried AS SELECT id FROM later.jobs WHERE submission IN newer OR (
        life IS NOT NULL AND (SELECT json_extract(document, '$.tag') FROM later.submissions WHERE id = submission)
            = (SELECT json_extract(document, '$.tag') FROM main.submissions WHERE id = submission AND whole)
    );
    -- A key that has been used again since a purge stays with its newer submission.
    UPDATE main.submissions SET key = key || '.' || id
        WHERE key IN (SELECT key FROM later.submissions WHERE id IN newer);
    INSERT INTO main.submissions SELECT * FROM later.submissions WHERE id IN newer;
    INSERT INTO main.dependencies SELECT * FROM later.dependencies WHERE submission IN newer;
    DELETE FROM main.jobs WHERE id IN carried;
    INSERT INTO main.jobs SELECT * FROM later.jobs WHERE id IN carried;
    INSERT OR REPLACE INTO main.attempts SELECT * FROM later.attempts WHERE job IN carried;
    INSERT OR REPLACE INTO main.events SELECT * FROM later.events WHERE job IN carried;
    INSERT OR IGNORE INTO main.chores SELECT * FROM later.chores WHERE subject IN carried OR subject IN newer
"""

# Whether the files would still show that a job has run. It is told whether the job has an open attempt.
HasEvidence = Callable[[StoredJob, bool], bool]


class Rewound(NamedTuple):
    held: int
    lost: int


def rewind(path: str, later: str | None, same_queue: bool, has_evidence: HasEvidence) -> Rewound:
    """`later` is a sound copy of the store that this one replaces, which may be of another queue."""
    with closing(sqlite3.connect(path)) as store:
        store.execute("ATTACH ? AS later", [later or ":memory:"])
        with store:
            # A token may have been revoked since.
            store.execute("DELETE FROM main.tokens")
            if later is not None:
                _carry_over(store)
                if same_queue:
                    _carry_over_jobs(store)
            _count_no_attempt_twice(store, later is not None)
            lost = _lose_unwitnessed(store, has_evidence)
            return Rewound(hold_waiting_jobs(store, _HELD), lost)


def leaseholders(path: str) -> dict[int, str]:
    """The subject that holds each leased uid."""
    with closing(sqlite3.connect(path)) as store:
        values = store.execute("SELECT value FROM meta WHERE name = 'leases'").fetchall()
    leases = [Lease(*row) for (value,) in values for row in json.loads(value)]
    return {lease.uid: lease.subject for lease in leases}


def _carry_over(store: sqlite3.Connection) -> None:
    """What has happened outside the queue cannot be taken back."""
    store.execute("INSERT INTO main.tokens SELECT * FROM later.tokens")
    # A run's rows must stay together.
    store.execute("""
        INSERT INTO main.usage SELECT * FROM later.usage AS new WHERE NOT EXISTS (
            SELECT 1 FROM main.usage
            WHERE (user, vo, model, target, ended_at, started_at, part, native_id) IS
                (new.user, new.vo, new.model, new.target, new.ended_at, new.started_at, new.part, new.native_id)
        ) ORDER BY rowid
    """)
    store.execute("INSERT OR REPLACE INTO main.meta SELECT * FROM later.meta WHERE name = 'site_files'")
    for name in _JOINED:
        query = "SELECT value FROM main.meta WHERE name = ?1 UNION ALL SELECT value FROM later.meta WHERE name = ?1"
        rows = {row[0]: row for (value,) in store.execute(query, [name]) for row in json.loads(value)}
        store.execute(
            "INSERT OR REPLACE INTO main.meta VALUES (?, ?)", (name, json.dumps(list(rows.values())))
        )


def _carry_over_jobs(store: sqlite3.Connection) -> None:
    """Newer submissions and open attempts. A site would not believe the times and devices in their files."""
    for statement in _CARRY_OVER_JOBS.split(";"):
        store.execute(statement)


def _count_no_attempt_twice(store: sqlite3.Connection, has_later: bool) -> None:
    """One that has ended since may be in the accounts, or have been published, with the daemon's own times."""
    still_open = """AND NOT EXISTS (
        SELECT 1 FROM later.jobs AS now WHERE now.id = jobs.id
        AND json_extract(now.life, '$.opened_at') = json_extract(jobs.life, '$.opened_at')
    )"""
    store.execute(
        "UPDATE main.jobs SET life = json_set(life, '$.from_files', json('true')) WHERE life IS NOT NULL "
        + still_open * has_later
    )


def _lose_unwitnessed(store: sqlite3.Connection, has_evidence: HasEvidence) -> int:
    @lru_cache(maxsize=1)
    def submission(first_id: int) -> Submission:
        (document,) = store.execute("SELECT document FROM submissions WHERE id = ?", [first_id]).fetchone()
        return msgspec.convert(json.loads(document), Submission)

    lost, now = 0, time.time()
    query = "SELECT id, submission, life IS NOT NULL, details FROM jobs WHERE ended_at IS NULL ORDER BY id"
    for job, first_id, is_open, text in store.execute(query).fetchall():
        details: dict[str, Any] = json.loads(text)
        if has_evidence(StoredJob(id=job, submission=submission(first_id), name="", **details), is_open):
            continue
        lost += 1
        details |= {"reason": _LOST, "reason_code": "lost"}
        store.execute(
            "UPDATE jobs SET state = 'lost', lane = NULL, life = NULL, ended_at = ?, details = ? WHERE id = ?",
            (now, json.dumps(details), job),
        )
        if is_open:
            store.execute(
                "UPDATE attempts SET receipt = json_set(receipt, '$.ended_at', ?) WHERE job = ? AND serial = ?",
                (now, job, details["serial"]),
            )
    return lost
