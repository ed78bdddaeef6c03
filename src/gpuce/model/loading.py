"""Tables name their classes as `module:name`, so that only what is used is imported."""

from __future__ import annotations

from functools import cache
from typing import Any


@cache
def load(path: str) -> Any:
    """As `pkgutil.resolve_name`, which takes too long to import for a shepherd."""
    module, _, name = path.partition(":")
    return getattr(__import__(module, fromlist=[name]), name)
