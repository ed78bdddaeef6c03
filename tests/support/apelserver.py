"""Stores messages as APEL's server does: each whole or not at all, and each record in place of the one with its key."""

import time

from tests.support.apel import parse, send

_KEYS = {
    "jobs": "LocalJobId EndTime",
    "summaries": "Year Month GlobalUserName VO SubmitHost InfrastructureType ServiceLevel NodeCount Processors",
    "sync": "Year Month SubmitHost",
}
_KINDS = {
    "APEL-individual-job-message": "jobs",
    "APEL-summary-job-message": "summaries",
    "APEL-sync-message": "sync",
}
_NUMBERS = (
    "WallDuration CpuDuration Processors NodeCount MemoryReal NumberOfJobs StartTime EndTime Month Year"
)


class ApelServer:
    def __init__(self):
        self.tables = {kind: {} for kind in _KEYS}

    def receive(self, folder):
        """Empties SSM's queue. No message may be rejected."""
        for text in send(folder):
            self.load(text)

    def load(self, text):
        header, records = parse(text)
        kind = _KINDS[header.partition(":")[0]]
        for record in [_checked(kind, record) for record in records]:
            self.tables[kind][tuple(str(record.get(name)).lower() for name in _KEYS[kind].split())] = record

    def rows(self, kind, *names):
        return sorted((tuple(map(record.get, names)) for record in self.tables[kind].values()), key=str)

    def used(self, *names):
        """The summaries that count for something."""
        return [row[1:] for row in self.rows("summaries", "NumberOfJobs", *names) if row[0]]


def _checked(kind, record):
    record = {name: value for name, value in record.items() if value.lower() not in ("", "none", "null")}
    for name, value in record.items():
        assert len(value) <= (100 if name in ("Queue", "InfrastructureDescription") else 255), name
        if name in _NUMBERS.split():
            record[name] = int(value)
            assert 0 <= record[name] < (2**63 if kind == "summaries" and "Duration" in name else 2**31), name
    if kind == "jobs":
        assert "LocalJobId" in record and record["StartTime"] <= record["EndTime"] <= time.time()
    return record
