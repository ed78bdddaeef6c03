"""Keeping enough room on the disk to record what running jobs do."""

from __future__ import annotations

import os
from contextlib import suppress

from gpuce.home import Home

_RESERVE_BYTES = 4 << 20


class Room:
    """A reserve file is given up when the disk fills. Until it can be made again, no new work begins."""

    def __init__(self, home: Home) -> None:
        self._folder = home.local
        self._reserve = os.path.join(home.local, "reserve")
        self._reserved = os.path.exists(self._reserve)
        self.complaint = (
            f"the disk that holds {home.base} is full. Free some space (`gpuce purge` deletes old logs); "
            "waiting jobs are kept, and start when there is room"
        )

    def enough(self) -> bool:
        try:
            disk = os.statvfs(self._folder)
            # Some file systems do not count their blocks or their files, and say zero.
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < _RESERVE_BYTES // 8:
                raise OSError
            if disk.f_files and disk.f_favail < 32:
                raise OSError
            if not self._reserved:
                # Twice the size for a moment, which also finds a quota that `statvfs` does not show.
                with open(self._reserve, "wb") as reserve:
                    os.posix_fallocate(reserve.fileno(), 0, 2 * _RESERVE_BYTES)
                    reserve.truncate(_RESERVE_BYTES)
                self._reserved = True
        except OSError:
            self.give_up_reserve()
        return self._reserved

    def give_up_reserve(self) -> None:
        self._reserved = False
        with suppress(FileNotFoundError):
            os.unlink(self._reserve)
