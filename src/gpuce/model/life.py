"""How an open attempt stands, and the events that change that. `queue/life.py` has the rules."""

from __future__ import annotations

from enum import StrEnum
from math import inf
from typing import Literal, NamedTuple

from msgspec import Struct

from gpuce.model.attempt import Receipt


class Phase(StrEnum):
    # Stored, but its target may not have it yet.
    OFFERED = "offered"
    QUEUED = "queued"
    HELD = "held"
    # Its scheduler calls it running, and nothing has been heard from the node.
    STARTING = "starting"
    RUNNING = "running"
    SUSPENDED = "suspended"


class StopRequest(Struct, frozen=True):
    cause: Literal["cancelled", "timeout", "oom"]
    reason: str
    # Its target could not say how it stood, so it may have been over already.
    blind: bool = False


class Clocks(Struct, frozen=True, kw_only=True):
    """What only the running daemon knows. Times are by a clock that does not jump."""

    read_at: float | None = None
    # For how long it has run, and for how long it has held its devices, which it does while suspended too.
    ran: float = 0
    held: float = 0
    # When its target is next told to stop it by force. None until the target has been asked at all.
    force_at: float | None = None
    stale: bool = False
    hidden_since: float = inf
    missing_since: float = inf
    given_up: bool = False


class Life(Struct, frozen=True, kw_only=True, omit_defaults=True):
    target: str
    # What the target needs to find the attempt again. Only that target knows its type.
    handle: object
    opened_at: float
    phase: Phase = Phase.OFFERED
    stop: StopRequest | None = None
    # The GPUs that its target has given it on all its nodes, where that may differ from what it asked for.
    gpus: int | None = None
    # What its target said as it took it.
    warnings: tuple[str, ...] = ()
    # It runs in an allocation, which holds the devices and is charged for them.
    packed: bool = False
    # The store had lost it, and it is known only from files that its owner can write.
    from_files: bool = False
    # It is being taken back from its target's queue, and its job is then to be in this state.
    recall: Literal["waiting", "held"] | None = None
    # Its clocks' `ran` and `held` as they were a little while ago, for the next daemon to go on from.
    spent: tuple[float, float] = 0, 0
    clocks: Clocks = Clocks()


class Timing(NamedTuple):
    """When the queue steps in, in seconds. Each target has its own."""

    # It is stopped once it has run, or has held its devices, for this long.
    max_run: float = inf
    max_hold: float = inf
    # One that has been asked to stop is forced to after this long, and then again and again.
    force_after: float = inf
    force_every: float = inf
    # One that is missing is given up after this long.
    patience: float = inf


# What a target reports.


class Acknowledged(Struct, frozen=True):
    """The target has it, under this id."""

    native_id: str
    reason: str
    code: str = "queued"
    warnings: tuple[str, ...] = ()


class Queued(Struct, frozen=True):
    reason: str
    code: str = "queued"


class Held(Struct, frozen=True):
    reason: str


class Running(Struct, frozen=True):
    """The target lists it as running, or has resumed it."""


class Started(Struct, frozen=True):
    """It is known to have started on its node, `ago` seconds ago."""

    progress: Receipt
    ago: float = 0


class Suspended(Struct, frozen=True):
    pass


class Granted(Struct, frozen=True):
    """The target gives it this many GPUs, on all its nodes."""

    gpus: int


class OutOfMemory(Struct, frozen=True):
    """One of its processes was killed at its memory limit, so the rest is to be stopped."""

    reason: str


class HandleChanged(Struct, frozen=True):
    handle: object


class OutOfTouch(Struct, frozen=True):
    """The target did not answer. `reason` is shown for an attempt that it may not have yet."""

    reason: str | None = None
    # It answers about others, and this attempt's own text is in the way. It may be running, whatever its phase.
    hidden: bool = False


class InTouch(Struct, frozen=True):
    """There is a sign of life, and no other news."""


class Missing(Struct, frozen=True):
    """The target has lost sight of it, or says that it is over and cannot say how."""

    stale: bool = True


class Ended(Struct, frozen=True):
    """None of its processes is left."""

    receipt: Receipt
    # A scheduler itself says that it ran, so it counts even if it was known only from files.
    confirmed: bool = False
    # Whether the job gets another attempt, if that is the target's to say.
    again: bool | None = None


class NeverStarted(Struct, frozen=True):
    """It has not started and never will, so it does not count."""


# What the queue adds.


class Cancel(Struct, frozen=True):
    reason: str


class Recall(Struct, frozen=True):
    """It is to be taken back unless it has started, or is to stay after all."""

    wanted: bool = True


class Tick(Struct, frozen=True):
    pass


Report = (
    Acknowledged
    | Queued
    | Held
    | Running
    | Started
    | Suspended
    | Granted
    | OutOfMemory
    | HandleChanged
    | OutOfTouch
    | InTouch
    | Missing
    | Ended
    | NeverStarted
)
Event = Report | Cancel | Recall | Tick
