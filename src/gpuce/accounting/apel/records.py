"""APEL's records and messages, as text. Its months are in UTC."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from datetime import UTC
from typing import Any

from gpuce.accounting.periods import Period, around, split
from gpuce.model.usage import RunUsage
from gpuce.settings.site import SiteSettings

Record = dict[str, Any]
PER_MESSAGE = 1000
# The later versions only add room for several benchmarks.
_HEADERS = {
    "jobs": "APEL-individual-job-message: v0.3",
    "summaries": "APEL-summary-job-message: v0.2",
    "sync": "APEL-sync-message: v0.1",
}
KINDS = (*_HEADERS, "accelerators")
# What the server tells summaries apart by. A second summary with the same values replaces the first.
_SUMMARY_KEY = (
    *("Site", "SubmitHost", "GlobalUserName", "VO", "VOGroup", "VORole", "InfrastructureType"),
    *("ServiceLevelType", "ServiceLevel", "NodeCount", "Processors"),
)
_LONGEST_VALUE = 255
# With less of its time measured, a run's active time is not stated.
_MEASURED_ENOUGH = 0.9


def message(kind: str, records: Sequence[Record]) -> str:
    if kind == "accelerators":
        return json.dumps({"Type": "APEL-accelerator-message", "Version": "0.1", "UsageRecords": records})
    lines = [_HEADERS[kind]]
    for record in records:
        lines += [*(f"{key}: {value}" for key, value in record.items() if value not in (None, "")), "%%"]
    return "\n".join(lines) + "\n"


def job_record(usage: RunUsage, site: SiteSettings) -> Record:
    vo = _vo(usage, site)
    return {
        "Site": site.name,
        "SubmitHost": _text(site.submit_host or f"{site.public_host}/{usage.target}"),
        "MachineName": _text(site.public_host),
        "Queue": _text(usage.queue),
        "LocalJobId": _text(usage.native_id),
        "LocalUserId": _text(usage.user),
        "GlobalUserName": _text(usage.subject),
        "FQAN": _fqan(vo),
        "VO": vo,
        "VOGroup": f"/{vo}",
        "VORole": "Role=NULL",
        "WallDuration": round(usage.ended_at - usage.started_at),
        # APEL has no way to say that it is unknown.
        "CpuDuration": round(max(usage.cpu_seconds or 0, 0)),
        "Processors": usage.cpus or 1,
        "NodeCount": usage.nodes or 1,
        "StartTime": int(usage.started_at),
        "EndTime": int(usage.ended_at),
        "InfrastructureDescription": f"APEL-GPUCE-{_text(usage.system.upper())}",
        "InfrastructureType": "grid" if usage.subject or usage.vo else "local",
        "MemoryReal": usage.host_memory_bytes and usage.host_memory_bytes >> 10,
        # APEL parses a record without a benchmark, and then refuses to store it. 1 leaves times as they are.
        "ServiceLevelType": site.benchmark_type,
        "ServiceLevel": site.benchmark or 1,
    }


def accelerator_records(usage: RunUsage, site: SiteSettings) -> Iterator[Record]:
    """One for each month and model."""
    seconds = usage.ended_at - usage.started_at
    for month, part in split(Period(usage.started_at, usage.ended_at), "month", UTC):
        for held in usage.holdings:
            if not held.devices:
                continue
            available = part.until - part.since
            measured = held.measured_seconds >= _MEASURED_ENOUGH * held.devices * seconds
            yield {
                "MeasurementMonth": int(month[5:]),
                "MeasurementYear": int(month[:4]),
                "AssociatedRecordType": "job",
                "AssociatedRecord": _text(usage.native_id),
                "GlobalUserName": _text(usage.subject) or None,
                "FQAN": _fqan(_vo(usage, site)),
                "SiteName": site.name,
                "Count": int(held.devices) if held.devices % 1 == 0 else held.devices,
                "AvailableDuration": round(available),
                "ActiveDuration": round(available * held.used_seconds / held.measured_seconds)
                if measured
                else None,
                "Type": "GPU" if held.kind == "gpu" else "Other",
                "Model": _text(held.model) or "unknown",
            }


class Months:
    """Sums job records, each in the month in which it ended."""

    def __init__(self) -> None:
        self._summaries: dict[str, dict[tuple[object, ...], Record]] = {}

    def add(self, job: Record) -> None:
        ended: int = job["EndTime"]
        month = around(ended, "month", UTC)[0]
        key = {name: job[name] for name in _SUMMARY_KEY}
        summary: Record = self._summaries.setdefault(month, {}).setdefault(
            tuple(key.values()), {**key, "Month": int(month[5:]), "Year": int(month[:4])}
        )
        summary["EarliestEndTime"] = min(summary.get("EarliestEndTime", ended), ended)
        summary["LatestEndTime"] = max(summary.get("LatestEndTime", ended), ended)
        for name in "WallDuration", "CpuDuration", "NumberOfJobs":
            summary[name] = summary.get(name, 0) + job.get(name, 1)

    def records(self, kind: str) -> Iterator[tuple[str, list[Record]]]:
        """For each month, its `summaries` or its `sync` records."""
        for month, by_key in sorted(self._summaries.items()):
            summaries = sorted(by_key.values(), key=str)
            yield month, summaries if kind == "summaries" else _sync(summaries)


def _sync(summaries: list[Record]) -> list[Record]:
    counts: dict[str, Record] = {}
    for summary in summaries:
        empty = {
            **{name: summary[name] for name in ("Site", "SubmitHost", "Month", "Year")},
            "NumberOfJobs": 0,
        }
        counts.setdefault(summary["SubmitHost"], empty)["NumberOfJobs"] += summary["NumberOfJobs"]
    return list(counts.values())


def _vo(usage: RunUsage, site: SiteSettings) -> str:
    """A slash or a semicolon would add a group or a role to its FQAN."""
    name = _text(usage.vo) or _text(site.fallback_vo)
    return name.replace("/", "\\x2F").replace(";", "\\x3B")[:200]


def _fqan(vo: str) -> str:
    return f"/{vo}/Role=NULL/Capability=NULL"


def _text(value: str | None) -> str:
    """Other bytes are spelt out as OpenSSL does in subjects. APEL has no escapes, and SSM takes only ASCII."""
    raw = (value or "").strip().encode(errors="backslashreplace")
    return re.sub(rb"[^ -~]|%(?=%)", lambda byte: b"\\x%02X" % ord(byte[0]), raw).decode()[:_LONGEST_VALUE]
