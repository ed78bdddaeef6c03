"""Administrators' corrections. They are only ever added, and the rows that they correct are never changed."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gpuce.home import Home
from gpuce.model.usage import HeldDevices, RunUsage
from gpuce.store.accounts.files import accounts_path, open_accounts, transaction

_NAME = "corrections"
_FORMAT_1 = (
    """CREATE TABLE corrections (
        number INTEGER PRIMARY KEY, original TEXT NOT NULL, at REAL NOT NULL, by TEXT NOT NULL,
        reason TEXT NOT NULL, withdrawn INTEGER NOT NULL, run TEXT NOT NULL
    )""",
)
# SQLite's JSON functions would refuse a faulty run's figures.
_MENTIONING = """
    SELECT * FROM corrections WHERE ?1 = ''
    OR original IN (SELECT original FROM corrections WHERE instr(original, ?1) OR instr(run, ?1)) ORDER BY number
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
    # The earliest first.
    corrections: list[Correction]

    @property
    def latest(self) -> Correction:
        return self.corrections[-1]


def read_corrections(home: Home, user: str | None = None) -> list[Corrected]:
    """With `user`, only of the runs that are theirs or ever were."""
    if not os.path.exists(accounts_path(home, _NAME)):
        return []
    found: dict[str, list[Correction]] = {}
    with open_accounts(home, _NAME, _FORMAT_1) as connection:
        rows = connection.execute(_MENTIONING, ["" if user is None else json.dumps({"user": user})[1:-1]])
        for _, original, at, by, reason, withdrawn, run in rows:
            one = Correction(at, by, json.loads(reason), bool(withdrawn), _run(run))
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
    connection.execute("INSERT INTO corrections VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)


def _document(run: RunUsage) -> str:
    return json.dumps(run._asdict() | {"holdings": [held._asdict() for held in run.holdings]})


def _run(document: str) -> RunUsage:
    fields: dict[str, Any] = json.loads(document)
    fields["holdings"] = tuple(HeldDevices(**held) for held in fields["holdings"])
    return RunUsage(**fields)
