"""The jobs that `show`, `why` and `logs` are about: those that are named, or else the user's latest."""

from __future__ import annotations

import sys

from gpuce.cli.output import note
from gpuce.connections.base import Connection
from gpuce.model.errors import NotFound


def named_or_latest(connection: Connection, words: list[str]) -> list[str]:
    """An empty word, as from a variable that was not set, stays to be refused."""
    if words:
        return [part for word in words for part in word.replace(",", " ").split() or [word]]
    if (latest := connection.latest_job()) is None:
        raise NotFound(f"you have no {'pretend ' * connection.pretend}jobs yet")
    if sys.stderr.isatty():
        note(f"your latest job is {latest}")
    return [str(latest)]


def is_one_job(words: list[str]) -> bool:
    return len(words) == 1 and not {":", "-"} & set(words[0])
