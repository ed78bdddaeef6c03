"""An attempt's files. Each is the attempt's path with a suffix.

.taken      a symbolic link, since that is created exclusively and whole, on NFS too
.progress   the receipt so far, replaced as the attempt goes on
.receipt    written once, by rename, when the attempt's last process is gone
"""

from __future__ import annotations

import os

from gpuce.model.attempt import Receipt
from gpuce.system.disk import read_json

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


def read_receipt(files: str) -> Receipt | None:
    receipt: Receipt | None = read_json(files + ".receipt")
    return receipt if isinstance(receipt, dict) and "ended_at" in receipt else None


def read_progress(files: str) -> Receipt:
    progress: Receipt | None = read_json(files + ".progress")
    return progress if isinstance(progress, dict) else {}
