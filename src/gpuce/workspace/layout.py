"""Where a workspace keeps what.

copy/NAME/            the copy, under the project's own name
copy/                 links to what lies beside the project, so that `../data` leads where it did
notes/manifest.json   the project's files as they were at submission
notes/links.json      when each link to the live project was made
notes/returned.json   what has been brought back since
notes/named.json      for a host, the project's paths that the command names
notes/running/ID      an empty file for each job that may be using the copy

A file's path is taken from the project, or from the copy, and may start with `..` once.
"""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

# In the submission's folder.
SNAPSHOT = "snapshot"
BESIDE = ".."
DRAFT = ".gpuce-draft-"
SIGNS_OF_AN_ENVIRONMENT = "pyvenv.cfg", "conda-meta"
# Python takes bytecode for current if the source has the same size and second, so versions must not share it.
_CACHES = frozenset(["__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"])
# Some cluster file systems are mounted without locks.
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP


class Workspace(NamedTuple):
    project: str
    folder: str

    @property
    def copy(self) -> str:
        return f"{self.folder}/copy/{os.path.basename(self.project)}"

    def note(self, name: str) -> str:
        return f"{self.folder}/notes/{name}"

    def live(self, path: str) -> str:
        return f"{self.project}/{path}"

    def own(self, path: str) -> str:
        return f"{self.copy}/{path}"

    def in_copy(self, absolute: str) -> str:
        """The matching place, for one in the project."""
        return self.copy + absolute[len(self.project) :] if is_within(absolute, self.project) else absolute

    def entries(self, folder: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Those of one of the copy's folders, with their paths."""
        with os.scandir(self.own(folder)) as found:
            for entry in found:
                is_the_copy = folder == BESIDE and entry.name == os.path.basename(self.project)
                if not (is_the_copy or is_scratch(entry.name)):
                    yield os.path.join(folder, entry.name), entry

    @contextmanager
    def locked(self, name: str) -> Iterator[bool]:
        """Keeps other jobs from a note, and says whether that could be done. Without it, notes may be lost."""
        descriptor, held = os.open(self.note(f"{name}.lock"), os.O_RDWR), True
        try:
            try:
                # More cluster file systems share this kind between nodes than `flock`.
                fcntl.lockf(descriptor, fcntl.LOCK_EX)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                held = False
            yield held
        finally:
            os.close(descriptor)


def is_scratch(name: str) -> bool:
    """Such a file is neither copied, nor linked, nor brought back. NFS renames deleted files that are open."""
    return name in _CACHES or name.startswith(DRAFT) or (name.startswith(".nfs") and len(name) >= 20)


def is_environment(folder: str) -> bool:
    """Whether it is a virtual environment, or one of conda's."""
    return any(os.path.lexists(f"{folder}/{sign}") for sign in SIGNS_OF_AN_ENVIRONMENT)


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def folders_above(path: str) -> Iterator[str]:
    """For a relative path, the nearest first."""
    while path := path.rpartition("/")[0]:
        yield path


def some_of(names: list[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
