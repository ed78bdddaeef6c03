"""How much of the store each user takes up. Triggers keep the numbers."""

from __future__ import annotations

from typing import NamedTuple

from gpuce.store.database import Database

# The schema's triggers have this number too.
DEPENDENCY_BYTES = 32


class Footprint(NamedTuple):
    jobs: int = 0
    submissions: int = 0
    # The bytes of the submissions, of their jobs' names, parameters and lines, and of their dependencies.
    size: int = 0
    # The part of that which large submissions take, since the daemon may have to keep those in memory.
    large_size: int = 0


class Footprints:
    def __init__(self, database: Database) -> None:
        self._database = database

    def of(self, uid: int) -> Footprint:
        query = """
            SELECT (SELECT coalesce(sum(count), 0) FROM totals WHERE uid = ?1), submissions, size, large_size
            FROM footprints WHERE uid = ?1
        """
        rows = self._database.rows(query, uid)
        return Footprint(*rows[0]) if rows else Footprint()
