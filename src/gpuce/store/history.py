"""Each job's receipts and events."""

from __future__ import annotations

import json

from gpuce.model.attempt import Receipt
from gpuce.model.job import StoredJob
from gpuce.store.database import Database, to_json


class History:
    def __init__(self, database: Database) -> None:
        self._database = database

    def receipts(self, job: StoredJob) -> list[Receipt]:
        """Of each attempt, in order."""
        return list(self.receipts_by_serial(job).values())

    def receipts_by_serial(self, job: StoredJob) -> dict[int, Receipt]:
        query = "SELECT serial, receipt FROM attempts WHERE job = ? ORDER BY serial"
        return {serial: json.loads(receipt) for serial, receipt in self._database.rows(query, job.id)}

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
        self._database.write(
            "INSERT INTO events VALUES (?1, (SELECT coalesce(max(number), 0) + 1 FROM events WHERE job = ?1), ?2, ?3)",
            *(job.id, at, event),
        )

    def copy(self, job: StoredJob, other: History) -> None:
        for serial, receipt in other.receipts_by_serial(job).items():
            self.keep_receipt(job, serial, receipt)
        for at, event in other.events(job):
            self.log(job, at, event)

    def delete(self, job: StoredJob) -> None:
        for table in "attempts", "events":
            self._database.write(f"DELETE FROM {table} WHERE job = ?", job.id)
