"""What ended attempts used, in rows that outlast their jobs."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import Any

from gpuce.model.allocation import Allocation, Contents
from gpuce.model.attempt import DeviceUse, Receipt
from gpuce.model.job import StoredJob
from gpuce.model.usage import HOST, MOST_CPUS, MOST_WATTS, SYSTEMS, HeldDevices, RunUsage
from gpuce.store.database import Database

_OF_RUN = RunUsage._fields.index("holdings")
_COLUMNS = *RunUsage._fields[:_OF_RUN], "part", *HeldDevices._fields
# The fields after `holdings`. A table has only those of them that it needs, or that its format knew.
EXTRAS = RunUsage._fields[_OF_RUN + 1 :]
_TEXT_COLUMNS = "system", "native_id", "target", "user", "queue", "vo", "subject", "model", "kind"
_texts = itemgetter(*map(_COLUMNS.index, _TEXT_COLUMNS))
# Two records with one id are of one run if their times overlap, give or take what clocks may differ by.
SAME_RUN = "system = ?1 AND native_id = ?2 AND started_at <= ?4 + 60 AND ended_at >= ?3 - 60"
_RUN = "system", "native_id", "started_at", "ended_at", "target", "user"
_GROUP_AND_TIMES = "user", "vo", "model", "target", "ended_at", "started_at"
_KEY = "native_id", "system", "target", "started_at", "part"
# These are for a row of `rows_of`.
OWN_EXTRAS = "verified", "jobs", "idle_part"
ROW_LENGTH = len(_COLUMNS) + len(OWN_EXTRAS)
INSERT_IF_MISSING = f"""
    INSERT OR IGNORE INTO usage ({", ".join([*_COLUMNS, *OWN_EXTRAS])})
    SELECT {", ".join(f"?{number + 1}" for number in range(ROW_LENGTH))} WHERE NOT EXISTS (
        SELECT 1 FROM usage WHERE {" AND ".join(f"{name} = ?{_COLUMNS.index(name) + 1}" for name in _KEY)}
    )
"""


def rows_of(job: StoredJob, target: str, kind: str, receipt: Receipt) -> list[tuple[Any, ...]]:
    """Of an attempt or an allocation that has ended. One that never started has none."""
    started_at = receipt.get("started_at")
    if started_at is None:
        return []
    spec, owner = job.spec, job.submission.owner
    attempt = f".{job.attempts}" if job.attempts > 1 else ""
    native_id = job.native_id or f"{job.id}{attempt}"
    usage = RunUsage(
        system=kind,
        # Every host counts its jobs from 1, and a job keeps its id there through its attempts.
        native_id=f"{target}:{native_id}{attempt}" if kind == HOST else native_id,
        target=target,
        user=owner.user,
        started_at=started_at,
        # An attempt that was lost before its first save is counted, with no time.
        ended_at=started_at + (receipt.get("seconds") or 0),
        queue=spec.queue,
        vo=owner.vo,
        subject=owner.subject,
        # A job that names no CPUs still has one on each of its nodes.
        cpus=(spec.cpus or 1) * spec.nodes if spec.cpus or spec.nodes > 1 else None,
        nodes=spec.nodes,
        cpu_seconds=receipt.get("cpu_seconds"),
        host_memory_bytes=receipt.get("host_memory_bytes"),
        holdings=holdings_of(job, receipt),
    )
    if isinstance(job, Allocation):
        usage = _filled(usage, job.contents)
    # A job that was submitted to 0.1.1 has whichever subject it named.
    verified = owner.subject is not None and job.submission.edition > 1
    return to_rows(usage, verified, usage.jobs, usage.idle_part)


def with_attempt(contents: Contents, job: StoredJob, receipt: Receipt) -> Contents:
    if receipt.get("started_at") is None:
        return contents
    holdings, memories = (
        holdings_of(job, receipt),
        (contents.host_memory_bytes, receipt.get("host_memory_bytes")),
    )
    return Contents(
        jobs=contents.jobs + 1,
        seconds=contents.seconds + max(receipt.get("seconds") or 0, 0),
        cpu_seconds=_known_sum([contents.cpu_seconds, receipt.get("cpu_seconds")]),
        host_memory_bytes=max(filter(None, memories), default=None),
        measured_seconds=contents.measured_seconds + sum(one.measured_seconds for one in holdings),
        used_seconds=contents.used_seconds + sum(one.used_seconds for one in holdings),
        energy_joules=_known_sum([contents.energy_joules, *(one.energy_joules for one in holdings)]),
    )


def _filled(usage: RunUsage, contents: Contents) -> RunUsage:
    """An allocation's times and devices, with its jobs' readings. Their owner's word cannot exceed the former."""
    seconds, devices = usage.ended_at - usage.started_at, sum(one.devices for one in usage.holdings)
    busy = min(contents.seconds, seconds)
    # A scheduler counts whole seconds, so even true receipts may add up to more.
    scale = busy / contents.seconds if contents.seconds else 0
    measured = min(contents.measured_seconds * scale, busy * devices)
    used = min(contents.used_seconds * scale, measured)
    joules = contents.energy_joules and min(contents.energy_joules, (seconds + 1) * devices * MOST_WATTS)
    holdings = tuple(
        one._replace(
            # While it ran no job, its devices are known to have been of no use.
            measured_seconds=measured * one.devices / devices + (seconds - busy) * one.devices,
            used_seconds=used * one.devices / devices,
            energy_joules=joules and joules * one.devices / devices,
        )
        for one in usage.holdings
    )
    return usage._replace(
        cpu_seconds=contents.cpu_seconds and min(contents.cpu_seconds, (seconds + 1) * MOST_CPUS),
        host_memory_bytes=contents.host_memory_bytes,
        holdings=holdings,
        jobs=contents.jobs,
        idle_part=1 - busy / seconds if seconds else 0,
    )


def has_run(database: Database, row: tuple[Any, ...]) -> bool:
    """Under the same id, and at about the same time."""
    query = f"SELECT 1 FROM usage WHERE {SAME_RUN} AND target = ?5 AND user = ?6"
    return bool(database.value(query, *(row[_COLUMNS.index(column)] for column in _RUN)))


def has_times(database: Database, row: tuple[Any, ...]) -> bool:
    """Under any id, and to the microsecond."""
    query = "SELECT 1 FROM usage WHERE " + " AND ".join(f"{column} IS ?" for column in _GROUP_AND_TIMES)
    return bool(database.value(query, *(row[_COLUMNS.index(column)] for column in _GROUP_AND_TIMES)))


def holdings_of(job: StoredJob, receipt: Receipt) -> tuple[HeldDevices, ...]:
    """Without `each_node` a receipt tells of the first node only, and the others' devices are not measured."""
    spec = job.spec
    nodes = 1 if spec.each_node and receipt.get("devices") else spec.nodes
    # Where a node showed no driver, the job held its devices all the same.
    unseen = [DeviceUse(kind="gpu")] * spec.gpus + [DeviceUse(kind="mic")] * spec.mics
    by_model: dict[tuple[str | None, str], list[DeviceUse]] = {}
    for device in receipt.get("devices") or unseen:
        by_model.setdefault((device.get("model"), device.get("kind") or "gpu"), []).append(device)
    return tuple(_holding(*key, devices, nodes) for key, devices in by_model.items())


@cache
def insert(*extras: str) -> str:
    """The statement for rows with these of `EXTRAS`."""
    columns = *_COLUMNS, *extras
    return f"INSERT OR IGNORE INTO usage ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"


def selection(present: Container[str]) -> str:
    """What `from_rows` takes, from a table with the columns that are `present`."""
    return ", ".join([*_COLUMNS, *(name if name in present else "NULL" for name in EXTRAS)])


def to_rows(usage: RunUsage, *extra: object) -> list[tuple[Any, ...]]:
    """`extra` are the values of those that `insert` was given."""
    run = SYSTEMS.get(usage.system, usage.system), *usage[1:_OF_RUN]
    rows = []
    for part, holding in enumerate(usage.holdings or [HeldDevices()]):
        row = *run, part, *holding, *extra
        # Nearly every row is in ASCII, and an import has millions.
        rows.append(row if "".join(filter(None, _texts(row))).isascii() else tuple(map(storable, row)))
    return rows


def from_rows(rows: Iterable[tuple[Any, ...]]) -> Iterator[RunUsage]:
    """The rows may end with the first few of `EXTRAS`."""
    width = len(_COLUMNS)
    for (run, extras), parts in groupby(rows, lambda row: (row[:_OF_RUN], row[width:])):
        fields: tuple[Any, ...] = *run, tuple(HeldDevices._make(row[_OF_RUN + 1 : width]) for row in parts)
        yield RunUsage(*fields, *extras)


def _holding(model: str | None, kind: str, devices: list[DeviceUse], nodes: int) -> HeldDevices:
    count = measured = used = 0.0
    for device in devices:
        share, seconds = device.get("share", 1), device.get("measured_seconds", 0)
        count += share
        measured += seconds * share
        # On a shared card, a job may use more than the part that it is charged for.
        used += seconds * min(device.get("mean_utilization") or 0, share)
    energy = _known_sum(device.get("energy_joules") for device in devices)
    return HeldDevices(model, count * nodes, kind, measured, used, energy)


def _known_sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def storable(value: Any) -> Any:
    """Bytes that are not UTF-8 are spelt out, since reports and records can only show them so."""
    if type(value) is not str or value.isascii():
        return value
    return value.encode(errors="backslashreplace").decode().replace("\\udc", "\\x")
