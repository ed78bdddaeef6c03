"""Reading the store of another host, through a copy."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress

from gpuce.system.disk import on_network

_COPY_TRIES = 5


def opens_in_place(path: str) -> bool:
    """For a store of this host. Even a reader writes beside it, and shares memory with its daemon."""
    folder = os.path.dirname(path)
    return not on_network(folder) and os.access(folder, os.W_OK)


def version(path: str) -> object:
    """Changes with every commit."""
    with suppress(FileNotFoundError), open(path + "-wal", "rb") as log:
        status = os.fstat(log.fileno())
        return _stamp(path), status.st_mtime_ns, status.st_size
    return _stamp(path)


def copy(path: str, folder: str) -> str | None:
    """Another host's store cannot be opened in place, because WAL's locks are in that host's memory.

    A copy is sound if the log was only appended to meanwhile: SQLite ignores a last commit that is cut off.
    """
    copied = os.path.join(folder, "store.db")
    for _ in range(_COPY_TRIES):
        before = _stamp(path)
        shutil.copyfile(path, copied)
        try:
            shutil.copyfile(path + "-wal", copied + "-wal")
        except FileNotFoundError:
            open(copied + "-wal", "w").close()
        if _stamp(path) == before:
            return copied
    return None


def _stamp(path: str) -> object:
    """Changes with a checkpoint, and when the log starts anew. Opening a file makes NFS ask its server."""
    with open(path, "rb") as store:
        status = os.fstat(store.fileno())
    try:
        with open(path + "-wal", "rb") as log:
            header = log.read(32)
    except FileNotFoundError:
        header = b""
    return status.st_mtime_ns, status.st_size, header
