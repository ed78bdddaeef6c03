"""Which cards a private queue waits in line for, beside other users' queues. The time goes in, so nothing sleeps.

A queue's place in line is the time since which its first job has waited. While it has the turn on a card,
others leave that card alone, so a job that needs several gathers them as they come free.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from math import inf

from gpuce.model.device import Device
from gpuce.placement.policy import NodeState, Waiting

# How long a gathered card may stay idle before the waiter gives way. It doubles each time.
PATIENCE_SECONDS = 600.0
# Long enough for the other queues to start their jobs.
GIVE_WAY_SECONDS = 3.0


@dataclass
class PlaceInLine:
    job: int | None = None
    since: float = inf
    _patience: float = PATIENCE_SECONDS
    _idle_since: float = inf
    _giving_way_until: float = -inf

    def turns(
        self,
        waiting: Sequence[Waiting],
        node: NodeState,
        foreign: Set[str],
        rivals: Mapping[str, float],
        now: float,
    ) -> set[str]:
        """The cards on which the queue should have the turn, when none of its jobs can start.

        Other queues hold or have the turn on the `foreign` cards. `rivals` says since when each that has a
        turn has waited.
        """
        held = {uuid for holding in node.holdings for uuid in holding.uuids}
        idle = {device.uuid for device in node.devices} - held
        # A job that needs a busy, unhealthy or drained card would gather the others in vain.
        hopeful = [
            job
            for job in waiting
            if not job.shape.suitable.isdisjoint(foreign)
            and _is_met(job, node.devices, idle | held)
            and not _is_met(job, node.devices, idle)
        ]
        if not hopeful:
            self._idle_since = inf
            return set()
        first = hopeful[0]
        if first.id != self.job:
            self.job, self.since, self._patience = first.id, now, PATIENCE_SECONDS
            self._idle_since, self._giving_way_until = inf, -inf
        open_to_us = {one.uuid for one in node.devices if rivals.get(one.uuid, inf) >= self.since}
        # Only the oldest gathers, or two could each keep half of what both need.
        wanted = open_to_us & first.shape.suitable if _is_met(first, node.devices, open_to_us) else set()
        self._idle_since = min(self._idle_since, now) if wanted & idle else inf
        if now - self._idle_since >= self._patience:
            self.since, self._giving_way_until = now, now + GIVE_WAY_SECONDS
            self._patience *= 2
        if now < self._giving_way_until:
            self._idle_since = inf
            return set()
        # The jobs behind it wait for cards of other kinds, but keep none idle.
        later = {uuid for job in hopeful for uuid in job.shape.suitable - first.shape.suitable}
        return wanted | (later & foreign & open_to_us)


def _is_met(job: Waiting, devices: Sequence[Device], among: Set[str]) -> bool:
    suitable = job.shape.suitable & among
    return job.shape.need.choose([device for device in devices if device.uuid in suitable]) is not None
