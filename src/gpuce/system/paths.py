"""Comparing paths."""

from __future__ import annotations

import os


def same_file(one: str, other: str) -> bool:
    """However each is spelt or linked. Files that do not exist yet are compared by name. It may block."""
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
