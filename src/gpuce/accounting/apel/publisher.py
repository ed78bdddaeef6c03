"""Decides what APEL has not been told yet."""

from __future__ import annotations

import hashlib
import os
import sqlite3
import time
from collections.abc import Sequence
from datetime import UTC
from typing import NamedTuple

from gpuce.accounting.apel import outbox
from gpuce.accounting.apel.records import (
    PER_MESSAGE,
    Months,
    Record,
    accelerator_records,
    job_record,
    message,
)
from gpuce.accounting.books import open_book, transaction
from gpuce.accounting.merging import ZONE_RANGE, ZONE_STEP
from gpuce.accounting.periods import Period, around
from gpuce.accounting.sources import ONCE, SAME_RUN, Origin, visit_sources
from gpuce.home import Home
from gpuce.model.errors import GpuceError
from gpuce.model.units import counted
from gpuce.model.usage import Usage
from gpuce.settings.site import SiteSettings
from gpuce.store.usage import read_usage

_SCHEMA = (
    outbox.SCHEMA,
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
_STILL_THERE = "SELECT 1 FROM usage WHERE system = ? AND native_id = ? AND ended_at = ?"
_MOVE = """
    UPDATE runs SET started_at = ?3, ended_at = ?4
    WHERE (system, native_id, site, kind, ended_at) = (?1, ?2, ?5, ?6, ?7)
"""
_MONTHLY = ("summaries", "sync")
# The start of 2000. APEL rejects a whole message for one record from before it, or from the future.
_EARLIEST = 946684800


class Request(NamedTuple):
    site: SiteSettings
    kinds: Sequence[str]
    folder: str
    layout: str
    # Runs are chosen by their end.
    period: Period
    republish: bool


class Outcome(NamedTuple):
    records: dict[str, int]
    messages: int
    warnings: list[str]


def publish(home: Home, request: Request) -> Outcome:
    with open_book(home, "published", _SCHEMA) as book:
        box = outbox.Outbox(book, home.root, request.layout)
        publisher = _Publisher(book, box, request)
        try:
            with transaction(book):
                if left_out := visit_sources(home, publisher.visit):
                    raise GpuceError(f"nothing was published: {left_out[0]}")
                publisher.finish()
        finally:
            messages = box.deliver(publisher.queues.values())
    late = f"{counted(publisher.misdated, 'job')} held back, dated in the future or before 2000; check the clocks"
    return Outcome(publisher.counts, messages, [late] if publisher.misdated else [])


class _Publisher:
    def __init__(self, book: sqlite3.Connection, box: outbox.Outbox, request: Request) -> None:
        self.counts = dict.fromkeys(request.kinds, 0)
        self.misdated = 0
        # Released APEL rejects accelerator messages, so they get a queue of their own.
        self.queues = {
            kind: os.path.join(request.folder, kind) if kind == "accelerators" else request.folder
            for kind in request.kinds
        }
        self._book = book
        self._box = box
        self._request = request
        self._months = Months()
        self._waiting: dict[str, list[Record]] = {kind: [] for kind in request.kinds}

    def visit(self, source: sqlite3.Connection, origin: Origin) -> None:
        site, kinds, (since, until) = self._request.site, self._request.kinds, self._request.period
        monthly = any(kind in _MONTHLY for kind in kinds)
        # A summary replaces the server's last, so it must be of its whole month.
        months = around(since, "month", UTC)[1].since, around(until - 0.001, "month", UTC)[1].until
        for usage in read_usage(source, f"ended_at >= ? AND ended_at < ? AND {ONCE}", months):
            if origin == "allocation" and usage.system == "local":
                continue  # The batch job around it is the one that is accounted for.
            if not _EARLIEST <= usage.started_at <= usage.ended_at <= time.time():
                self.misdated += 1
                continue
            if monthly:
                self._months.add(job_record(usage, site))
            if since <= usage.ended_at < until:
                if "jobs" in kinds and self._is_due("jobs", usage, origin, source):
                    self._add("jobs", job_record(usage, site))
                if "accelerators" in kinds and self._is_due("accelerators", usage, origin, source):
                    self._add("accelerators", *accelerator_records(usage, site))

    def finish(self) -> None:
        for kind in self._request.kinds:
            for month, records in self._months.records(kind) if kind in _MONTHLY else ():
                row = self._request.site.name, kind, month, hashlib.sha256(repr(records).encode()).hexdigest()
                query = "SELECT 1 FROM months WHERE (site, kind, month, digest) = (?, ?, ?, ?)"
                if self._request.republish or not self._book.execute(query, row).fetchone():
                    self._book.execute("INSERT OR REPLACE INTO months VALUES (?, ?, ?, ?)", row)
                    self._add(kind, *records)
            self._flush(kind)

    def _is_due(self, kind: str, usage: Usage, origin: Origin, source: sqlite3.Connection) -> bool:
        """If so, it is noted as published."""
        run = usage.system, usage.native_id, usage.started_at, usage.ended_at
        row = *run, self._request.site.name, kind, origin
        if self._book.execute(_PUBLISHED, row).fetchone():
            return self._request.republish
        if origin == "imported" and usage.system == "slurm":
            # The server would keep a job with a corrected end beside the first, and count both.
            for (ended_at,) in self._book.execute(_SHIFTED, row).fetchall():
                if not source.execute(_STILL_THERE, (*run[:2], ended_at)).fetchone():
                    self._book.execute(_MOVE, (*row[:-1], ended_at))
                    return self._request.republish
        self._book.execute("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        return True

    def _add(self, kind: str, *records: Record) -> None:
        for record in records:
            self.counts[kind] += 1
            self._waiting[kind].append(record)
            if len(self._waiting[kind]) == PER_MESSAGE:
                self._flush(kind)

    def _flush(self, kind: str) -> None:
        if self._waiting[kind]:
            self._box.stage(self.queues[kind], message(kind, self._waiting[kind]))
            self._waiting[kind] = []
