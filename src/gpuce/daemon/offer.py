"""The handler that says what the site offers to the grid, for GLUE."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from itertools import chain, islice

from gpuce.api import calls
from gpuce.api.calls import TargetsParams
from gpuce.api.publishing import RecentWaits, ShareLimits, SiteOffer, TargetOffer
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.remote import policy
from gpuce.daemon.settings import SettingsFollower
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.traits import Traits
from gpuce.queue.queue import Queue
from gpuce.settings import Settings
from gpuce.settings.grid import served_vos, service_url
from gpuce.settings.limits import Limit
from gpuce.settings.remote import offered_targets
from gpuce.store.jobs import Criteria
from gpuce.system.machine import machine_traits
from gpuce.system.slices import in_slices

# Waiting times are estimated from this many of the latest jobs.
_RECENT_JOBS = 500


class OfferHandlers:
    def __init__(self, queue: Queue, settings: SettingsFollower) -> None:
        self._queue, self._site, self._settings = queue, queue.site, settings

    def bindings(self) -> list[Binding]:
        return [bind(calls.OFFER, self.offer)]

    async def offer(self, caller: Caller, params: TargetsParams) -> SiteOffer:
        await self._settings.follow(caller.settings)
        settings = self._site.settings
        names = list(dict.fromkeys(params["names"])) or offered_targets(settings)
        if caller.scopes is not None:
            names = [policy.allowed_target(name, settings) for name in names]
        # Another machine's cards are not this site's to publish.
        hosts = list(filter(settings.is_host, names))
        if hosts and (params["names"] or hosts == names):
            raise Refused(
                f"{hosts[0]} is another machine's queue, which publishes its own GLUE; name another target"
            )
        names = [name for name in names if name not in hosts]
        vos, waits = served_vos(settings), await self._recent_waits()
        targets: list[TargetOffer] = [
            {
                "name": name,
                "traits": await self._traits(name),
                "shares": [_limits(settings, name, vo) for vo in list[str | None](vos) or [None]],
                "waits": waits[name],
            }
            for name in names
        ]
        return {"url": service_url(settings), "vos": vos, "targets": targets}

    async def _traits(self, name: str) -> Traits:
        target = self._queue.targets.get(name)
        if target is self._queue.targets.local:
            return await asyncio.to_thread(machine_traits)
        with suppress(GpuceError):  # Asking for its devices says why it cannot be reached.
            return await target.traits(self._site.environ)
        return {}

    async def _recent_waits(self) -> dict[str, list[RecentWaits]]:
        """By target: how long jobs waited for their first start, and how long those that are ready have waited."""
        store, now = self._queue.store, time.time()
        last = store.jobs.last_id()
        pages = store.jobs.pages(range(max(last - _RECENT_JOBS, 0) + 1, last + 1), Criteria(), outlines=True)
        waits = defaultdict(list)
        async for job in in_slices(islice(chain.from_iterable(pages), _RECENT_JOBS)):
            starts = (receipt.get("started_at") for receipt in store.history.each_receipt(job))
            until = next(filter(None, starts), now if job.state == "waiting" and not job.blocked else None)
            if until is not None:
                waited = min(until, now) - job.submission.submitted_at
                waits[job.spec.target, job.spec.queue].append(max(waited, 0))
        by_target: dict[str, list[RecentWaits]] = defaultdict(list)
        for (target, queue), seconds in waits.items():
            by_target[target].append(
                {
                    "queue": queue,
                    "jobs": len(seconds),
                    "total_seconds": sum(seconds),
                    "longest_seconds": max(seconds),
                }
            )
        return by_target


def _limits(settings: Settings, target: str, vo: str | None) -> ShareLimits:
    """Those of a user who has no limits of their own, and of a job with one GPU."""
    limits = settings.limits, settings.limits.vos.get(vo or "", Limit())
    forced = settings.forced()
    options = settings.per_gpu_for(target) | settings.defaults_for(target) | forced
    longest = min(
        filter(None, [forced.get("time"), *(one.time and float(one.time) for one in limits)]), default=None
    )
    return {
        "vo": vo,
        "default_seconds": options.get("time") or longest,
        "most_seconds": longest,
        "most_gpus": min((one.gpus for one in limits if one.gpus is not None), default=None),
        "most_memory_bytes": min((int(one.mem) for one in limits if one.mem is not None), default=None),
        "default_memory_bytes": options.get("mem"),
    }
