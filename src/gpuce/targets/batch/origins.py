"""Telling a renamed job from another under the same id, by its owner and the time of its submission."""

from __future__ import annotations

from gpuce.targets.batch.scheduler import Origin
from gpuce.targets.batch.shell import Shell

# How far a scheduler's clock may be from the daemon's. None gives an id twice in so short a time.
_CLOCKS_APART = 5


def as_submitted(shell: Shell, owner: str, at: float | None) -> Origin:
    """`owner` may have its host after an `@`."""
    if at is None or owner.partition("@")[0] != shell.user.name:
        return Origin()
    return Origin(submitted=(at - _CLOCKS_APART, at + _CLOCKS_APART))
