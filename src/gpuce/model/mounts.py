"""A path that a container sees, written as `SRC[:DST][:ro]`."""

from __future__ import annotations


def parse_mount(text: str) -> tuple[str, str | None, bool]:
    """The source, the destination if it differs, and whether it is read-only. Raises ValueError."""
    parts = text.split(":")
    access = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "rw"
    if len(parts) > 2 or not parts[0]:
        raise ValueError(f"{text!r} is not of the form SRC[:DST][:ro]")
    if len(parts) == 2 and (not parts[1].startswith("/") or not parts[1].strip("/")):
        raise ValueError(f"{text!r} needs an absolute destination below /, as in {parts[0]}:/data")
    return parts[0], parts[1] if len(parts) == 2 else None, access == "ro"
