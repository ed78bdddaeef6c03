"""The life of an attempt. Pure: an event and the time go in, and a new state and instructions come out.

Reports may be late or repeated. One that has no move from the attempt's phase changes no phase, so nothing can
take an attempt back to before its start.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import inf
from signal import SIGKILL
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gpuce.model.attempt import Receipt
from gpuce.model.life import (
    Acknowledged,
    Cancel,
    Ended,
    Event,
    Granted,
    HandleChanged,
    Held,
    InTouch,
    Life,
    Missing,
    NeverStarted,
    OutOfMemory,
    OutOfTouch,
    Phase,
    Queued,
    Recall,
    Running,
    Started,
    StopRequest,
    Suspended,
    Tick,
    Timing,
)
from gpuce.model.states import State, signal_name

_NOT_STARTED = Phase.OFFERED, Phase.QUEUED, Phase.HELD, Phase.STARTING
# For each report of where an attempt is, the phase that it leads to from each phase.
MOVES: Mapping[type[Event], Mapping[Phase, Phase]] = {
    Acknowledged: {Phase.OFFERED: Phase.QUEUED},
    Queued: dict.fromkeys(_NOT_STARTED, Phase.QUEUED),
    Held: dict.fromkeys(_NOT_STARTED, Phase.HELD),
    Running: {**dict.fromkeys(_NOT_STARTED, Phase.STARTING), Phase.SUSPENDED: Phase.RUNNING},
    Started: dict.fromkeys(_NOT_STARTED, Phase.RUNNING),
    Suspended: dict.fromkeys(Phase, Phase.SUSPENDED),
    InTouch: {},
}
# The job's state in each phase.
STATES = {
    Phase.OFFERED: State.WAITING,
    Phase.QUEUED: State.WAITING,
    Phase.HELD: State.HELD,
    Phase.STARTING: State.RUNNING,
    Phase.RUNNING: State.RUNNING,
    Phase.SUSPENDED: State.SUSPENDED,
}
_LEAST_SPENT_STEP = 60
_STORED_AT_ONCE = "phase", "stop", "handle", "recall", "gpus"
_TIMED_OUT = StopRequest("timeout", "it reached its time limit")
_HIDDEN = StopRequest(
    "timeout", "its name or variables hid it in its scheduler's listing for longer than its time limit", True
)
_OUTSTAYED = StopRequest("cancelled", "it held its cards for longer than the site's time limit")


class Show(Struct, frozen=True):
    """The job has this state, for this reason."""

    state: State
    code: str | None = None
    reason: str | None = None


class Note(Struct, frozen=True):
    """Keep what is known of its use so far."""

    progress: Receipt


class TellToStop(Struct, frozen=True):
    force: bool


class GiveUp(Struct, frozen=True):
    """Its target is to end it with whatever is known."""


class Close(Struct, frozen=True):
    """It is over. It has a receipt unless it never started."""

    receipt: Receipt | None
    outcome: Show


Instruction = Show | Note | TellToStop | GiveUp | Close
Step = tuple[Life, list[Instruction]]


def advance(life: Life, event: Event, now: float, timing: Timing) -> Step:
    match event:
        case Ended(receipt, again=None) if life.recall and receipt.get("started_at") is None:
            return advance(life, NeverStarted(), now, timing)
        case Ended(receipt):
            receipt = _with_cause(receipt, life.stop, timing)
            if life.warnings:
                receipt = {**receipt, "warnings": [*life.warnings, *receipt.get("warnings", ())]}
            return life, [Close(receipt, outcome(receipt, life.stop))]
        case NeverStarted():
            if life.stop is not None and life.stop.cause == "cancelled":
                return life, [Close(None, Show(State.CANCELLED, "cancelled", life.stop.reason))]
            return life, [Close(None, Show(State(life.recall or _unstarted_state(life))))]
        case Recall(wanted):
            return replace(life, recall=(life.recall or _unstarted_state(life)) if wanted else None), []
        case HandleChanged(handle):
            return replace(life, handle=handle), []
        case Granted(gpus):
            return replace(life, gpus=gpus), []
        case OutOfMemory(reason):
            return (life, []) if life.stop else _stop(life, StopRequest("oom", reason), now, timing)
        case OutOfTouch(reason, hidden):
            shown = reason is not None and life.phase is Phase.OFFERED
            since = min(life.clocks.hidden_since, now if hidden else inf)
            life = replace(life, clocks=replace(life.clocks, stale=True, hidden_since=since))
            return life, [Show(State.WAITING, "unreachable", reason)] if shown else []
        case Missing(stale):
            since = min(life.clocks.missing_since, now)
            clocks = replace(life.clocks, stale=stale, hidden_since=inf, missing_since=since)
            return replace(life, clocks=clocks), []
        case Cancel(reason):
            return _stop(life, StopRequest("cancelled", reason), now, timing)
        case Tick():
            return _tick(_with_time_spent(_wound(life, now), timing), now, timing)
        case _:
            return _seen(_wound(life, now), event, now, timing)


def is_at_rest(life: Life) -> bool:
    """It only waits in its target's queue, so a tick would change nothing."""
    is_in_sight = life.clocks.missing_since == life.clocks.hidden_since == inf
    return life.phase in (Phase.QUEUED, Phase.HELD) and life.stop is None and is_in_sight


def differs_in_store(before: Life, after: Life, shared: bool) -> bool:
    """In a private queue the shepherd's own clock can be trusted, so the time spent is not kept."""
    spent = shared and after.spent != before.spent
    return spent or any(getattr(after, name) != getattr(before, name) for name in _STORED_AT_ONCE)


def outcome(receipt: Receipt, stop: StopRequest | None) -> Show:
    """What an ended attempt makes of its job, unless that is tried again."""
    cause, message = receipt.get("cause"), receipt.get("message")
    if cause is None and receipt.get("exit_code") == 0:
        return Show(State.SUCCEEDED)
    if stop is not None and stop.cause == "cancelled":
        return Show(State.CANCELLED, "cancelled", stop.reason)
    if cause is not None:
        return Show(
            {"cancelled": State.CANCELLED, "lost": State.LOST}.get(cause, State.FAILED), cause, message
        )
    where = f" on {node}" if (node := receipt.get("failed_on")) else ""
    if (number := receipt.get("signal")) is not None:
        return Show(State.FAILED, "signal", f"killed by {signal_name(number)}{where}")
    return Show(State.FAILED, "exit_code", f"exited with status {receipt.get('exit_code')}{where}")


def _unstarted_state(life: Life) -> Literal["waiting", "held"]:
    return "held" if life.phase is Phase.HELD else "waiting"


def _with_cause(receipt: Receipt, stop: StopRequest | None, timing: Timing) -> Receipt:
    """A target that ends an attempt for the queue cannot know the queue's reason."""
    if stop and stop.blind and not _may_have_overrun(receipt, timing):
        return receipt
    killed = receipt.get("cause") is None and receipt.get("signal") == SIGKILL
    if stop and stop.cause != "cancelled" and (killed or receipt.get("cause") in ("cancelled", "lost")):
        return {**receipt, "cause": stop.cause, "message": stop.reason}
    return receipt


def _may_have_overrun(receipt: Receipt, timing: Timing) -> bool:
    seconds = receipt.get("seconds")
    return receipt.get("cause") != "lost" and (seconds is None or seconds >= timing.max_run)


def _wound(life: Life, now: float) -> Life:
    """With the time since the last event counted. While no daemon looked it may have been suspended, so that is not."""
    clocks = life.clocks
    if clocks.read_at is None:
        clocks = replace(clocks, ran=life.spent[0], held=life.spent[1])
    passed = 0 if clocks.read_at is None else now - clocks.read_at
    ran = clocks.ran + passed * (life.phase is Phase.RUNNING)
    held = clocks.held + passed * (life.phase in (Phase.RUNNING, Phase.SUSPENDED))
    return replace(life, clocks=replace(clocks, read_at=now, ran=ran, held=held))


def _with_time_spent(life: Life, timing: Timing) -> Life:
    """Each change is a write to the store, so they are seldom, and there are none for a job without a limit."""
    step = max(min(timing.max_run, timing.max_hold) / 100, _LEAST_SPENT_STEP)
    clocks = life.clocks
    return replace(life, spent=(clocks.ran, clocks.held)) if clocks.held - life.spent[1] >= step else life


def _seen(life: Life, event: Event, now: float, timing: Timing) -> Step:
    instructions: list[Instruction] = []
    clocks = replace(life.clocks, stale=False, missing_since=inf, given_up=False)
    if not isinstance(event, InTouch):
        clocks = replace(clocks, hidden_since=inf)
    if isinstance(event, Acknowledged):
        life = replace(life, warnings=event.warnings)
    if isinstance(event, Started):
        instructions.append(Note(event.progress))
        clocks = replace(clocks, ran=max(clocks.ran, event.ago), held=max(clocks.held, event.ago))
    if (phase := MOVES[type(event)].get(life.phase)) is None:
        return replace(life, clocks=clocks), instructions
    life = replace(life, phase=phase, clocks=clocks)
    match event:
        case Acknowledged(_, reason, code) | Queued(reason, code):
            instructions.append(Show(STATES[phase], code, reason))
        case Held(reason):
            instructions.append(Show(STATES[phase], "held", reason))
        case _:
            instructions.append(Show(STATES[phase]))
    if isinstance(event, Acknowledged) and life.stop is not None:
        # Until now, the target had nothing that it could stop.
        life, told = _tell(life, now, timing)
        instructions += told
    return life, instructions


def _tick(life: Life, now: float, timing: Timing) -> Step:
    clocks = life.clocks
    if not clocks.given_up and now - clocks.missing_since > timing.patience:
        return replace(life, clocks=replace(clocks, given_up=True)), [GiveUp()]
    if life.stop is None:
        if clocks.ran > timing.max_run:
            return _stop(life, replace(_TIMED_OUT, blind=clocks.stale), now, timing)
        if now - clocks.hidden_since > timing.max_run:
            return _stop(life, _HIDDEN, now, timing)
        return _stop(life, _OUTSTAYED, now, timing) if clocks.held > timing.max_hold else (life, [])
    if clocks.force_at is None:
        return _tell(life, now, timing)
    if now >= clocks.force_at:
        return replace(life, clocks=replace(clocks, force_at=now + timing.force_every)), [TellToStop(True)]
    return life, []


def _stop(life: Life, request: StopRequest, now: float, timing: Timing) -> Step:
    if life.stop is not None and life.stop.cause == "cancelled":
        return life, []
    return _tell(replace(life, stop=request), now, timing)


def _tell(life: Life, now: float, timing: Timing) -> Step:
    return replace(life, clocks=replace(life.clocks, force_at=now + timing.force_after)), [TellToStop(False)]
