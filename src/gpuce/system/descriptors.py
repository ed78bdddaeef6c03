"""Letting go of what a fork has inherited."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress


def close_all_but(kept: Collection[int]) -> None:
    """Not by `closerange`, for which conda's Python tries each number up to a limit that may be a billion."""
    for descriptor in map(int, os.listdir("/proc/thread-self/fd")):
        if descriptor not in kept:
            with suppress(OSError):  # It was the listing's own.
                os.close(descriptor)
