"""The system daemon's note of each open attempt, in a file of root's beside the store.

A job's own files show that the store has lost an attempt, but only this can say since when it has held which devices.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial

import msgspec
from msgspec import Struct

from gpuce.model.attempt import Receipt
from gpuce.model.job import StoredJob
from gpuce.model.life import Life
from gpuce.store.database import Database
from gpuce.system import disk


class OpenNote(Struct, frozen=True, kw_only=True):
    job: int
    # Of its submission, since another queue may have used the same id.
    tag: str
    serial: int
    attempts: int
    retries_left: int
    native_id: str | None
    life: Life
    # None until it has started.
    progress: Receipt | None


class OpenNotes:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._folder = os.path.join(os.path.dirname(database.path), "open")

    def keep(self, job: StoredJob, progress: Receipt | None) -> None:
        assert job.life is not None
        note = OpenNote(
            job=job.id,
            tag=job.submission.tag,
            serial=job.serial,
            attempts=job.attempts,
            retries_left=job.retries_left,
            native_id=job.native_id,
            life=Life(target=job.life.target, handle=job.life.handle, opened_at=job.life.opened_at),
            progress=progress,
        )
        path = f"{self._folder}/{job.id}"
        self._database.write_beside(path, partial(self._write, path, msgspec.to_builtins(note)))

    def drop(self, job_id: int) -> None:
        path = f"{self._folder}/{job_id}"
        self._database.write_beside(path, partial(os.unlink, path))

    def read(self) -> list[OpenNote]:
        """It blocks."""
        notes = []
        for name in os.listdir(self._folder) if os.path.isdir(self._folder) else ():
            with suppress(OSError, msgspec.ValidationError):
                notes.append(msgspec.convert(disk.read_json(f"{self._folder}/{name}"), OpenNote))
        return notes

    def _write(self, path: str, document: object) -> None:
        os.makedirs(self._folder, 0o700, exist_ok=True)
        disk.write_json(path, document)
