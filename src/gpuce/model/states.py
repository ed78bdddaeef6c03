"""The state machine of a job."""

from __future__ import annotations

from enum import StrEnum

from gpuce.model.attempt import Receipt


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

# A scheduler is seen only now and then, so an unfinished job may turn up in any state.
# A final state is left only by `retry`.
MOVES = {state: frozenset(State) for state in UNFINISHED} | {
    state: frozenset({State.WAITING}) for state in FINAL
}

# The states in which each command has a meaning.
VERBS = {
    "cancel": UNFINISHED,
    "hold": frozenset({State.WAITING}),
    "release": frozenset({State.HELD}),
    "suspend": frozenset({State.RUNNING}),
    "resume": frozenset({State.SUSPENDED}),
    "retry": FINAL - {State.SUCCEEDED},
    "purge": FINAL,
}
ON_REQUEST = "cancelled on request"


def outcome(receipt: Receipt, cancel_reason: str | None) -> tuple[State, str | None, str | None]:
    """The state, reason code and reason that an ended attempt gives its job."""
    cause, message = receipt.get("cause"), receipt.get("message")
    if cause is None and receipt.get("exit_code") == 0:
        return State.SUCCEEDED, None, None
    if cancel_reason:
        return State.CANCELLED, "cancelled", cancel_reason
    if cause is not None:
        state = {"cancelled": State.CANCELLED, "lost": State.LOST}.get(cause, State.FAILED)
        return state, cause, message
    if (number := receipt.get("signal")) is not None:
        return State.FAILED, "signal", f"killed by {signal_name(number)}"
    return State.FAILED, "exit_code", f"exited with status {receipt.get('exit_code')}"


def signal_name(number: int) -> str:
    import signal

    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
