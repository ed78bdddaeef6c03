"""Writing files whole, and locking them."""

from __future__ import annotations

import errno
import fcntl
import json
import os
from typing import Any

FULL = (errno.ENOSPC, errno.EDQUOT)
_MAX_BYTES = 16 << 20


def write_json(path: str, document: object, durable: bool = False, mode: int = 0o600) -> None:
    """Readers see the old content or the new, never a part."""
    descriptor = os.open(path + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    try:
        data = json.dumps(document).encode()
        while data:
            data = data[os.write(descriptor, data) :]
        if durable:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
    os.rename(path + ".new", path)
    if durable:
        sync_folder(os.path.dirname(path))


def sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, shared: bool = False) -> bool:
    """False if another holds it. The lock lasts until the descriptor is closed."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def read_json(path: str) -> Any:
    """None for a file that is absent or was cut short, or that its owner has made into something else."""
    try:
        with open(path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
            return json.loads(file.read(min(os.fstat(file.fileno()).st_size, _MAX_BYTES)))
    except (FileNotFoundError, IsADirectoryError, ValueError, RecursionError):
        return None
