"""The store's format, which a client must know without opening the store."""

from __future__ import annotations

FORMAT = 2
_WITH_LOG = 2


def format_of(path: str) -> int | None:
    """From SQLite's header. None if there is no store yet, or none that can be read."""
    try:
        with open(path, "rb") as file:
            header = file.read(64)
    except OSError:
        return None
    if len(header) < 64 or not header.startswith(b"SQLite format 3"):
        return None
    # Format 1 may have its number only in its write-ahead log. Later ones have it before they have such a log.
    return int.from_bytes(header[60:], "big") or (1 if header[18] == _WITH_LOG else None)
