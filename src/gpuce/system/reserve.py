"""Keeping enough room on the disk to record what running jobs do."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress

from gpuce.system import disk

_RESERVE_BYTES = 4 << 20
_KEEP_SIZE = 1


def keep_room_in(path: str, size: int) -> None:
    """Gives a file the blocks to grow by this much, where its file system can. Unlike a reserve that is given up, no
    other writer can take them."""
    with suppress(OSError), open(path, "r+b") as file:
        end = os.fstat(file.fileno()).st_size + size
        ctypes.CDLL(None).fallocate64(file.fileno(), _KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(end))


class DiskReserve:
    """A reserve file is given up when the disk fills. Until it can be made again, no new work begins.

    With no `keep_file`, there is only the check.
    """

    def __init__(self, folder: str, shown_as: str, keep_file: bool) -> None:
        self._folder = folder
        self._path = os.path.join(folder, "reserve")
        self._size = _RESERVE_BYTES if keep_file else 0
        self._reserved = os.path.exists(self._path)
        self._on_network = disk.on_network(folder)
        self.complaint = (
            f"the disk that holds {shown_as} is full. Free some space (`gpuce purge` deletes old logs); "
            "waiting jobs are kept, and start when there is room"
        )

    def enough(self) -> bool:
        """For the daemon's loop, which must not wait for a file server. There it goes by the last `check`."""
        return self._reserved if self._on_network else self.check()

    def check(self) -> bool:
        try:
            space = os.statvfs(self._folder)
            # Some file systems do not count their blocks or their files, and say zero.
            if space.f_blocks and space.f_bavail * space.f_frsize < _RESERVE_BYTES // 8:
                raise OSError
            if space.f_files and space.f_favail < 32:
                raise OSError
            if not self._reserved:
                # Twice the size for a moment, which also finds a quota that `statvfs` does not show.
                with open(self._path, "wb") as reserve:
                    os.posix_fallocate(reserve.fileno(), 0, 2 * _RESERVE_BYTES)
                    reserve.truncate(self._size)
                self._reserved = True
        except OSError:
            self.give_up()
        return self._reserved

    def give_up(self) -> None:
        self._reserved = False
        with suppress(OSError):
            os.unlink(self._path)
