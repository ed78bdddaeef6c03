"""The other daemons of a state folder that several hosts share: any of them lists, follows and cancels batch jobs."""

from __future__ import annotations

import logging
import os
import shutil
from contextlib import suppress

from gpuce.api.calls import job_filter
from gpuce.daemon.access import Caller
from gpuce.daemon.jobreader import JobReader
from gpuce.daemon.neighbour import CANCELS, Neighbour
from gpuce.daemon.site import Targets
from gpuce.model.errors import GpuceError
from gpuce.model.states import FINAL
from gpuce.store import snapshots
from gpuce.targets.target import Site

log = logging.getLogger(__name__)


class Neighbourhood:
    def __init__(self, site: Site, own: JobReader) -> None:
        self._site = site
        self._own = own
        self._known: dict[str, Neighbour] = {}
        shutil.rmtree(snapshots.scratch_folder(site.home), ignore_errors=True)

    async def all(self, listing: bool = False) -> list[Neighbour]:
        """Those that have had batch jobs. A listing inside an allocation is of that allocation's jobs alone."""
        home = self._site.home
        if home.system or (listing and "+" in home.instance):
            return []
        found = []
        for instance in os.listdir(f"{home.root}/hosts"):
            if instance != home.instance and os.path.isdir(f"{home.root}/hosts/{instance}/inbox"):
                neighbour = self._known.setdefault(instance, Neighbour(self._site, instance))
                try:
                    found += [neighbour] if await neighbour.refresh() else []
                except (GpuceError, OSError) as error:
                    log.warning("cannot read the jobs of %s: %s", instance, error)
        return found

    async def having(self, caller: Caller, words: list[str], strict: bool) -> list[Neighbour]:
        """The neighbours that have some of these ids. If there are any, an id that nobody has is refused here."""
        neighbours = await self.all() if words else []
        having = {
            word: [one for one in neighbours if one.reader.has(caller, word)] for word in words if neighbours
        }
        involved = list(dict.fromkeys(one for ones in having.values() for one in ones))
        if involved and strict:
            self._own.select(caller, job_filter([word for word, ones in having.items() if not ones]))
        return involved

    async def keeper(self, caller: Caller, word: str) -> Neighbour | None:
        """The neighbour that has this job, unless this daemon has."""
        if self._own.has(caller, word):
            return None
        return next(iter(await self.having(caller, [word], strict=True)), None)


async def heed_neighbours(targets: Targets) -> None:
    """Cancels what other hosts have asked this daemon to."""
    ledger = targets.site.ledger
    folder = f"{targets.site.home.local}/{CANCELS}"
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        if name.isdecimal() and (job := ledger.jobs.get(int(name))) and job.state not in FINAL:
            ledger.cancel(job)
            with suppress(GpuceError):
                await targets.get(job.spec.target).control("cancel", [job] if job.open else [])
            await ledger.database.durable()
        with suppress(FileNotFoundError):
            os.unlink(f"{folder}/{name}")
