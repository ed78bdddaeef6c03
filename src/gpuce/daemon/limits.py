"""The site's limits, as they apply at submission."""

from __future__ import annotations

import os

from msgspec.structs import replace

from gpuce.model.errors import Refused
from gpuce.model.job import JobSpec, Principal
from gpuce.model.units import counted, format_duration
from gpuce.settings.limits import Limit, Limits
from gpuce.store.database import Database


def within_limits(spec: JobSpec, owner: Principal, limits: Limits) -> JobSpec:
    """Refuses a job that could never start. One without a time limit gets the site's."""
    for who, limit in _of(owner, limits):
        if limit.gpus is not None and spec.gpus * spec.nodes > limit.gpus:
            raise Refused(f"the site allows {who} {counted(limit.gpus, 'GPU')} at once")
        if limit.time is not None and spec.time is not None and spec.time > limit.time:
            raise Refused(f"the site allows {who} jobs of up to {format_duration(limit.time)}")
    longest = longest_job(owner, limits)
    return spec if spec.time or not longest else replace(spec, time=longest)


def longest_job(owner: Principal, limits: Limits) -> float | None:
    return min((float(limit.time) for _, limit in _of(owner, limits) if limit.time), default=None)


def check_waiting(count: int, owner: Principal, limits: Limits, database: Database) -> None:
    whose = ("uid", owner.uid), ("vo", os.fsencode(owner.vo or ""))
    for (who, limit), (column, value) in zip(_of(owner, limits), whose, strict=True):
        query = f"SELECT count(*) FROM jobs WHERE state IN ('waiting', 'held') AND {column} = ?"
        if limit.waiting is not None and (waiting := database.value(query, value)) + count > limit.waiting:
            raise Refused(
                f"the site allows {who} {counted(limit.waiting, 'waiting job')}; "
                f"this would make {waiting + count:,}, so submit fewer, or later"
            )


def _of(owner: Principal, limits: Limits) -> list[tuple[str, Limit]]:
    return [("you", limits.of_user(owner)), (f"the VO {owner.vo}", limits.of_vo(owner))]
