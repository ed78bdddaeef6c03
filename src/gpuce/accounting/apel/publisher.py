"""Decides what APEL has not been told yet."""

from __future__ import annotations

import hashlib
import os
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
from gpuce.accounting.periods import Period, around
from gpuce.home import Home
from gpuce.model.errors import GpuceError
from gpuce.model.units import counted
from gpuce.model.usage import RunUsage
from gpuce.settings.site import SiteSettings
from gpuce.store.accounts.published import Published, open_published
from gpuce.store.accounts.records import UsageRecords
from gpuce.store.accounts.sources import visit_sources

_MONTHLY = ("summaries", "sync")
# The start of 2000. APEL rejects a whole message for one record from before it, or from the future.
_EARLIEST = 946684800


class ApelRequest(NamedTuple):
    site: SiteSettings
    kinds: Sequence[str]
    folder: str
    layout: str
    # Runs are chosen by their end.
    period: Period
    republish: bool


class ApelOutcome(NamedTuple):
    records: dict[str, int]
    messages: int
    warnings: list[str]


def publish(home: Home, request: ApelRequest) -> ApelOutcome:
    with open_published(home) as published:
        box = outbox.Outbox(published, home.root, request.layout)
        publisher = _Publisher(published, box, request)
        try:
            with published.transaction():
                if left_out := visit_sources(home, publisher.visit):
                    raise GpuceError(f"nothing was published: {left_out[0]}")
                publisher.finish()
        finally:
            messages = box.deliver(publisher.queues.values())
    late = f"{counted(publisher.misdated, 'job')} held back, dated in the future or before 2000; check the clocks"
    return ApelOutcome(publisher.counts, messages, [late] if publisher.misdated else [])


class _Publisher:
    def __init__(self, published: Published, box: outbox.Outbox, request: ApelRequest) -> None:
        self.counts = dict.fromkeys(request.kinds, 0)
        self.misdated = 0
        # Released APEL rejects accelerator messages, so they get a queue of their own.
        self.queues = {
            kind: os.path.join(request.folder, kind) if kind == "accelerators" else request.folder
            for kind in request.kinds
        }
        self._published = published
        self._box = box
        self._request = request
        self._site_name = request.site.name or ""
        self._months = Months()
        self._waiting: dict[str, list[Record]] = {kind: [] for kind in request.kinds}

    def visit(self, source: UsageRecords) -> None:
        site, kinds, (since, until) = self._request.site, self._request.kinds, self._request.period
        monthly = any(kind in _MONTHLY for kind in kinds)
        # A summary replaces the server's last, so it must be of its whole month.
        months = around(since, "month", UTC)[1].since, around(until - 0.001, "month", UTC)[1].until
        for usage in source.runs_ending(*months):
            if source.origin == "allocation" and usage.system == "local":
                continue  # The batch job around it is the one that is accounted for.
            if not _EARLIEST <= usage.started_at <= usage.ended_at <= time.time():
                self.misdated += 1
                continue
            if monthly:
                self._months.add(job_record(usage, site))
            if since <= usage.ended_at < until:
                if "jobs" in kinds and self._is_due("jobs", usage, source):
                    self._add("jobs", job_record(usage, site))
                if "accelerators" in kinds and self._is_due("accelerators", usage, source):
                    self._add("accelerators", *accelerator_records(usage, site))

    def finish(self) -> None:
        for kind in self._request.kinds:
            for month, records in self._months.records(kind) if kind in _MONTHLY else ():
                digest = hashlib.sha256(repr(records).encode()).hexdigest()
                changed = self._published.add_month(self._site_name, kind, month, digest)
                if changed or self._request.republish:
                    self._add(kind, *records)
            self._flush(kind)

    def _is_due(self, kind: str, usage: RunUsage, source: UsageRecords) -> bool:
        """If so, it is noted as published."""
        return self._published.add_run(self._site_name, kind, usage, source) or self._request.republish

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
