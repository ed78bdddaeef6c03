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
from gpuce.store import journal
from gpuce.store.identities import OF_KIND, Lease
from gpuce.store.repair import hold_waiting_jobs

_HELD = "held when a backup was restored, since it may have been cancelled; `gpuce release` lets it start"
_LOST = "it may have run since the backup that was restored, and nothing shows; `gpuce retry` runs it"
_CARRY_OVER_LINES = "INSERT INTO main.unjournalled (line) SELECT line FROM later.unjournalled ORDER BY number"
_CARRY_OVER_JOBS = """
    CREATE TEMP TABLE newer AS SELECT id FROM later.submissions
        WHERE whole AND id >= coalesce((SELECT value + 0 FROM main.meta WHERE name = 'next_id'), 1);
    CREATE TEMP TABLE in_both AS SELECT id FROM later.submissions AS new
        WHERE id IN (
            SELECT submission FROM later.jobs WHERE life IS NOT NULL UNION SELECT submission FROM later.allocations
        ) AND json_extract(document, '$.tag')
            = (SELECT json_extract(document, '$.tag') FROM main.submissions WHERE id = new.id AND whole);
    CREATE TEMP TABLE carried AS SELECT id FROM later.jobs
        WHERE submission IN newer OR (life IS NOT NULL AND submission IN in_both);
    -- A key that has been used again since a purge stays with its newer submission.
    UPDATE main.submissions SET key = key || '.' || id
        WHERE key IN (SELECT key FROM later.submissions WHERE id IN newer);
    INSERT INTO main.submissions SELECT * FROM later.submissions WHERE id IN newer;
    INSERT INTO main.dependencies SELECT * FROM later.dependencies WHERE submission IN newer;
    DELETE FROM main.jobs WHERE id IN carried;
    INSERT INTO main.jobs SELECT * FROM later.jobs WHERE id IN carried;
    INSERT OR REPLACE INTO main.attempts SELECT * FROM later.attempts WHERE job IN carried;
    INSERT OR REPLACE INTO main.events SELECT * FROM later.events WHERE job IN carried;
    DELETE FROM main.allocations WHERE submission IN in_both
        AND submission IN (SELECT submission FROM later.allocations);
    INSERT OR REPLACE INTO main.allocations SELECT * FROM later.allocations
        WHERE submission IN newer OR submission IN in_both;
    INSERT OR IGNORE INTO main.chores SELECT * FROM later.chores WHERE subject IN carried OR subject IN newer
"""

# Whether the files would still show that a job has run. It is told whether the job has an open attempt.
HasEvidence = Callable[[StoredJob, bool], bool]


class Rewound(NamedTuple):
    held: int
    lost: int


class Since(NamedTuple):
    """What there is to show for the time since a backup was made."""

    made_at: float
    journal_path: str
    # A sound copy of the store that is being replaced, which may be of another queue.
    store: str | None = None
    same_queue: bool = False

    def is_repeated(self, change: journal.Change) -> bool:
        """A lease that has ended comes back, since its holder's variables may be restored to its account."""
        if change.kind == "usage":
            return True
        return change.at >= self.made_at and not (change.kind == "lease" and change.value[1] is None)


def rewind(path: str, since: Since, has_evidence: HasEvidence) -> Rewound:
    with closing(sqlite3.connect(path)) as store:
        store.execute("ATTACH ? AS later", [since.store or ":memory:"])
        with store:
            # A token may have been revoked since.
            store.execute("DELETE FROM main.tokens")
            if since.store is not None:
                store.execute(_CARRY_OVER_LINES)
            journal.replay(store, since.journal_path, since.is_repeated)
            if since.store is not None:
                _carry_over(store)
                if since.same_queue:
                    _carry_over_jobs(store)
            lost = _lose_unwitnessed(store, has_evidence)
            return Rewound(hold_waiting_jobs(store, _HELD), lost)


def leaseholders(path: str) -> dict[int, str]:
    """The subject that holds each leased uid."""
    with closing(sqlite3.connect(path)) as store:
        leases = [Lease(*json.loads(document)) for (document,) in store.execute(OF_KIND, ["lease"])]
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
    store.execute("INSERT OR REPLACE INTO main.identities SELECT * FROM later.identities ORDER BY rowid")


def _carry_over_jobs(store: sqlite3.Connection) -> None:
    """Newer submissions and open attempts. A site would not believe the times and devices in their files."""
    for statement in _CARRY_OVER_JOBS.split(";"):
        store.execute(statement)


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
