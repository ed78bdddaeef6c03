"""The states of a job."""

from __future__ import annotations

import signal
from enum import StrEnum

from gpuce.model.units import format_size


class State(StrEnum):
    WAITING = "waiting"
    HELD = "held"
    RUNNING = "running"
    SUSPENDED = "suspended"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"


FINAL = frozenset({State.SUCCEEDED, State.FAILED, State.CANCELLED, State.LOST})
UNFINISHED = frozenset(State) - FINAL
UNSTARTED = frozenset({State.WAITING, State.HELD})

# The states in which each command has a meaning.
VERBS = {
    "cancel": UNFINISHED,
    "hold": frozenset({State.WAITING}),
    "release": frozenset({State.HELD}),
    "suspend": frozenset({State.RUNNING}),
    "resume": frozenset({State.SUSPENDED}),
    "retry": FINAL - {State.SUCCEEDED},
    "update": UNFINISHED,
    "purge": FINAL,
}
ON_REQUEST = "cancelled on request"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def out_of_memory(limit: int | None) -> str:
    if limit is None:
        return "the machine ran out of memory, and the kernel killed it; --mem reserves some"
    return f"it used more than its {format_size(limit)} of memory; ask for more with --mem"
