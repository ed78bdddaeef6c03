"""The daemon takes the bytes of names and paths for UTF-8 with escapes, whatever a client's locale makes of them."""

from __future__ import annotations

import os
import sys
from typing import Any, TypeVar

T = TypeVar("T")


def for_daemon(value: T) -> T:
    """All the text in a JSON value, as the daemon would read the same bytes."""
    converted: T = value if sys.getfilesystemencoding() == "utf-8" else _as_utf8(value)
    return converted


def _as_utf8(value: Any) -> Any:
    if isinstance(value, dict):
        return {_as_utf8(key): _as_utf8(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_utf8(item) for item in value]
    try:
        return os.fsencode(value).decode("utf-8", "surrogateescape") if isinstance(value, str) else value
    except UnicodeEncodeError:
        return value


def from_daemon(path: str) -> str:
    """A path that the daemon gave, as this process must spell it to open it."""
    return os.fsdecode(path.encode("utf-8", "surrogateescape"))
