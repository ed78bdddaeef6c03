"""Administrators' corrections. They are only ever added, and the rows that they correct are never changed."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf, isfinite
from typing import Any, NamedTuple

import msgspec

from gpuce.home import Home
from gpuce.model.usage import HeldDevices, RunUsage
from gpuce.store.accounts.files import accounts_path, open_accounts, transaction
from gpuce.store.accounts.merging import ZONE_RANGE
from gpuce.store.usage import storable

_NAME = "corrections"
_FORMAT_1 = (
    """CREATE TABLE corrections (
        number INTEGER PRIMARY KEY, original TEXT NOT NULL, at REAL NOT NULL, by TEXT NOT NULL,
        reason TEXT NOT NULL, withdrawn INTEGER NOT NULL, run TEXT NOT NULL,
        last_end REAL NOT NULL  -- the later of the original's and the run's
    )""",
)
# SQLite's JSON functions would refuse a faulty run's figures.
_CHOSEN = """
    SELECT original, at, by, reason, withdrawn, run FROM corrections
    WHERE (?1 = '' OR original IN (SELECT original FROM corrections WHERE instr(original, ?1) OR instr(run, ?1)))
    AND (?2 <= 0 OR original IN (SELECT original FROM corrections WHERE last_end >= ?2)) ORDER BY number
"""


class Correction(NamedTuple):
    at: float
    by: str
    reason: str
    withdrawn: bool
    # The whole of it, as it is to be counted.
    run: RunUsage


class Corrected(NamedTuple):
    original: RunUsage
    # The earliest first. A run that has only been looked up has none.
    corrections: list[Correction]

    @property
    def run(self) -> RunUsage:
        """As it now stands."""
        return self.corrections[-1].run if self.corrections else self.original

    @property
    def withdrawn(self) -> bool:
        return bool(self.corrections) and self.corrections[-1].withdrawn


def read_corrections(home: Home, user: str | None = None, since: float = 0) -> list[Corrected]:
    """With `user`, only of the runs that are theirs or ever were. It may leave out those that ended before `since`."""
    if not os.path.exists(accounts_path(home, _NAME)):
        return []
    found: dict[str, list[Correction]] = {}
    with open_accounts(home, _NAME, _FORMAT_1) as connection:
        mention = "" if user is None else json.dumps({"user": storable(user)})[1:-1]
        # An original may have been imported again, in another zone.
        for original, at, by, reason, withdrawn, run in connection.execute(
            _CHOSEN, (mention, since - ZONE_RANGE)
        ):
            one = Correction(at, by, _decoded(reason), bool(withdrawn), _run(run))
            found.setdefault(original, []).append(one)
    return [Corrected(_run(original), corrections) for original, corrections in found.items()]


@contextmanager
def correcting(home: Home) -> Iterator[Callable[[RunUsage, Correction], None]]:
    """Gives a function that corrects an original. All its corrections are stored, or none.

    Other administrators wait meanwhile, so what is read before the first correction is still so when it is made.
    """
    with open_accounts(home, _NAME, _FORMAT_1) as connection, transaction(connection):
        yield lambda original, correction: _add(connection, original, correction)


def _add(connection: sqlite3.Connection, original: RunUsage, one: Correction) -> None:
    row = _document(original), one.at, one.by, json.dumps(one.reason), one.withdrawn, _document(one.run)
    ends = original.ended_at, one.run.ended_at
    last_end = max(end if isinstance(end, float) and isfinite(end) else inf for end in ends)
    connection.execute("INSERT INTO corrections VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", (*row, last_end))


def _document(run: RunUsage) -> str:
    return json.dumps(run._asdict() | {"holdings": [held._asdict() for held in run.holdings]})


def _run(document: str) -> RunUsage:
    fields: dict[str, Any] = _decoded(document)
    fields["holdings"] = tuple(HeldDevices(**held) for held in fields["holdings"])
    return RunUsage(**fields)


def _decoded(document: str) -> Any:
    """msgspec is the quicker by far, but refuses a faulty run's figures, and text that is not UTF-8."""
    try:
        return msgspec.json.decode(document)
    except msgspec.DecodeError:
        return json.loads(document)
