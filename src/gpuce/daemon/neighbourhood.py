"""The service for a state folder that several hosts share: any of them lists, follows and cancels batch jobs."""

from __future__ import annotations

import asyncio
import logging
import os
import shutil
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from gpuce.daemon.access import Caller
from gpuce.daemon.neighbour import CANCELS, Neighbour
from gpuce.daemon.remote.calls import RemoteService
from gpuce.daemon.service import Service
from gpuce.daemon.site import Targets
from gpuce.model.attempt import Context
from gpuce.model.errors import GpuceError, NotFound, Refused
from gpuce.model.states import FINAL
from gpuce.store import snapshots

log = logging.getLogger(__name__)


class SharedService(RemoteService):
    """Controls and `wait` reach another host's jobs only by their ids, so `--all` never does."""

    def __init__(self, targets: Targets, own_context: Context) -> None:
        super().__init__(targets, own_context)
        self._known: dict[str, Neighbour] = {}
        shutil.rmtree(snapshots.scratch_folder(self._site.home), ignore_errors=True)

    async def recent(self, caller: Caller) -> dict[str, Any]:
        neighbours = await self._neighbours(listing=True)
        parts = [await super().recent(caller), *[await one.recent(caller) for one in neighbours]]
        jobs = sorted((job for part in parts for job in part["jobs"]), key=lambda job: job["id"])
        return {"jobs": jobs, "others": sum((part["others"] for part in parts), Counter())}

    async def jobs(
        self, caller: Caller, after: int = 0, limit: int = 2000, **selection: Any
    ) -> list[dict[str, Any]]:
        neighbours = (
            await self._involved(caller, selection) if selection.get("ids") else await self._neighbours(True)
        )
        selection |= {"strict": False} if neighbours else {}
        pages = [await super().jobs(caller, after, limit, **selection)]
        pages += [await one.jobs(caller, after, limit, **selection) for one in neighbours]
        return sorted((job for page in pages for job in page), key=lambda job: job["id"])[: min(limit, 2000)]

    async def show(self, caller: Caller, job: str) -> dict[str, Any]:
        neighbour = await self._keeper(caller, job)
        return await (neighbour.show if neighbour else super().show)(caller, job)

    async def why(self, caller: Caller, job: str) -> dict[str, Any]:
        neighbour = await self._keeper(caller, job)
        return await (neighbour.why if neighbour else super().why)(caller, job)

    async def wait(
        self, caller: Caller, ids: list[str], timeout: float, strict: bool = True
    ) -> dict[str, Any]:
        if not (neighbours := await self._involved(caller, {"ids": ids, "strict": strict})):
            return await super().wait(caller, ids, timeout, strict)
        deadline = time.monotonic() + timeout
        while True:
            parts = [await super().wait(caller, ids, 0, False)]
            parts += [await one.wait(caller, ids, 0, False) for one in neighbours if await one.refresh()]
            if (done := all(part["done"] for part in parts)) or time.monotonic() >= deadline:
                failures = [job for part in parts for job in part["failures"] if done]
                return {
                    "done": done,
                    "counts": sum((part["counts"] for part in parts), Counter()),
                    "failures": failures,
                }
            await asyncio.sleep(min(0.5, timeout))

    async def control(self, caller: Caller, verb: str, asked_at: float, **selection: Any) -> dict[str, Any]:
        if not (neighbours := await self._involved(caller, {**selection, "strict": not caller.repeats})):
            return await super().control(caller, verb, asked_at, **selection)
        if verb != "cancel":
            raise Refused(
                f"only the host that submitted a job can {verb} it; ask on {neighbours[0].instance}"
            )
        parts = [await super().control(caller._replace(repeats=1), verb, asked_at, **selection)]
        parts += [one.cancel(caller, **selection) for one in neighbours]
        return {key: sum((part[key] for part in parts[1:]), parts[0][key]) for key in parts[0]}

    async def _neighbours(self, listing: bool = False) -> list[Neighbour]:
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

    async def _involved(self, caller: Caller, selection: dict[str, Any]) -> list[Neighbour]:
        """The neighbours that have some of these ids. If there are any, an id that nobody has is refused here."""
        words = selection.get("ids") or ()
        neighbours = await self._neighbours() if words else []
        having = {
            word: [one for one in neighbours if _has(one, caller, word)] for word in words if neighbours
        }
        involved = list(dict.fromkeys(one for ones in having.values() for one in ones))
        if involved and selection.get("strict", True):
            self._select(caller, looking=True, ids=[word for word, ones in having.items() if not ones])
        return involved

    async def _keeper(self, caller: Caller, word: str) -> Neighbour | None:
        if _has(self, caller, word):
            return None
        return next(iter(await self._involved(caller, {"ids": [word]})), None)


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


def _has(service: Service, caller: Caller, word: str) -> bool:
    try:
        service._select(caller, looking=True, ids=[word])
    except NotFound:
        return False
    return True
