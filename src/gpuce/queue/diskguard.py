"""Keeping one user's files from filling the system daemon's disk for everyone.

When the disk runs low on bytes or inodes, those who have most on it are held up until they make room, and a job that is
about to fill it is cancelled. Some ballast is then given up, so that the others can go on even if the disk had filled.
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
from typing import NamedTuple

from gpuce.model.errors import Refused
from gpuce.model.job import StoredJob
from gpuce.model.units import counted, format_size
from gpuce.model.users import user_name
from gpuce.queue import diskuse
from gpuce.queue.diskuse import Measure
from gpuce.queue.ledger import Ledger
from gpuce.system import owners
from gpuce.system.reserve import keep_room_in
from gpuce.targets import jobfiles
from gpuce.targets.target import Site
from gpuce.targets.workspaces import workspace_of

log = logging.getLogger(__name__)

# The disk is low when less than a twentieth of it is free, within these bounds.
_MARGINS: dict[Measure, tuple[int, int]] = {"bytes": (16 << 20, 4 << 30), "inodes": (500, 100_000)}
_MOST_BALLAST: dict[Measure, int] = {"bytes": 256 << 20, "inodes": 500}
_ROOM_FOR_COMMITS = 8 << 20
# A job is cancelled if, at its pace, the disk would be full within this long.
_SOON_SECONDS = 60
# Measuring may take this part of the time.
_MEASURING_SHARE = 0.2


class Room(NamedTuple):
    measure: Measure
    total: int
    free: int
    at: float

    @property
    def margin(self) -> int:
        least, most = _MARGINS[self.measure]
        return min(max(self.total // 20, least), most, self.total // 4)

    @property
    def ballast(self) -> int:
        return min(self.margin, _MOST_BALLAST[self.measure])


class DiskGuard:
    def __init__(self, site: Site, ledger: Ledger) -> None:
        # Why each user who is held up is.
        self.held: dict[int, str] = {}
        self._site, self._ledger = site, ledger
        self._ballast = f"{site.home.local}/ballast"
        self._use: dict[Measure, tuple[Counter[int], float]] = {}
        self._measuring = asyncio.Lock()
        # At the last look: the room, and what the running jobs of those who are held up took.
        self._earlier: dict[Measure, Room] = {}
        self._earlier_sizes: dict[tuple[Measure, int], int] = {}

    def refuse_if_held(self, uid: int) -> None:
        if uid in self.held:
            raise Refused(self.held[uid])

    async def use(self, measure: Measure = "bytes") -> Counter[int]:
        """What each user takes, measured anew unless that was done a moment ago."""
        async with self._measuring:
            use, good_until = self._use.get(measure, (Counter(), -inf))
            if (began := time.monotonic()) >= good_until:
                with owners.on_behalf_of(os.geteuid()):
                    use = await asyncio.to_thread(diskuse.by_user, self._site.home, measure)
                self._use[measure] = use, began + max((time.monotonic() - began) / _MEASURING_SHARE, 0.5)
        return use

    async def look(self) -> None:
        """For once a second."""
        try:
            rooms = await asyncio.to_thread(self._rooms)
            low = await asyncio.to_thread(self._keep_ballast, rooms)
            held = {uid: why for room in low for uid, why in (await self._culprits(room)).items()}
            for uid in held.keys() - self.held.keys():
                log.warning("%s", held[uid])
            self.held = held
            running = [job for job in self._ledger.open.values() if job.submission.owner.uid in held]
            # A job that still writes would only use up the ballast too, and it takes two looks to tell.
            all_known = all((room.measure, job.id) in self._earlier_sizes for room in low for job in running)
            earlier, self._earlier = self._earlier, {room.measure: room for room in rooms}
            await self._cancel_those_that_fill([room.measure for room in low], running, earlier)
            needed = held and any(room.free < room.margin // 2 for room in low)
            if needed and all_known and not any(job.cancelling for job in running):
                await asyncio.to_thread(shutil.rmtree, self._ballast, ignore_errors=True)
        except OSError as error:
            log.warning("cannot measure the state folder's disk: %s", error)
            await asyncio.sleep(_SOON_SECONDS)

    def _rooms(self) -> list[Room]:
        """Some file systems do not count their blocks or their inodes, and say zero."""
        disk, now = os.statvfs(self._site.home.local), time.time()
        in_bytes = Room("bytes", disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize, now)
        return [room for room in (in_bytes, Room("inodes", disk.f_files, disk.f_favail, now)) if room.total]

    def _keep_ballast(self, rooms: list[Room]) -> list[Room]:
        """Returns those that are low. Ballast that has been given up does not count as room."""
        kept = os.path.isdir(self._ballast)
        low = [room for room in rooms if room.free < room.margin + (0 if kept else room.ballast)]
        amounts = {room.measure: room.ballast for room in rooms}
        # A job can fill a disk between two looks, and the store must outlast that.
        keep_room_in(f"{self._site.home.store}-wal", min(amounts.get("bytes", 0) // 2, _ROOM_FOR_COMMITS))
        with suppress(OSError):
            if not (kept or low):
                os.mkdir(self._ballast, 0o700)
                with open(f"{self._ballast}/bytes", "wb") as file:
                    os.posix_fallocate(file.fileno(), 0, amounts.get("bytes", 1))
                for number in range(amounts.get("inodes", 0)):
                    os.mknod(f"{self._ballast}/{number}")
        return low

    async def _culprits(self, room: Room) -> dict[int, str]:
        use = await self.use(room.measure)
        least = max(room.margin, max(use.values(), default=0) // 2)
        return {
            uid: f"the disk that holds {self._site.home.base} is nearly full, and {user_name(uid)}'s jobs take "
            f"{format_size(amount) if room.measure == 'bytes' else counted(amount, 'inode')} of it. "
            "No more of theirs start until `gpuce purge` has made room"
            for uid, amount in use.items()
            if amount >= least
        }

    async def _cancel_those_that_fill(
        self, low: list[Measure], jobs: list[StoredJob], earlier: dict[Measure, Room]
    ) -> None:
        paths, sizes = {job: self._own_paths(job) for job in jobs}, {}
        for measure in low if jobs else ():
            everything = [path for own in paths.values() for path in own]
            taken = await asyncio.to_thread(diskuse.by_path, self._site.home, everything, measure)
            # Asked again, since a job may have filled the rest while it was measured.
            room = next(room for room in await asyncio.to_thread(self._rooms) if room.measure == measure)
            self._earlier[measure] = room
            before = earlier.get(measure, room._replace(at=room.at - _SOON_SECONDS))
            for job, own in paths.items():
                size = sizes[room.measure, job.id] = sum(taken[path].amount for path in own)
                grown = size - self._earlier_sizes.get((room.measure, job.id), size)
                if (room.measure, job.id) not in self._earlier_sizes and room.free < room.margin // 8:
                    # It filled between two looks, so there is no earlier size to go by.
                    grown = size * any(taken[path].changed_at >= before.at - 1 for path in own)
                is_the_cause = size >= room.margin // 2 and 2 * grown >= before.free - room.free
                if is_the_cause and grown * _SOON_SECONDS > room.free * (room.at - before.at):
                    self._site.queue.cancel(job, "its files were filling the disk that all users share")
        self._earlier_sizes = sizes

    def _own_paths(self, job: StoredJob) -> list[str]:
        home, submission = self._site.home, job.submission
        if jobfiles.has_folder(submission):
            return [home.job_folder(job.id)]
        if submission.count == 1:
            return [home.submission_folder(submission.id)]
        logs = [jobfiles.prefix_of(job, home) + stream for stream in jobfiles.STREAMS]
        # Nothing tells which of a sweep's jobs has written what in their copy.
        return [*logs, workspace.folder] if (workspace := workspace_of(submission, home)) else logs
