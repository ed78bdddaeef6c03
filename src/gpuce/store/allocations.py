"""The open allocations, and for each submission the number of its latest."""

from __future__ import annotations

import msgspec
from msgspec import Struct

from gpuce.model.allocation import Allocation, Contents
from gpuce.model.attempt import Receipt
from gpuce.model.life import Life
from gpuce.model.states import State
from gpuce.store.database import Database, to_json
from gpuce.store.jobs import life_document
from gpuce.store.submissions import Submissions

_IT = "submission = ? AND serial = ?"


class _Details(Struct, frozen=True):
    revision: str
    seconds: float
    pack: str
    state: State
    reason: str | None
    native_id: str | None
    receipt: Receipt


class StoredAllocations:
    def __init__(self, database: Database, submissions: Submissions) -> None:
        self._database, self._submissions = database, submissions

    def open(self) -> list[Allocation]:
        query = "SELECT submission, serial, life, details, contents FROM allocations WHERE life IS NOT NULL"
        return [self._load(*row) for row in self._database.rows(query)]

    def last_serial(self, first_id: int) -> int:
        query = "SELECT max(serial) FROM allocations WHERE submission = ?"
        return int(self._database.value(query, first_id) or 0)

    def save(self, one: Allocation) -> None:
        submission, seconds = one.submission, one.spec.time or 0
        details = _Details(
            submission.revision, seconds, one.pack, one.state, one.reason, one.native_id, one.receipt
        )
        documents = (to_json(msgspec.to_builtins(part)) for part in (details, one.contents))
        row = submission.id, one.serial, life_document(one.life), *documents
        self._database.write("INSERT OR REPLACE INTO allocations VALUES (?, ?, ?, ?, ?)", *row)

    def save_contents(self, one: Allocation) -> None:
        contents = to_json(msgspec.to_builtins(one.contents))
        query = f"UPDATE allocations SET contents = ? WHERE {_IT}"
        self._database.write(query, contents, one.submission.id, one.serial)

    def close(self, first_id: int, serial: int) -> None:
        """Of closed ones, only the latest stays."""
        last = max(serial, self.last_serial(first_id))
        self._database.write(
            "INSERT OR REPLACE INTO allocations VALUES (?, ?, NULL, '', '')", first_id, serial
        )
        query = "DELETE FROM allocations WHERE submission = ? AND life IS NULL AND serial < ?"
        self._database.write(query, first_id, last)

    def _load(self, first_id: int, serial: int, life: str, text: str, contents: str) -> Allocation:
        parsed = self._database.parsed
        details = msgspec.convert(parsed(text), _Details)
        submission = self._submissions.get(first_id, details.revision)
        one = Allocation.after(serial, submission, details.seconds, details.pack)
        one.state, one.reason = details.state, details.reason
        one.attempts, one.native_id, one.receipt = 1, details.native_id, details.receipt
        one.life, one.contents = (
            msgspec.convert(parsed(life), Life),
            msgspec.convert(parsed(contents), Contents),
        )
        return one
