"""Telling the user what a command is waiting for, when that takes long."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

SILENT_SECONDS = 5.0
_said: set[str] = set()


def say(message: str) -> None:
    print(f"gpuce: {message}", file=sys.stderr, flush=True)


def say_once(message: str) -> None:
    """A command that follows a job meets the same delay again and again."""
    if message not in _said:
        _said.add(message)
        say(message)


@contextmanager
def waiting_for(what: str, expected_seconds: float = 0) -> Iterator[None]:
    """Says so if the body takes much longer than expected. No signal interrupts a wait for NFS, so a thread does."""
    timer = threading.Timer(expected_seconds + SILENT_SECONDS, say_once, [f"waiting for {what}"])
    with suppress(RuntimeError):  # The user's limits allow no more threads.
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()
