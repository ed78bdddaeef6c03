"""Which jobs each submission, or a single job of it, still waits for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gpuce.model.job import StoredJob
from gpuce.store.database import Database

_PAGE = 50


class Waiter(NamedTuple):
    submission: int
    # 0 stands for all of its jobs.
    job: int = 0


class Dependency(NamedTuple):
    waiter: Waiter
    upon: int
    needs_success: bool


def waiters_of(job: StoredJob) -> tuple[Waiter, Waiter]:
    return Waiter(job.submission.id), Waiter(job.submission.id, job.id)


class Dependencies:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, dependency: Dependency) -> None:
        statement = """
            INSERT INTO dependencies (submission, job, upon, needs_success) VALUES (?, ?, ?, ?)
            ON CONFLICT (submission, job, upon) DO UPDATE SET needs_success = excluded.needs_success
        """
        self._database.write(statement, *dependency.waiter, dependency.upon, dependency.needs_success)

    def remove(self, dependency: Dependency) -> None:
        statement = "DELETE FROM dependencies WHERE submission = ? AND job = ? AND upon = ?"
        self._database.write(statement, *dependency.waiter, dependency.upon)

    def clear(self, submission: int) -> Iterator[None]:
        for dependency in self.within(submission):
            self.remove(dependency)
            yield

    def has_dependants(self, upon: int) -> bool:
        return bool(self._database.value("SELECT 1 FROM dependencies WHERE upon = ? LIMIT 1", upon))

    def waits(self, *waiters: Waiter) -> bool:
        query = "SELECT 1 FROM dependencies WHERE submission = ? AND job = ? LIMIT 1"
        return any(self._database.value(query, *waiter) for waiter in waiters)

    def submissions(self) -> Iterator[int]:
        """Those that have any."""
        query, first_id = "SELECT min(submission) FROM dependencies WHERE submission > ?", 0
        while first_id := self._database.value(query, first_id):
            yield first_id

    def span(self, waiter: Waiter) -> tuple[int, int] | None:
        """The first and the last job that it waits for."""
        query = "SELECT upon FROM dependencies WHERE submission = ? AND job = ? ORDER BY upon {} LIMIT 1"
        if (first := self._database.value(query.format("ASC"), *waiter)) is None:
            return None
        return first, self._database.value(query.format("DESC"), *waiter)

    def upon(self, job_id: int) -> Iterator[Dependency]:
        return self._each({"upon": job_id})

    def of(self, waiter: Waiter) -> Iterator[Dependency]:
        return self._each(waiter._asdict())

    def within(self, submission: int) -> Iterator[Dependency]:
        """Those of a submission and of each of its jobs."""
        return self._each({"submission": submission})

    def _each(self, known: dict[str, int]) -> Iterator[Dependency]:
        rest = [column for column in ("submission", "job", "upon") if column not in known]
        order, places = ", ".join(rest), ", ".join("?" * len(rest))
        chosen = " AND ".join(f"{column} = ?" for column in known)
        query = f"""
            SELECT submission, job, upon, needs_success, {order} FROM dependencies
            WHERE {chosen} AND ({order}) > ({places}) ORDER BY {order} LIMIT {_PAGE}
        """
        last, more = [-1] * len(rest), True
        while more and (page := self._database.rows(query, *known.values(), *last)):
            last, more = page[-1][4:], len(page) == _PAGE
            for submission, job, upon, needs_success, *_ in page:
                yield Dependency(Waiter(submission, job), upon, bool(needs_success))
