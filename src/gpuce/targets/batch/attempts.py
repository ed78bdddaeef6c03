"""What a batch target stores with a submission and with an attempt."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from math import inf
from typing import Any, NotRequired, TypedDict, cast

from gpuce.model.job import StoredJob, Submission
from gpuce.shepherd.timelimit import followed
from gpuce.targets.target import OpenAttempt


class BatchTerms(TypedDict):
    # What `Scheduler.resolve` returned.
    words: dict[str, Any]
    max_array: int
    throttles: bool
    runs_shepherd: bool
    # The shepherd writes its files straight into the state folder.
    shepherd_in_sight: bool


class BatchHandle(TypedDict):
    # The tag and the name of the batch, how many tasks it has, and which of them this is.
    batch: str
    name: str
    size: int
    task: int
    # Under the system daemon: when the scheduler was first known to have it.
    handed_at: NotRequired[float]
    # Under the system daemon, once the scheduler has listed it as running: since when, and on how many GPUs.
    started_at: NotRequired[float | None]
    gpus: NotRequired[int | None]
    # The time limit that it was first listed as running with, under the system daemon too.
    first_limit: NotRequired[float]
    # Once the scheduler has listed another limit than it asked for, the latest.
    limit: NotRequired[float]


ScheduledAttempt = OpenAttempt[BatchHandle]


def terms_of(submission: Submission) -> BatchTerms:
    return cast(BatchTerms, submission.terms)


def changed_limit(attempt: ScheduledAttempt, listed: float | None) -> float | None:
    """Its time limit, if the scheduler lists a new one."""
    if (asked := attempt.job.spec.time) is None or listed is None:
        return None
    limit = followed(asked, listed)
    return None if limit == attempt.handle.get("limit", asked) else limit


def allowed_time(job: StoredJob) -> float | None:
    """Its `--time`, or what an operator has raised that to. An owner can raise it too, but only before it starts."""
    handle = cast(BatchHandle, job.life.handle) if job.life else None
    if handle and handle.get("limit", 0) > handle.get("first_limit", inf):
        return max(handle["limit"], job.spec.time or 0)
    return job.spec.time


def by_owner(attempts: Iterable[ScheduledAttempt]) -> dict[int, list[ScheduledAttempt]]:
    groups: dict[int, list[ScheduledAttempt]] = defaultdict(list)
    for attempt in attempts:
        groups[attempt.job.submission.owner.uid].append(attempt)
    return groups


def by_cluster(attempts: Iterable[ScheduledAttempt]) -> list[list[ScheduledAttempt]]:
    """One target's name may stand for several clusters, and each user has their own view of one."""
    groups: dict[str, list[ScheduledAttempt]] = defaultdict(list)
    for attempt in attempts:
        groups[attempt.job.submission.pool].append(attempt)
    return list(groups.values())
