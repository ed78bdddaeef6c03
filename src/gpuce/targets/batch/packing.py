"""How many allocations a pack is to have, and what their endings mean for its jobs. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from gpuce.model.allocation import Allocation
from gpuce.model.attempt import Receipt
from gpuce.model.job import JobSpec
from gpuce.model.states import State

_LONGEST_PAUSE = 300
# The jobs fail once allocations have been asked for this often, and all have failed.
_TRIES = 3
# These are no fault of the request's.
_INTERRUPTIONS = "timeout", "preempted", "node_failure", "cancelled", "terminated"


def most_at_once(spec: JobSpec, on_other_targets: int = 0) -> int:
    assert spec.pack is not None
    return min(spec.pack, spec.max_running - on_other_targets) if spec.max_running else spec.pack


def ending_inside(receipt: Receipt, allocation: Receipt, target: str) -> Receipt:
    """Of the attempt that an allocation had when it ended. Its own `receipt` may be only progress, or empty."""
    cause = allocation.get("cause")
    if cause in _INTERRUPTIONS[:-1] or cause == "oom":
        return {
            **receipt,
            "cause": cause,
            "message": f"its allocation has ended: {allocation.get('message')}",
        }
    if receipt.get("ended_at") is not None:
        return receipt
    return {
        **receipt,
        "cause": "lost",
        "message": f"its allocation on {target} ended, and it left no receipt",
    }


class Setbacks(NamedTuple):
    """A pack's allocations that have ended without taking a job, since one last took its first."""

    # The requests to the scheduler that they came from.
    batches: frozenset[str] = frozenset()
    at: float = -inf
    # How the latest ended, unless it was merely interrupted.
    fault: Receipt | None = None

    def after(self, allocation: Allocation, batch: str, now: float, was_stopped: bool) -> Setbacks:
        cause = allocation.receipt.get("cause")
        fault: Receipt = {
            "cause": "refused" if cause == "refused" or was_stopped else "not_started",
            "message": ((cause or was_stopped) and allocation.reason)
            or "its allocations ended without taking a job",
        }
        return Setbacks(
            self.batches | {batch}, now, None if cause in _INTERRUPTIONS and not was_stopped else fault
        )

    @property
    def pause_ends(self) -> float:
        return float(self.at + min(2 ** min(len(self.batches), 10) - 2, _LONGEST_PAUSE))

    @property
    def is_hopeless(self) -> bool:
        return len(self.batches) >= _TRIES and self.fault is not None


def surplus(free: Sequence[Allocation], waiting: int) -> list[Allocation]:
    """Of those that have no job, the ones for which none is left. Those that run, or have waited longest, stay."""
    return sorted(free, key=lambda one: (one.state is not State.RUNNING, one.serial))[waiting:]
