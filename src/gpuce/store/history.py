"""Each job's receipts and events."""

from __future__ import annotations

from collections.abc import Iterator

from gpuce.model.attempt import Receipt
from gpuce.model.job import StoredJob
from gpuce.store.database import Database, to_json

# Holding and releasing a job adds events without end, so only the latest are kept.
_KEPT_EVENTS = 1000
_PAGE = 10


class History:
    def __init__(self, database: Database) -> None:
        self._database = database

    def receipts(self, job: StoredJob) -> list[Receipt]:
        """Of each attempt, in order."""
        return list(self.receipts_by_serial(job).values())

    def each_receipt(self, job: StoredJob) -> Iterator[Receipt]:
        """The same, read a few at a time."""
        query = (
            f"SELECT serial, receipt FROM attempts WHERE job = ? AND serial > ? ORDER BY serial LIMIT {_PAGE}"
        )
        serial, more = 0, True
        while more and (page := self._database.rows(query, job.id, serial)):
            serial, more = page[-1][0], len(page) == _PAGE
            yield from (self._database.parsed(receipt) for _, receipt in page)

    def last_receipt(self, job: StoredJob) -> Receipt | None:
        query = "SELECT receipt FROM attempts WHERE job = ? ORDER BY serial DESC LIMIT 1"
        receipt: Receipt | None = self._database.parsed(self._database.value(query, job.id) or "null")
        return receipt

    def receipts_by_serial(self, job: StoredJob) -> dict[int, Receipt]:
        query = "SELECT serial, receipt FROM attempts WHERE job = ? ORDER BY serial"
        return {
            serial: self._database.parsed(receipt) for serial, receipt in self._database.rows(query, job.id)
        }

    def keep_receipt(self, job: StoredJob, serial: int, receipt: Receipt) -> None:
        self._database.write(
            "INSERT OR REPLACE INTO attempts VALUES (?, ?, ?)", job.id, serial, to_json(receipt)
        )

    def drop_receipt(self, job: StoredJob) -> None:
        """That of its latest attempt."""
        self._database.write("DELETE FROM attempts WHERE job = ? AND serial = ?", job.id, job.serial)

    def events(self, job: StoredJob) -> list[tuple[float, str]]:
        return self._database.rows("SELECT at, event FROM events WHERE job = ? ORDER BY number", job.id)

    def log(self, job: StoredJob, at: float, event: str) -> None:
        number = (self._database.value("SELECT max(number) FROM events WHERE job = ?", job.id) or 0) + 1
        self._database.write("INSERT INTO events VALUES (?, ?, ?, ?)", job.id, number, at, event)
        if number > _KEPT_EVENTS:
            self._database.write(
                "DELETE FROM events WHERE job = ? AND number <= ?", job.id, number - _KEPT_EVENTS
            )

    def copy(self, job: StoredJob, other: History) -> None:
        for serial, receipt in other.receipts_by_serial(job).items():
            self.keep_receipt(job, serial, receipt)
        for at, event in other.events(job):
            self.log(job, at, event)

    def delete(self, job: StoredJob) -> None:
        for table in "attempts", "events":
            self._database.write(f"DELETE FROM {table} WHERE job = ?", job.id)
