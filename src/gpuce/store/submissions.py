"""Submissions as rows."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import NamedTuple

import msgspec

from gpuce.model.job import Submission
from gpuce.store.database import Database, to_json


class Key(NamedTuple):
    """What tells a repeated submission from a new one."""

    # A hash of the owner and their word for it.
    name: str
    # A hash of what was asked for.
    fingerprint: str


def to_document(submission: Submission) -> str:
    return to_json(msgspec.to_builtins(submission))


class Submissions:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.get = lru_cache(maxsize=4096)(self._load)

    def exists(self, first_id: int) -> bool:
        return bool(self._database.value("SELECT 1 FROM submissions WHERE id = ?", first_id))

    def is_whole(self, first_id: int) -> bool:
        return bool(self._database.value("SELECT whole FROM submissions WHERE id = ?", first_id))

    def containing(self, job_id: int) -> Submission | None:
        first_id = self._database.value("SELECT max(id) FROM submissions WHERE id <= ?", job_id)
        return submission if first_id and job_id in (submission := self.get(first_id)).ids else None

    def with_key(self, name: str) -> Submission | None:
        first_id = self._database.value("SELECT id FROM submissions WHERE key = ? AND whole", name)
        return None if first_id is None else self.get(first_id)

    def key(self, first_id: int) -> Key:
        return Key(*self._database.rows("SELECT key, fingerprint FROM submissions WHERE id = ?", first_id)[0])

    def in_part(self) -> list[Submission]:
        return [
            self.get(first_id)
            for (first_id,) in self._database.rows("SELECT id FROM submissions WHERE NOT whole")
        ]

    def add(self, submission: Submission, key: Key) -> None:
        """It is not whole yet."""
        self._database.write(
            "INSERT OR REPLACE INTO submissions VALUES (?, ?, ?, 0, ?)",
            submission.id,
            *key,
            to_document(submission),
        )

    def set_whole(self, first_id: int, whole: bool) -> None:
        self._database.write("UPDATE submissions SET whole = ? WHERE id = ?", whole, first_id)

    def delete(self, first_id: int) -> None:
        self._database.write("DELETE FROM submissions WHERE id = ?", first_id)

    def _load(self, first_id: int) -> Submission:
        document = self._database.value("SELECT document FROM submissions WHERE id = ?", first_id)
        return msgspec.convert(json.loads(document), Submission)
