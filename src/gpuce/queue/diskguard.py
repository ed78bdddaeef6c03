"""Keeping one user's files from filling the system daemon's disk for everyone.

When the disk runs low, those who have most on it are held up until they make room, and a job that is about to fill
it is cancelled. A ballast file is then given up, so that the others can go on even if the disk had filled.
"""

from __future__ import annotations

import asyncio
import logging
import os
import shutil
import time
from collections import Counter
from contextlib import suppress
from math import inf

from gpuce.model.errors import Refused
from gpuce.model.job import StoredJob
from gpuce.model.units import format_size
from gpuce.model.users import user_name
from gpuce.queue import diskuse
from gpuce.queue.ledger import Ledger
from gpuce.system import owners
from gpuce.system.reserve import keep_room_in
from gpuce.targets.jobfiles import has_folder
from gpuce.targets.target import Site

log = logging.getLogger(__name__)

# The disk is low when less than a twentieth of it is free, within these bounds.
_LEAST_MARGIN, _MOST_MARGIN = 16 << 20, 4 << 30
_MOST_BALLAST, _ROOM_FOR_COMMITS, _FULL = 256 << 20, 8 << 20, 1 << 20
# A job is cancelled if, at its pace, the disk would be full within this long.
_SOON_SECONDS = 60
# Measuring may take this part of the time.
_MEASURING_SHARE = 0.2


class DiskGuard:
    def __init__(self, site: Site, ledger: Ledger) -> None:
        # Why each user who is held up is.
        self.held: dict[int, str] = {}
        self._site, self._ledger = site, ledger
        self._ballast = f"{site.home.local}/ballast"
        self._use = self._earlier = diskuse.DiskUse(Counter(), {})
        self._measured_at = self._earlier_at = self._next_at = -inf
        self._measuring = asyncio.Lock()

    def refuse_if_held(self, uid: int) -> None:
        if uid in self.held:
            raise Refused(self.held[uid])

    async def use(self) -> Counter[int]:
        """Each user's bytes, measured anew unless that was done a moment ago."""
        async with self._measuring:
            if (began := time.monotonic()) >= self._next_at:
                with owners.on_behalf_of(os.geteuid()):
                    use = await asyncio.to_thread(diskuse.measure, self._site.home)
                self._earlier, self._earlier_at = self._use, self._measured_at
                self._use, self._measured_at = use, time.monotonic()
                self._next_at = began + max((self._measured_at - began) / _MEASURING_SHARE, 0.5)
        return self._use.of_user

    async def look(self) -> None:
        """For once a second."""
        try:
            total, _, free = await asyncio.to_thread(shutil.disk_usage, self._site.home.local)
        except OSError:
            return
        margin = min(max(total // 20, _LEAST_MARGIN), _MOST_MARGIN, total // 4)
        if not total or await asyncio.to_thread(self._keep_ballast, free, margin):
            self._hold({})
            return
        use = await self.use()
        least = max(margin, max(use.values(), default=0) // 2)
        self._hold({uid: size for uid, size in use.items() if size >= least})
        running = [job for job in self._ledger.open.values() if job.submission.owner.uid in self.held]
        filling = [job for job in running if self._is_filling(job, free, margin)]
        for job in filling:
            self._site.queue.cancel(job, "its files were filling the disk that all users share")
        if self.held and not any(job.cancelling for job in running):
            with suppress(OSError):
                await asyncio.to_thread(os.unlink, self._ballast)

    def _keep_ballast(self, free: int, margin: int) -> bool:
        """Whether there is room for it, and the margin besides."""
        size = min(margin, _MOST_BALLAST)
        # A job can fill a disk between two looks, and the store must outlast that.
        keep_room_in(f"{self._site.home.store}-wal", min(size // 2, _ROOM_FOR_COMMITS))
        with suppress(OSError):
            if os.path.exists(self._ballast):
                return free >= margin
            if free >= margin + size:
                with open(self._ballast, "wb") as ballast:
                    os.posix_fallocate(ballast.fileno(), 0, size)
        return free >= margin + size

    def _is_filling(self, job: StoredJob, free: int, margin: int) -> bool:
        home = self._site.home
        folder = (
            home.job_folder(job.id)
            if has_folder(job.submission)
            else home.submission_folder(job.submission.id)
        )
        size = self._use.of_folder.get(folder, 0)
        pace = (size - self._earlier.of_folder.get(folder, size)) / (self._measured_at - self._earlier_at)
        return size >= margin // 2 and (free < _FULL or pace * _SOON_SECONDS > free)

    def _hold(self, sizes: dict[int, int]) -> None:
        held = {
            uid: f"the disk that holds {self._site.home.base} is nearly full, and {user_name(uid)}'s jobs take "
            f"{format_size(size)} of it. No more of theirs start until `gpuce purge` has made room"
            for uid, size in sizes.items()
        }
        for uid in held.keys() - self.held.keys():
            log.warning("%s", held[uid])
        self.held = held
