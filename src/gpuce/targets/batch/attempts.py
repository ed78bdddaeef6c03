"""What a batch target stores with a submission and with an attempt."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from itertools import filterfalse
from math import inf
from typing import Any, NotRequired, TypedDict, cast

from gpuce.model.job import StoredJob, Submission
from gpuce.shepherd.timelimit import followed
from gpuce.targets.target import OpenAttempt, Target


class PackTerms(TypedDict):
    # Each allocation's time limit, and the jobs'. A job that waits must be offered anew if either changes.
    time: float
    job_time: float | None


class BatchTerms(TypedDict):
    # What `Scheduler.resolve` returned.
    words: dict[str, Any]
    max_array: int
    throttles: bool
    runs_shepherd: bool
    # The shepherd writes its files straight into the state folder.
    shepherd_in_sight: bool
    # With `--pack`. The `words` are then those for an allocation.
    pack: NotRequired[PackTerms]


class BatchHandle(TypedDict):
    # The tag and the name of the batch, how many tasks it has, and which of them this is.
    batch: str
    name: str
    size: int
    task: int
    # For an attempt that any allocation of this pack may take. The scheduler knows nothing of its batch.
    pack: NotRequired[str]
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


def pack_of(submission: Submission) -> str:
    """Names the jobs of a sweep that have this revision, and so fit the same allocations."""
    return hashlib.sha256(submission.revision.encode()).hexdigest()[:8]


def pack_folder(submission_folder: str, pack: str) -> str:
    return f"{submission_folder}/pack.{pack}"


def is_packed(attempt: ScheduledAttempt) -> bool:
    return attempt.job.spec.pack is not None


def scheduled(target: Target[BatchHandle]) -> list[ScheduledAttempt]:
    """What the scheduler has or is being handed: open allocations, and the attempts that are not packed."""
    allocations = [one for one in target.allocations.values() if one.life is not None]
    return [*allocations, *filterfalse(is_packed, target.attempts.values())]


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
