"""What a batch target stores with a submission and with an attempt."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NotRequired, TypedDict, cast

from gpuce.model.job import Submission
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
    # Under the system daemon, once the scheduler has listed it as running: since when, and on how many GPUs.
    started_at: NotRequired[float | None]
    gpus: NotRequired[int | None]


ScheduledAttempt = OpenAttempt[BatchHandle]


def terms_of(submission: Submission) -> BatchTerms:
    return cast(BatchTerms, submission.terms)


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
