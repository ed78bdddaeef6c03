"""APEL's records and messages, as text. Its months are in UTC."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterator, Sequence
from datetime import UTC
from functools import lru_cache

from gpuce.accounting.apel.server import (
    LARGEST_NUMBER,
    LONGEST_QUEUE,
    LONGEST_TEXT,
    AcceleratorRecord,
    JobRecord,
    Record,
)
from gpuce.accounting.periods import Period, split
from gpuce.model.usage import HeldDevices, RunUsage
from gpuce.settings.site import SiteSettings
from gpuce.store.accounts.faults import EARLIEST

PER_MESSAGE = 1000
# The later versions only add room for several benchmarks.
_HEADERS = {
    "jobs": "APEL-individual-job-message: v0.3",
    "summaries": "APEL-summary-job-message: v0.2",
    "sync": "APEL-sync-message: v0.1",
}
KINDS = (*_HEADERS, "accelerators")
# With less of its time measured, a run's active time is not stated.
_MEASURED_ENOUGH = 0.9


def message(kind: str, records: Sequence[Record]) -> str:
    if kind == "accelerators":
        return json.dumps({"Type": "APEL-accelerator-message", "Version": "0.1", "UsageRecords": records})
    lines = [_HEADERS[kind]]
    for record in records:
        lines += [*(f"{key}: {value}" for key, value in record.items() if value not in (None, "")), "%%"]
    return "\n".join(lines) + "\n"


def job_record(usage: RunUsage, site: SiteSettings) -> JobRecord:
    """Of a run without faults. Its subject is taken to be true, and is what makes it a grid job."""
    vo, memory = _vo(usage, site), int(usage.host_memory_bytes or 0) >> 10
    return {
        "Site": site.name,
        "SubmitHost": _text(site.submit_host or f"{site.public_host}/{usage.target}"),
        "MachineName": _text(site.public_host),
        "Queue": _text(usage.queue, LONGEST_QUEUE),
        "LocalJobId": _text(usage.native_id),
        "LocalUserId": _text(usage.user),
        "GlobalUserName": _text(usage.subject),
        "FQAN": _fqan(vo),
        "VO": vo,
        "VOGroup": f"/{vo}",
        "VORole": "Role=NULL",
        "WallDuration": round(usage.ended_at - usage.started_at),
        # APEL has no way to say that it is unknown.
        "CpuDuration": round(usage.cpu_seconds or 0),
        "Processors": int(usage.cpus or 1),
        "NodeCount": int(usage.nodes or 1),
        "StartTime": int(usage.started_at),
        "EndTime": int(usage.ended_at),
        "InfrastructureDescription": f"APEL-GPUCE-{_text(usage.system.upper(), 80)}",
        "InfrastructureType": "grid" if usage.subject else "local",
        "MemoryReal": memory if 0 < memory <= LARGEST_NUMBER else None,
        # APEL parses a record without a benchmark, and then refuses to store it. 1 leaves times as they are.
        "ServiceLevelType": site.benchmark_type,
        "ServiceLevel": site.benchmark or 1,
    }


def accelerator_records(usage: RunUsage, site: SiteSettings) -> Iterator[AcceleratorRecord]:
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
                if measured and held.measured_seconds
                else None,
                "Type": "GPU" if held.kind == "gpu" else "Other",
                "Model": _text(held.model) or "unknown",
            }


def spoilt_its_message(usage: RunUsage) -> bool:
    """Whether the server rejects this sound run's record as 0.1.1 wrote it, with nothing cut or left out."""
    largest = max((usage.host_memory_bytes or 0) / 1024, usage.cpu_seconds or 0)
    return largest > LARGEST_NUMBER or len(_text(usage.queue)) > LONGEST_QUEUE


def is_dated(usage: RunUsage) -> bool:
    """Whether the server would take its times. A faulty run's need not even be numbers."""
    started, ended = usage.started_at, usage.ended_at
    return (
        isinstance(started, float)
        and isinstance(ended, float)
        and EARLIEST <= started <= ended <= time.time()
    )


def keys_only(usage: RunUsage) -> RunUsage:
    """A dated run with only what its records' keys are made from, and so without faults."""
    held = tuple(HeldDevices(one.model, float(bool(one.devices)), one.kind) for one in usage.holdings)
    cpus, nodes = (
        n if isinstance(n, int) and 0 <= n <= LARGEST_NUMBER else None for n in (usage.cpus, usage.nodes)
    )
    return usage._replace(cpus=cpus, nodes=nodes, cpu_seconds=None, host_memory_bytes=None, holdings=held)


def _vo(usage: RunUsage, site: SiteSettings) -> str:
    """A slash or a semicolon would add a group or a role to its FQAN."""
    name = _text(usage.vo) or _text(site.fallback_vo)
    return name.replace("/", "\\x2F").replace(";", "\\x3B")[:200].strip()


def _fqan(vo: str) -> str:
    return f"/{vo}/Role=NULL/Capability=NULL"


@lru_cache(maxsize=4096)
def _text(value: str | None, longest: int = LONGEST_TEXT) -> str:
    """Other bytes are spelt out as OpenSSL does in subjects. APEL has no escapes, and SSM takes only ASCII."""
    raw = (value or "").strip().encode(errors="backslashreplace")
    return re.sub(rb"[^ -~]|%(?=%)", lambda byte: b"\\x%02X" % ord(byte[0]), raw).decode()[:longest].strip()
