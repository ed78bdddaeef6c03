"""What APEL's server takes, and how it tells records apart. This follows its loader and its database's schema.

It stores a message whole or not at all. A record replaces the one with the same key, and none can be deleted.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypedDict

# A record of any kind.
Record = Mapping[str, object]
# The procedure that stores a job takes signed 32-bit numbers, although its columns are wider.
LARGEST_NUMBER = 2**31 - 1
LONGEST_TEXT = 255
LONGEST_QUEUE = 100


class SummaryKey(TypedDict):
    """What the jobs in one summary have in common, besides their month."""

    Site: str | None
    SubmitHost: str
    GlobalUserName: str
    VO: str
    VOGroup: str
    VORole: str
    InfrastructureType: str
    ServiceLevelType: str
    ServiceLevel: float
    NodeCount: int
    Processors: int


class JobRecord(SummaryKey):
    MachineName: str
    Queue: str
    LocalJobId: str
    LocalUserId: str
    FQAN: str
    WallDuration: int
    CpuDuration: int
    StartTime: int
    EndTime: int
    InfrastructureDescription: str
    MemoryReal: int | None


class SummaryRecord(SummaryKey):
    Month: int
    Year: int
    EarliestEndTime: int
    LatestEndTime: int
    WallDuration: int
    CpuDuration: int
    NumberOfJobs: int


class SyncRecord(TypedDict):
    Site: str | None
    SubmitHost: str
    Month: int
    Year: int
    NumberOfJobs: int


class AcceleratorRecord(TypedDict):
    MeasurementMonth: int
    MeasurementYear: int
    AssociatedRecordType: str
    AssociatedRecord: str
    GlobalUserName: str | None
    FQAN: str
    SiteName: str | None
    Count: float
    AvailableDuration: int
    ActiveDuration: int | None
    Type: str
    Model: str


SUMMARY_KEY = tuple(SummaryKey.__annotations__)
_KEYS = {
    "jobs": ("LocalJobId", "EndTime"),
    "summaries": (*SUMMARY_KEY, "Year", "Month"),
    "sync": ("SubmitHost", "Year", "Month"),
    "accelerators": ("AssociatedRecord", "Model", "MeasurementYear", "MeasurementMonth"),
}
_AMOUNTS = {"WallDuration", "CpuDuration", "NumberOfJobs", "Count", "AvailableDuration", "ActiveDuration"}
_ABSENT = "", "none", "null"


def key_of(kind: str, record: Record) -> tuple[object, ...]:
    """The database ignores case, and the loader takes some words for no value."""
    values = (record[name] for name in _KEYS[kind])
    folded = (value.lower() if isinstance(value, str) else value for value in values)
    return tuple("" if value in _ABSENT else value for value in folded)


def replacing(kind: str, old: Sequence[Record], new: Sequence[Record]) -> list[Record]:
    """The records to send so that only `new` count. An old one that none of them replaces is sent with no amounts."""
    keys = {key_of(kind, record) for record in new}
    gone = (record for record in old if key_of(kind, record) not in keys)
    return [*({**record, **dict.fromkeys(record.keys() & _AMOUNTS, 0)} for record in gone), *new]


def refusal(job: JobRecord) -> str | None:
    """Why the server would reject a job's record, although its figures may be true."""
    if job["LocalJobId"].lower() in _ABSENT:
        return "APEL takes its id for a missing one"
    if job["CpuDuration"] > LARGEST_NUMBER:
        return "APEL takes no job with over 68 years of CPU time, but would take it in `summaries`"
    return None
