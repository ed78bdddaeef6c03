"""Submissions as rows."""

from __future__ import annotations

import os
from collections import OrderedDict
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from gpuce.model.job import Submission
from gpuce.store.database import Database, to_json

INSERT = f"INSERT INTO submissions VALUES ({', '.join('?' * 11)})"
# A submission is large above this size. It has an outline above the second.
LARGE_BYTES = 64 << 10
_OUTLINED_BYTES = 4 << 10
# What Python needs for each piece of text, besides its characters.
_BYTES_FOR_EACH_WORD = 64
_CACHED_BYTES = 32 << 20
_CACHED = 4096


class Key(NamedTuple):
    """What tells a repeated submission from a new one."""

    # A hash of the owner and their word for it.
    name: str
    # A hash of what was asked for.
    fingerprint: str


def size_of(submission: Submission) -> int:
    """Roughly the bytes that it takes in memory."""
    return _size(_to_document(submission))


def to_row(submission: Submission, key: Key, whole: bool) -> tuple[object, ...]:
    document, outline = _to_document(submission), None
    if (size := _size(document)) > _OUTLINED_BYTES:
        spec = replace(submission.spec, command=(), sandbox=None, mount=(), native=())
        lists: dict[str, Any] = {"warnings": (), "variable_names": (), "waits_for": {}, "origin": None}
        outline = _to_document(replace(submission, spec=spec, **lists))
    return (
        *(submission.id, *key, whole, submission.owner.uid, size, size > LARGE_BYTES),
        *(submission.count, os.fsencode(submission.spec.target), outline, document),
    )


class Submissions:
    def __init__(self, database: Database) -> None:
        self._database = database
        # The size of all that has been read from the store, by which a reader sees what its work has cost.
        self.bytes_read = 0
        self._cache: OrderedDict[tuple[int, str, bool], tuple[Submission, int]] = OrderedDict()
        self._cached_bytes = 0

    def get(self, first_id: int, revision: str = "") -> Submission:
        return self._cached(first_id, revision, outlined=False)

    def outline(self, first_id: int, revision: str = "") -> Submission:
        """It may lack its command, sandbox, mounts, native options and warnings, and so is always cheap."""
        return self._cached(first_id, revision, outlined=True)

    def size(self, first_id: int) -> int:
        return int(self._database.value("SELECT size FROM submissions WHERE id = ?", first_id) or 0)

    def exists(self, first_id: int) -> bool:
        return bool(self._database.value("SELECT 1 FROM submissions WHERE id = ?", first_id))

    def is_whole(self, first_id: int) -> bool:
        return bool(self._database.value("SELECT whole FROM submissions WHERE id = ?", first_id))

    def containing(self, job_id: int) -> Submission | None:
        outline = self.outline_containing(job_id)
        return outline and self.get(outline.id)

    def outline_containing(self, job_id: int) -> Submission | None:
        first_id = self._database.value("SELECT max(id) FROM submissions WHERE id <= ?", job_id)
        return submission if first_id and job_id in (submission := self.outline(first_id)).ids else None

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
        self.delete(submission.id)  # REPLACE would pass by the triggers.
        self._database.write(INSERT, *to_row(submission, key, whole=False))

    def set_whole(self, first_id: int, whole: bool) -> None:
        self._database.write("UPDATE submissions SET whole = ? WHERE id = ?", whole, first_id)

    def delete(self, first_id: int) -> None:
        self._database.write("DELETE FROM submissions WHERE id = ?", first_id)

    def _cached(self, first_id: int, revision: str, outlined: bool) -> Submission:
        if known := self._cache.get(name := (first_id, revision, outlined)):
            self._cache.move_to_end(name)
            return known[0]
        if revision:
            self._database.parsed(revision)  # It may be damaged.
            # It shares the rest with the one that it was made from.
            submission, size = self._cached(first_id, "", outlined).revised(revision), _size(revision)
        else:
            column = "outline" if outlined else "document"
            document = self._database.value(f"SELECT {column} FROM submissions WHERE id = ?", first_id)
            if outlined and document is None:
                return self.get(first_id)
            submission, size = msgspec.convert(self._database.parsed(document), Submission), _size(document)
        self._cache[name] = submission, size
        self._cached_bytes += size
        self.bytes_read += size
        while len(self._cache) > _CACHED or (self._cached_bytes > _CACHED_BYTES and len(self._cache) > 1):
            self._cached_bytes -= self._cache.popitem(last=False)[1][1]
        return submission


def _to_document(submission: Submission) -> str:
    return to_json(msgspec.to_builtins(submission))


def _size(document: str) -> int:
    return len(document) + _BYTES_FOR_EACH_WORD * document.count('","')
