"""The files that a pattern or a folder stands for, in a sandbox's inputs and outputs. These block."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator


def matches(root: str, pattern: str) -> list[str]:
    """Paths as seen from `root`. `**` is any number of folders; unlike `glob`'s, it follows no link."""
    if os.path.lexists(os.path.join(root, pattern)):
        return [pattern]
    paths = ["/" if pattern.startswith("/") else ""]
    for part in filter(None, pattern.split("/")):
        paths = [
            os.path.join(path, name) for path in paths for name in _names(os.path.join(root, path), part)
        ]
    return sorted({os.path.normpath(path) for path in paths})


def files_in(folder: str, follow_links: bool, _above: tuple[str, ...] = ()) -> Iterator[str]:
    """The paths within it of all that is not a folder. A link to a folder is followed, or else counts as a file."""
    if (real := os.path.realpath(folder)) in _above:
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.is_dir(follow_symlinks=follow_links):
            yield from (
                f"{entry.name}/{path}" for path in files_in(entry.path, follow_links, (*_above, real))
            )
        else:
            yield entry.name


def _names(folder: str, part: str) -> Iterator[str]:
    if part != "**":
        yield from map(os.path.basename, glob.glob(os.path.join(glob.escape(folder), part)))
        return
    for path, folders, _ in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield os.path.relpath(path, folder)
