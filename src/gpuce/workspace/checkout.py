"""Finding a git work tree and its commit from the files alone, since a process would slow every submission."""

from __future__ import annotations

import os
import re

_COMMIT = re.compile(rb"[0-9a-f]{40}|[0-9a-f]{64}")
# As in git.
_MOST_SYMBOLIC_REFS = 5
_LONGEST_LINE, _LONGEST_PACK = 4096, 256 << 20


def work_tree(folder: str) -> str | None:
    """The real path of the one around a folder. Like git, it looks no further than the folder's file system."""
    try:
        folder = os.path.realpath(folder)
        device = os.stat(folder).st_dev
        while not is_work_tree(folder):
            if folder == "/" or os.stat(folder := os.path.dirname(folder)).st_dev != device:
                return None
    except (OSError, ValueError):
        return None
    return folder


def is_work_tree(folder: str) -> bool:
    return os.path.lexists(f"{_git_folder(folder)}/HEAD")


def commit_around(folder: str) -> str | None:
    """None outside git, before the first commit, and where the references are in a reftable."""
    if (tree := work_tree(folder)) is None:
        return None
    own = _git_folder(tree)
    # A linked work tree has its own HEAD, and shares the branches.
    common = os.path.join(own, os.fsdecode(_read(f"{own}/commondir")))
    value = _read(f"{own}/HEAD")
    for _ in range(_MOST_SYMBOLIC_REFS):
        if not value.startswith(b"ref:"):
            break
        name = value[4:].strip()
        value = _read(f"{common}/{os.fsdecode(name)}") or _packed(common, name)
    return value.decode() if _COMMIT.fullmatch(value) else None


def _git_folder(tree: str) -> str:
    """In a submodule or a linked work tree, `.git` is a file that names it."""
    _, is_pointer, path = _read(f"{tree}/.git").partition(b"gitdir: ")
    return os.path.join(tree, os.fsdecode(path) if is_pointer else ".git")


def _packed(common: str, name: bytes) -> bytes:
    references = _read(f"{common}/packed-refs", _LONGEST_PACK) + b"\n"
    end = references.find(b" " + name + b"\n")
    return b"" if end < 0 else references[references.rfind(b"\n", 0, end) + 1 : end]


def _read(path: str, most: int = _LONGEST_LINE) -> bytes:
    """Empty for whatever is not a readable file."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(descriptor, min(os.fstat(descriptor).st_size, most)).rstrip(b"\r\n")
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return b""
