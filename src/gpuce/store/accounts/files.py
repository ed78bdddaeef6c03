"""Accounting's own SQLite files, which commands write, apart from the daemons' stores.

They keep a rollback journal, since that works between hosts that share a folder and WAL does not.
"""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from gpuce.home import Home
from gpuce.model.errors import GpuceError, Refused
from gpuce.store.database import explain

_WAIT_SECONDS = 120


def accounts_path(home: Home, name: str) -> str:
    return os.path.join(home.root, "accounting", f"{name}.db")


@contextmanager
def open_accounts(home: Home, name: str, *formats: Sequence[str]) -> Iterator[sqlite3.Connection]:
    """Creates or upgrades it if need be. Each of `formats` makes that format from the one before.

    Transactions are the caller's to begin, and one left open is rolled back.
    """
    path = accounts_path(home, name)
    if home.system and os.geteuid() != 0:
        raise Refused("only root keeps the accounts of a system daemon; run this as root, or set GPUCE_HOME")
    home.create()
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=_WAIT_SECONDS, isolation_level=None)) as connection:
            latest = len(formats)
            if _format(connection) < latest:
                with transaction(connection):
                    for number in range(_format(connection), latest):
                        for statement in *formats[number], f"PRAGMA user_version = {number + 1}":
                            connection.execute(statement)
            if _format(connection) > latest:
                raise GpuceError(
                    f"{path} has format {_format(connection)}, and this gpuce knows only up to {latest}. Upgrade gpuce."
                )
            yield connection
    except sqlite3.Error as error:
        raise GpuceError(explain(error, path)) from None


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


def _format(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])
