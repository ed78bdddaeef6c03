"""Steps: what is done around the program, each concern in a module of its own.

They begin in the order of the table, and end in reverse.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING

from gpuce.model.attempt import Order
from gpuce.model.loading import load

if TYPE_CHECKING:
    from gpuce.shepherd.attempt import Attempt

METER = "gpuce.shepherd.meter:Meter"
# With `--each-node`, only the first node has the steps up to this one.
_BRIEFING = "gpuce.shepherd.nodes.first:Briefing"
# A step's class, and whether an order needs it. The module is imported only then.
STEPS: dict[str, Callable[[Order], object]] = {
    "gpuce.shepherd.sandbox:Staging": lambda order: "sandbox" in order["spec"],
    "gpuce.shepherd.packed:Unpacking": lambda order: "project" in order["spec"].get("sandbox", ()),
    "gpuce.shepherd.snapshot:InCopy": lambda order: "workspace" in order,
    "gpuce.shepherd.payload:Payload": lambda order: "payload" in order,
    "gpuce.shepherd.script:ScriptStart": lambda order: "script" in order,
    _BRIEFING: lambda order: "each_node" in order["spec"],
    "gpuce.shepherd.modes:ComputeMode": lambda order: "gpu_mode" in order["spec"],
    "gpuce.shepherd.isolation:Isolation": lambda order: "isolate" in order["spec"] or "isolate" in order,
    "gpuce.shepherd.terminal:GivingInput": lambda order: (
        "foreground" in order["spec"] and "allocation" in order
    ),
    "gpuce.shepherd.containers:Container": lambda order: "image" in order["spec"],
    "gpuce.shepherd.nodes.member:Muster": lambda order: "each_node" in order["spec"],
    # After those, so that fetching files or an image does not count as idle time.
    METER: lambda order: True,
    # Last, so that a visitor gets what the program does, and has gone before any of that is undone.
    "gpuce.shepherd.visits:Visits": lambda order: "node_rank" not in order,
}


class Failure(Exception):
    """Fails the attempt with a reason code and a message for its owner."""

    def __init__(self, cause: str, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.cause, self.exit_code = cause, exit_code


class Step:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt

    def begin(self) -> None:
        """Before the program. It may change the attempt's command, folder and variables, or raise Failure."""

    def tick(self) -> float:
        """Called now and then while anything runs. Returns the seconds until it wants the next call."""
        return inf

    def report(self) -> None:
        """Brings its part of the attempt's receipt up to date, just before that is saved."""

    def end(self) -> None:
        """After the program's last process, however it ended, and also if `begin` failed half-way."""

    def deliver(self) -> None:
        """After every step's `end`, for slow work that needs no device. It may still raise Failure."""


def steps_for(attempt: Attempt) -> list[Step]:
    paths = [path for path, wanted in STEPS.items() if wanted(attempt.order)]
    start = paths.index(_BRIEFING) + 1 if "node_rank" in attempt.order else 0
    return [load(path)(attempt) for path in paths[start:]]
