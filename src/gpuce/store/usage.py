"""What ended attempts used, in rows that outlast their jobs."""

from __future__ import annotations

from collections import Counter

from gpuce.model.attempt import Receipt
from gpuce.model.job import Job
from gpuce.store.database import Database


def record_usage(database: Database, job: Job, receipt: Receipt) -> None:
    started_at, seconds = receipt.get("started_at"), receipt.get("seconds")
    if started_at is None or seconds is None:
        return
    models = Counter(device.get("model") for device in receipt.get("devices", [])) or {None: 0}
    for position, (model, count) in enumerate(models.items()):
        database.write(
            "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(job.id, job.serial, job.submission.owner.user, job.spec.target, model, count),
            *(started_at, started_at + seconds, seconds, 0 if position else receipt.get("cpu_seconds")),
        )
