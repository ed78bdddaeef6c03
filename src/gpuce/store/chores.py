"""Work that follows from a stored change. It is noted in the same commit, so that a restart finishes it."""

from __future__ import annotations

from typing import Literal, NamedTuple

from gpuce.store.database import Database

Kind = Literal[
    # A job has ended in the state `detail`, and what waits for it has yet to hear.
    "tell_dependants",
    # A submission waits for nothing more.
    "unblock",
    # A submission's jobs can never start, for the reason `detail`.
    "cancel",
    # No job of a submission can run again, so its variables are no longer needed.
    "forget_variables",
    # All of a submission's jobs have ended, the last of them being `detail`, and someone has asked to be told.
    "notify",
]


class Chore(NamedTuple):
    kind: Kind
    subject: int
    detail: str = ""


class Chores:
    def __init__(self, database: Database) -> None:
        self._database = database

    def pending(self, *kinds: Kind) -> list[Chore]:
        query = "SELECT * FROM chores WHERE kind = ?"
        return [Chore(*row) for kind in kinds for row in self._database.rows(query, kind)]

    def add(self, chore: Chore) -> bool:
        """False if the same is pending already."""
        if self._database.value("SELECT 1 FROM chores WHERE kind = ? AND subject = ?", *chore[:2]):
            return False
        self._database.write("INSERT INTO chores VALUES (?, ?, ?)", *chore)
        return True

    def done(self, chore: Chore) -> None:
        self._database.write("DELETE FROM chores WHERE kind = ? AND subject = ?", *chore[:2])
