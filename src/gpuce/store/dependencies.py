"""Which jobs each submission still waits for."""

from __future__ import annotations

from collections.abc import Iterator

from gpuce.store.database import Database

_PAGE = 50


class Dependencies:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, submission: int, upon: int, needs_success: bool) -> None:
        statement = """
            INSERT INTO dependencies VALUES (?, ?, ?)
            ON CONFLICT (submission, upon) DO UPDATE SET needs_success = excluded.needs_success
        """
        self._database.write(statement, submission, upon, needs_success)

    def remove(self, submission: int, upon: int) -> None:
        self._database.write("DELETE FROM dependencies WHERE submission = ? AND upon = ?", submission, upon)

    def clear(self, submission: int) -> Iterator[None]:
        for upon, _ in self.awaited(submission):
            self.remove(submission, upon)
            yield

    def has_dependants(self, upon: int) -> bool:
        return bool(self._database.value("SELECT 1 FROM dependencies WHERE upon = ? LIMIT 1", upon))

    def span(self, submission: int) -> tuple[int, int] | None:
        """The first and the last job that it waits for."""
        query = "SELECT upon FROM dependencies WHERE submission = ? ORDER BY upon {} LIMIT 1"
        if (first := self._database.value(query.format("ASC"), submission)) is None:
            return None
        return first, self._database.value(query.format("DESC"), submission)

    def dependants(self, upon: int) -> Iterator[tuple[int, bool]]:
        """Each submission that waits for a job, and whether the job must succeed."""
        return self._each("submission", "upon", upon)

    def awaited(self, submission: int) -> Iterator[tuple[int, bool]]:
        """Each job that a submission waits for, and whether it must succeed."""
        return self._each("upon", "submission", submission)

    def _each(self, wanted: str, known: str, value: int) -> Iterator[tuple[int, bool]]:
        query = f"SELECT {wanted}, needs_success FROM dependencies WHERE {known} = ? AND {wanted} > ? "
        query += "ORDER BY 1 LIMIT ?"
        last, more = 0, True
        while more and (page := self._database.rows(query, value, last, _PAGE)):
            last, more = page[-1][0], len(page) == _PAGE
            yield from ((other, bool(needs_success)) for other, needs_success in page)
