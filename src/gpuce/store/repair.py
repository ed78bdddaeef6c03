"""Making a sound store out of a damaged one. The damaged files are kept, and no job can run twice for it."""

from __future__ import annotations

import json
import os
import shutil
import sqlite3
import tempfile
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from gpuce.home import Home
from gpuce.model.errors import Refused
from gpuce.store import journal, names
from gpuce.store.database import FORMAT, create_tables
from gpuce.store.migration import convert

_PAGE_BYTES = 4096
# Past a damaged stretch of a table, every key is tried at first, and then steps of this part of the stretch.
_STEP_PART = 256
_LAST_KEY = 1 << 36
_KEPT_BY_TRIGGERS = "tallies", "totals", "subject_totals", "footprints"
# Those of every format.
_JSON_COLUMNS = {
    "meta": {"value"},
    "submissions": {"document", "outline"},
    "jobs": {"details", "standing", "life", "revision", "variant"},
    "attempts": {"receipt"},
    "allocations": {"life", "details", "contents"},
    "identities": {"document"},
}
_DROP_UNREADABLE = """
    DELETE FROM meta WHERE NOT json_valid(value) OR name IN ('compared_up_to', 'revised_up_to');
    DELETE FROM submissions WHERE NOT json_valid(document);
    DELETE FROM attempts WHERE NOT json_valid(receipt);
    DELETE FROM jobs WHERE submission NOT IN (SELECT id FROM submissions)
        OR NOT json_valid({details}) OR NOT json_valid(coalesce(variant, '0'));
    DELETE FROM dependencies WHERE submission NOT IN (SELECT id FROM submissions);
    DELETE FROM attempts WHERE job NOT IN (SELECT id FROM jobs);
    DELETE FROM events WHERE job NOT IN (SELECT id FROM jobs);
"""


class Repaired(NamedTuple):
    # Where the damaged store now is.
    kept: str
    jobs: int
    # Jobs that have an id, and of which nothing could be read. Purged jobs count among them.
    missing: int
    held: int


def is_sound(path: str) -> bool:
    try:
        with closing(sqlite3.connect(path)) as store:
            if store.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
                return False
            for document in _doubtful_documents(store):
                json.loads(document)
    except (sqlite3.DatabaseError, ValueError):
        return False
    return True


def _doubtful_documents(store: sqlite3.Connection) -> Iterator[str]:
    """SQLite's own check passes over the last page of a long value. Its JSON is stricter than Python's."""
    for table, columns in _JSON_COLUMNS.items():
        for column in columns & {row[1] for row in store.execute(f"PRAGMA table_info({table})")}:
            query = f"SELECT {column} FROM {table} WHERE {column} != '' AND NOT json_valid({column})"
            yield from (document for (document,) in store.execute(query))


def repair(home: Home) -> Repaired | None:
    """None if there is nothing to repair. No daemon may be running."""
    with tempfile.TemporaryDirectory(dir=home.local) as scratch:
        # Even reading may write to a store, so the damaged one is only ever copied.
        copy, saved, new = (f"{scratch}/{name}.db" for name in ("copy", "saved", "new"))
        for suffix in "", "-wal", "-journal":
            with suppress(FileNotFoundError):
                shutil.copyfile(home.store + suffix, copy + suffix)
        if is_sound(copy):
            return None
        version = _format_of(copy)
        with closing(sqlite3.connect(saved)) as store:
            create_tables(store, version)
            with closing(_opened(copy, saved)) as damaged, store:
                _copy_tables(damaged, store)
                store.executescript(_DROP_UNREADABLE.format(details="details" if version > 1 else "standing"))
            if version < FORMAT:
                with closing(sqlite3.connect(new)) as converted:
                    convert(store, converted)
        if version == FORMAT:
            os.rename(saved, new)
        with closing(sqlite3.connect(new)) as store, store:
            held = _make_consistent(store)
            journal.replay(store, journal.path_beside(home.store))
            jobs = store.execute("SELECT count(*) FROM jobs").fetchone()[0]
        kept = f"{home.store}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"
        os.link(home.store, kept)
        for suffix in "-wal", "-shm", "-journal":
            with suppress(FileNotFoundError):
                os.rename(home.store + suffix, kept + suffix)
        os.chmod(new, 0o600)
        os.rename(new, home.store)
    return Repaired(kept, jobs, max(_ids_given_out(home) - jobs, 0), held)


def _format_of(path: str) -> int:
    with open(path, "rb") as file:
        start = file.read(_PAGE_BYTES + 1)
    if start.startswith(b"SQLite format 3") and (stated := int.from_bytes(start[60:64])):
        if stated > FORMAT:
            raise Refused("the store is of a newer gpuce, which has to do the repair")
        return stated
    # In format 1, the second page is the root of a table. Later, it is SQLite's map for shrinking the file.
    return 1 if start[_PAGE_BYTES:] in (b"\x02", b"\x0a") else FORMAT


def _opened(copy: str, empty: str) -> sqlite3.Connection:
    damaged = sqlite3.connect(copy)
    try:
        damaged.execute("PRAGMA writable_schema = ON")  # This also excuses a file that was cut short.
        damaged.execute("SELECT * FROM sqlite_schema").fetchall()
    except sqlite3.DatabaseError:
        damaged.close()
        _restore_schema(copy, empty)
        damaged = sqlite3.connect(copy)
    return damaged


def _restore_schema(copy: str, empty: str) -> None:
    """Every store describes its tables on the same pages, and starts them on the same, so an empty one's will do."""
    with closing(sqlite3.connect(empty)) as store:
        (last_root,) = store.execute("SELECT max(rootpage) FROM sqlite_schema").fetchone()
    with open(empty, "rb") as model, open(copy, "r+b") as file:
        first = bytearray(model.read(_PAGE_BYTES))
        first[28:32] = bytes(4)  # The number of pages, which is then taken from the file's size.
        file.write(first)
        # What does not fit on the first page comes after the tables.
        file.seek(model.seek(last_root * _PAGE_BYTES))
        file.write(model.read())


def _copy_tables(damaged: sqlite3.Connection, store: sqlite3.Connection) -> None:
    tables = f"SELECT name, sql FROM sqlite_schema WHERE type = 'table' AND name NOT IN {_KEPT_BY_TRIGGERS}"
    for table, definition in store.execute(tables).fetchall():
        columns = store.execute(f"PRAGMA table_info({table})").fetchall()
        key = columns[0][1] if "WITHOUT ROWID" in definition else "rowid"
        insert = f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(columns))})"
        store.executemany(insert, _readable_rows(damaged, table, key))


def _readable_rows(damaged: sqlite3.Connection, table: str, key: str) -> Iterator[Any]:
    """A scan stops at a bad page, so it is begun again from the next key that can be read."""
    query = f"SELECT {key}, * FROM {table} NOT INDEXED WHERE {key} >= ? ORDER BY {key}"
    last = -1
    while (start := _next_readable(damaged, query, last)) is not None:
        with suppress(sqlite3.DatabaseError):
            for found, *row in _scan(damaged, query, start):
                yield row
                if isinstance(found, int) and last < found < _LAST_KEY:
                    last = found
            return
        if last < start:
            return  # Its keys are not numbers.


def _next_readable(damaged: sqlite3.Connection, query: str, last: int) -> int | None:
    def is_readable(start: int) -> bool:
        with suppress(sqlite3.DatabaseError):
            damaged.execute(f"{query} LIMIT 1", (start,)).fetchall()
            return True
        return False

    bad = last
    while bad < _LAST_KEY:
        step = range(bad + 1, bad + 2 + (bad - last) // _STEP_PART)
        if is_readable(step[-1]):
            return step[bisect_left(step, True, key=is_readable)]
        bad = step[-1]
    return None


def _scan(damaged: sqlite3.Connection, query: str, start: int) -> Iterator[Any]:
    read = 0
    try:
        for row in damaged.execute(query, (start,)):
            read += 1
            yield row
    except sqlite3.DatabaseError:
        # Python reads a row ahead, and so has dropped the last one before the bad page.
        yield from damaged.execute(f"{query} LIMIT 1 OFFSET ?", (start, read)).fetchall()
        raise


def _make_consistent(store: sqlite3.Connection) -> int:
    """Returns how many jobs it held. One that has run after all is found by the next daemon, from its files."""
    store.execute("DELETE FROM jobs WHERE NOT json_valid(coalesce(life, '0'))")
    store.execute("DELETE FROM jobs WHERE revision != '' AND NOT json_valid(revision)")
    # The next daemon finds a sweep's allocations from their files, as far as it knows of no later one.
    store.execute("""
        DELETE FROM allocations WHERE submission NOT IN (SELECT id FROM submissions) OR submission IN (
            SELECT submission FROM allocations
            WHERE life IS NOT NULL AND NOT (json_valid(life) AND json_valid(details) AND json_valid(contents))
        )
    """)
    store.execute("DELETE FROM identities WHERE NOT json_valid(document)")
    store.execute("UPDATE submissions SET outline = NULL WHERE NOT json_valid(coalesce(outline, '0'))")
    return hold_waiting_jobs(store, "held when the store was repaired; `gpuce release` lets it start")


def hold_waiting_jobs(store: sqlite3.Connection, why: str) -> int:
    """Returns how many. One that is held keeps its reason, and one that would wait for ever is cancelled."""
    held = 0
    prospects = lru_cache(maxsize=2)(partial(_prospects, store))
    query = """
        SELECT id, submission, state, details FROM jobs WHERE state IN ('waiting', 'held') AND life IS NULL ORDER BY id
    """
    for job, submission, state, text in store.execute(query).fetchall():
        details = json.loads(text)
        if details.get("blocked") and {prospects(submission, 0), prospects(submission, job)} - {None} != {
            True
        }:
            state, reason = "cancelled", "it waited for a job whose ending the store has lost"
        elif state == "held":
            continue
        else:
            state, reason, held = "held", why, held + 1
        details |= {"reason": reason, "reason_code": state}
        values = state, None if state == "held" else time.time(), json.dumps(details), job
        store.execute(
            "UPDATE jobs SET state = ?, lane = NULL, due_at = NULL, ended_at = ?, details = ? WHERE id = ?",
            values,
        )
    return held


def _prospects(store: sqlite3.Connection, submission: int, job: int) -> bool | None:
    """Whether all that it is known to wait for has yet to end, or None if nothing is known. Job 0 is all of them."""
    query = """
        SELECT min(awaited.id IS NOT NULL AND awaited.ended_at IS NULL) FROM dependencies
        LEFT JOIN jobs AS awaited ON awaited.id = upon WHERE dependencies.submission = ? AND job = ?
    """
    (all_to_end,) = store.execute(query, (submission, job)).fetchone()
    return None if all_to_end is None else bool(all_to_end)


def _ids_given_out(home: Home) -> int:
    return sum(len(ids) for ids, instance in names.given_out(home, 1) if home.is_own(instance))
