"""An attempt's files. Each is the attempt's path with a suffix.

.taken      a symbolic link, since that is created exclusively and whole, on NFS too
.progress   the receipt so far, replaced as the attempt goes on
.receipt    written once, by rename, when the attempt's last process is gone
"""

from __future__ import annotations

import errno
import fcntl
import json
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from gpuce.model.attempt import Receipt

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_MAX_BYTES = 16 << 20
_VOID = "void"


def take(files: str, taker: str) -> bool:
    """Only one taker ever wins, and only a shepherd that wins may start the program."""
    try:
        try:
            os.symlink(taker, files + ".taken")
        except FileNotFoundError:
            os.makedirs(os.path.dirname(files), exist_ok=True)
            os.symlink(taker, files + ".taken")
    except FileExistsError:
        # It may be our own: NFS repeats requests, and a daemon repeats what it had not yet stored.
        return taken_by(files) == taker
    return True


def void(files: str) -> bool:
    """Makes sure that the attempt never starts, unless it has already."""
    return take(files, _VOID)


def taken_by(files: str) -> str | None:
    try:
        return os.readlink(files + ".taken")
    except FileNotFoundError:
        return None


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


def read_receipt(files: str) -> Receipt | None:
    receipt: Receipt | None = read_json(files + ".receipt")
    return receipt if isinstance(receipt, dict) and "ended_at" in receipt else None


def read_progress(files: str) -> Receipt:
    progress: Receipt | None = read_json(files + ".progress")
    return progress if isinstance(progress, dict) else {}
