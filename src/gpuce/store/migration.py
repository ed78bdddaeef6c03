"""From format 1 to format 2.

The new store is built in a file of its own. SQLite then copies it over the old one in a single transaction, so a
kill at any moment leaves one format or the other, whole.
"""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any

import msgspec

from gpuce.model.errors import GpuceError
from gpuce.model.job import Submission
from gpuce.model.life import Life, Phase, StopRequest
from gpuce.model.states import ON_REQUEST
from gpuce.store.database import FORMAT, connect, create_tables, explain, to_json
from gpuce.store.jobs import INSERT_JOB, life_document
from gpuce.store.lanes import lane_of
from gpuce.store.submissions import INSERT, Key, to_row

_UNCHANGED = "meta", "dependencies", "attempts", "events", "tokens", "usage"


def migrate(path: str) -> None:
    """Does nothing to a store of today's format."""
    draft = path + ".migrating"
    try:
        with closing(connect(path)) as old:
            _remove(draft)
            if old.execute("PRAGMA user_version").fetchone()[0] < FORMAT:
                with closing(sqlite3.connect(draft)) as new:
                    convert(old, new)
                    new.backup(old)
    except sqlite3.Error as error:
        raise GpuceError(explain(error, path)) from None
    finally:
        _remove(draft)


def convert(old: sqlite3.Connection, new: sqlite3.Connection) -> None:
    new.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
    create_tables(new)
    with new:
        for _, key, fingerprint, document in old.execute("SELECT * FROM submissions"):
            new.execute(INSERT, to_row(_submission(document), Key(key, fingerprint), whole=True))
        for table in _UNCHANGED:
            rows = old.execute(f"SELECT * FROM {table}")
            columns = [column[0] for column in rows.description]
            places = ", ".join("?" * len(columns))
            new.executemany(f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({places})", rows)
        new.executemany(INSERT_JOB, _jobs(old))
        new.execute("""
            INSERT INTO chores SELECT 'forget_variables', id, '' FROM submissions WHERE id NOT IN (
                SELECT submission FROM tallies JOIN submissions ON id = submission
                WHERE state IN ('waiting', 'held', 'running', 'suspended')
                    OR (state != 'succeeded' AND json_extract(document, '$.spec.foreground') IS NULL)
            )
        """)


def _submission(document: str) -> Submission:
    fields = json.loads(document)
    terms = fields.setdefault("terms", {})
    fields["pool"] = terms.get("cluster") or terms.get("master") or ",".join(terms.get("allowed", ()))
    return msgspec.convert(fields, Submission)


def _jobs(old: sqlite3.Connection) -> Iterator[tuple[object, ...]]:
    @lru_cache(maxsize=1)
    def lane(first_id: int) -> int:
        return lane_of(
            _submission(*old.execute("SELECT document FROM submissions WHERE id = ?", [first_id]).fetchone())
        )

    for row in old.execute("SELECT * FROM jobs"):
        (
            job_id,
            submission,
            uid,
            subject,
            vo,
            target,
            name,
            priority,
            variant,
            state,
            _,
            is_open,
            ended_at,
            rest,
        ) = row
        details = json.loads(rest)
        handle, cancelling = details.pop("handle", {}), details.pop("cancelling", False)
        life = _life(target, state, details.get("native_id"), handle, cancelling) if is_open else None
        ready = state == "waiting" and not is_open and not details.get("blocked")
        yield (
            *(job_id, submission, uid, subject, vo, priority, state),
            *(lane(submission) if ready else None, life_document(life), ended_at, None, to_json(details)),
            *("", name, variant),
        )


def _life(target: str, state: str, native_id: str | None, handle: dict[str, Any], cancelling: bool) -> Life:
    reason = handle.pop("cancel_reason", ON_REQUEST)
    stop = StopRequest("cancelled", reason) if cancelling else None
    if handle.get("timed_out_at") and not cancelling:
        stop = StopRequest("timeout", "it reached its time limit")
    if state == "waiting":
        phase = Phase.OFFERED if native_id is None else Phase.QUEUED
    else:
        # Format 1 does not say whether a batch job's shepherd has been heard of.
        phase = Phase.STARTING if state == "running" and "batch" in handle else Phase(state)
    return Life(target=target, handle=handle, opened_at=handle.pop("at", 0), phase=phase, stop=stop)


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
