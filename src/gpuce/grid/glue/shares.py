"""What a share says of its limits and its waiting times, as EGI's profile of GLUE requires. None is unknown."""

from __future__ import annotations

from typing import TypedDict

from gpuce.api.publishing import RecentWaits, ShareLimits
from gpuce.model.traits import Traits

# What EGI's sites publish for a limit that is required, and that they know they do not have.
_NO_LIMIT = 999_999_999


class LimitAttributes(TypedDict):
    """In seconds and megabytes."""

    DefaultWallTime: int | None
    MaxWallTime: int | None
    DefaultCPUTime: int | None
    MaxMainMemory: int | None
    GuaranteedMainMemory: int | None
    MaxVirtualMemory: int | None
    GuaranteedVirtualMemory: int | None


class WaitingTimes(TypedDict):
    EstimatedAverageWaitingTime: int | None
    EstimatedWorstWaitingTime: int | None


def share_limits(
    site: ShareLimits, traits: Traits, queue: str | None, node_memory: int | None
) -> LimitAttributes:
    """The site's limits and the queue's own together. `node_memory` is that of its largest node."""
    own = traits.get("queues", {}).get(queue or "")
    most = _least(site["most_seconds"], (own and own["most_seconds"]) or None)
    default = site["default_seconds"] or (own and (own["default_seconds"] or _NO_LIMIT)) or None
    most_memory = _least(node_memory, site["most_memory_bytes"])
    # A job is sure only of what it asks for.
    guaranteed = megabytes(_least(site["default_memory_bytes"] or 0, most_memory))
    return {
        "DefaultWallTime": _least(default, most) if default else None,
        "MaxWallTime": most,
        "DefaultCPUTime": _NO_LIMIT if traits.get("limits_cpu_time") is False else None,
        "MaxMainMemory": megabytes(most_memory),
        "GuaranteedMainMemory": guaranteed,
        "MaxVirtualMemory": _NO_LIMIT if traits.get("limits_virtual_memory") is False else None,
        "GuaranteedVirtualMemory": guaranteed,
    }


def waiting_times(recent: list[RecentWaits], starts_at_once: bool) -> WaitingTimes:
    """With nothing free and no recent job to go by, there is no estimate."""
    jobs = sum(one["jobs"] for one in recent)
    average = worst = 0 if starts_at_once else None
    if jobs and not starts_at_once:
        average = round(sum(one["total_seconds"] for one in recent) / jobs)
        worst = round(max(one["longest_seconds"] for one in recent))
    return {"EstimatedAverageWaitingTime": average, "EstimatedWorstWaitingTime": worst}


def megabytes(size: int | None) -> int | None:
    return size and size >> 20


def _least(*limits: float | None) -> int | None:
    return min((round(limit) for limit in limits if limit is not None), default=None)
