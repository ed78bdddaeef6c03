"""One daemon's store, opened."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from gpuce.store.allocations import StoredAllocations
from gpuce.store.chores import Chores
from gpuce.store.database import Database
from gpuce.store.dependencies import Dependencies
from gpuce.store.footprints import Footprints
from gpuce.store.history import History
from gpuce.store.jobs import Jobs
from gpuce.store.journal import Journal
from gpuce.store.migration import migrate
from gpuce.store.opennotes import OpenNotes
from gpuce.store.submissions import Submissions
from gpuce.store.tallies import Tallies
from gpuce.store.tokens import TokenTable
from gpuce.store.values import StoredValue


class Store:
    """`fail` is called when a write fails, and must not return."""

    def __init__(self, path: str, fail: Callable[[str], NoReturn]) -> None:
        migrate(path)
        self.database = database = Database(path, fail)
        self.submissions = Submissions(database)
        self.jobs = Jobs(database, self.submissions)
        self.allocations = StoredAllocations(database, self.submissions)
        self.tallies = Tallies(database)
        self.footprints = Footprints(database)
        self.history = History(database)
        self.dependencies = Dependencies(database)
        self.chores = Chores(database)
        self.tokens = TokenTable(database)
        self.journal = Journal(database)
        self.open_notes = OpenNotes(database)

        # An id at which the search for a free one may begin.
        self.next_id = StoredValue(database, "next_id", 1)
        # Each submission that was given a lower id has been compared with its files.
        self.compared_up_to = StoredValue(database, "compared_up_to", 1)
        # The number of the latest change to jobs' options that is noted beside their submission's record.
        self.revised_up_to = StoredValue(database, "revised_up_to", 0)
        # The submission that is being copied from another host's store.
        self.taking_over = StoredValue[int | None](database, "taking_over", None)
        # The reason for each target and device that is out of service, by name or UUID.
        self.drains = StoredValue[dict[str, str]](database, "drains", {})
        # The time and the reason for each that is to be.
        self.planned_drains = StoredValue[dict[str, tuple[float, str]]](database, "planned_drains", {})
        # For each user, their GPU-seconds as they counted at some time, and that time.
        self.shares = StoredValue[dict[str, list[float]]](database, "shares", {})
        # The last good settings, and where they came from.
        self.settings = StoredValue[dict[str, Any]](database, "settings", {})
        self.settings_source = StoredValue[tuple[str, bool, str | None] | None](database, "source", None)
