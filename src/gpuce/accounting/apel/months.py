"""Sends summaries and sync records: job records, summed in the month in which each ended."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC
from typing import cast

from gpuce.accounting.apel.outbox import Outbox
from gpuce.accounting.apel.records import is_dated, job_record, keys_only
from gpuce.accounting.apel.request import ApelRequest
from gpuce.accounting.apel.server import (
    SUMMARY_KEY,
    JobRecord,
    Record,
    SummaryKey,
    SummaryRecord,
    SyncRecord,
    key_of,
    replacing,
)
from gpuce.accounting.periods import Period, around
from gpuce.model.usage import RunUsage
from gpuce.store.accounts.corrections import Corrected
from gpuce.store.accounts.published import Published, RecordSet


class MonthSender:
    """A month's records replace the server's last, so it must be given every run that ended within `periods`."""

    def __init__(
        self, published: Published, box: Outbox, request: ApelRequest, corrected: Sequence[Corrected]
    ) -> None:
        self._published, self._box, self._request = published, box, request
        self._sent = {
            kind: published.record_sets(kind) for kind in request.kinds if kind in ("summaries", "sync")
        }
        self.are_wanted = bool(self._sent)
        self._doubted = published.doubted_months()
        # The months whose summaries were not sent for that.
        self.held_back: list[str] = []
        self._summaries = _Summaries()
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        # As 0.1.1 made them, for the months whose summaries it sent and did not keep.
        self._former = _Summaries()
        self._unkept = {
            month for month, one in self._sent.get("summaries", {}).items() if one.records is None
        }
        since, until = request.period
        self._revised = self._changed_by(corrected) if self.are_wanted else {}
        asked = Period(around(since, "month", UTC)[1].since, around(until - 0.001, "month", UTC)[1].until)
        self.periods = [asked, *self._revised.values()]

    def add(self, job: JobRecord) -> None:
        if "summaries" in self._sent and self._is_whole(job):
            self._summaries.add(job)

    def count(self, job: JobRecord) -> None:
        """A job that the server should have, even if its record was emptied."""
        if "sync" in self._sent and self._is_whole(job):
            self._counts[_month(job["EndTime"])][job["SubmitHost"]] += 1

    def add_former(self, run: RunUsage) -> None:
        """Any run, as it was stored. 0.1.1 published them all, with their subjects, and as `grid` if they had a VO."""
        if self._unkept and is_dated(run) and _month(run.ended_at) in self._unkept:
            job = job_record(keys_only(run), self._request.policy.site)
            if self._is_whole(job):
                job["InfrastructureType"] = "grid" if run.subject or run.vo else "local"
                self._former.add(job)

    def send(self) -> None:
        for month in sorted({*self._summaries.months, *self._former.months, *self._counts, *self._revised}):
            for kind in self._sent:
                self._send(kind, month)

    def _send(self, kind: str, month: str) -> None:
        if kind == "summaries" and month in self._doubted:
            since, until = self.periods[0]
            if not (self._request.republish and _month(since) <= month <= _month(until - 1)):
                self.held_back.append(month)
                return
            self._published.trust_month(month)
        new = self._summaries.records(month) if kind == "summaries" else self._sync(month)
        kept = self._sent[kind].get(month, RecordSet("", []))
        old: Sequence[Record] = kept.records or []
        others = []
        if kind == "summaries":
            old = self._former.records(month) if kept.records is None else old
            # A VO that is no longer published keeps what the server has of it.
            others = [one for one in old if not self._request.policy.publishes(str(one["VO"]))]
            old = [one for one in old if self._request.policy.publishes(str(one["VO"]))]
        digest = hashlib.sha256(repr(new).encode()).hexdigest()
        records = replacing(kind, old, new)
        if self._request.republish or digest != kept.digest:
            self._box.add(kind, records)
        if records or others:
            self._published.keep_record_set(kind, month, RecordSet(digest, [*others, *records]))

    def _sync(self, month: str) -> list[SyncRecord]:
        site = self._request.policy.site.name
        return [
            {
                "Site": site,
                "SubmitHost": host,
                "Month": int(month[5:]),
                "Year": int(month[:4]),
                "NumberOfJobs": count,
            }
            for host, count in sorted(self._counts[month].items())
        ]

    def _changed_by(self, corrected: Sequence[Corrected]) -> dict[str, Period]:
        """The months of corrected runs that may have been published, which are sent whatever the period."""
        sent = {month for months in self._sent.values() for month in months}
        changed: dict[str, Period] = {}
        for original, corrections in corrected:
            runs = filter(is_dated, [original, *(one.run for one in corrections)])
            months = dict(around(run.ended_at, "month", UTC) for run in runs)
            changed |= months if months.keys() & sent else {}
        return changed

    def _is_whole(self, job: JobRecord) -> bool:
        return any(since <= job["EndTime"] < until for since, until in self.periods)


class _Summaries:
    def __init__(self) -> None:
        self.months: dict[str, dict[tuple[object, ...], SummaryRecord]] = defaultdict(dict)

    def add(self, job: JobRecord) -> None:
        ended = job["EndTime"]
        month = _month(ended)
        empty: SummaryRecord = {
            **cast(SummaryKey, {name: cast(Record, job)[name] for name in SUMMARY_KEY}),
            "Month": int(month[5:]),
            "Year": int(month[:4]),
            "EarliestEndTime": ended,
            "LatestEndTime": ended,
            "WallDuration": 0,
            "CpuDuration": 0,
            "NumberOfJobs": 0,
        }
        summary = self.months[month].setdefault(key_of("summaries", empty), empty)
        summary["EarliestEndTime"] = min(summary["EarliestEndTime"], ended)
        summary["LatestEndTime"] = max(summary["LatestEndTime"], ended)
        summary["WallDuration"] += job["WallDuration"]
        summary["CpuDuration"] += job["CpuDuration"]
        summary["NumberOfJobs"] += 1

    def records(self, month: str) -> list[SummaryRecord]:
        return sorted(self.months[month].values(), key=str)


def _month(moment: float) -> str:
    return around(moment, "month", UTC)[0]
