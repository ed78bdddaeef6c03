"""Whose job goes first: the user with the fewest recent GPU-seconds for their weight."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping, Sequence
from math import exp, log
from typing import TypeVar

T = TypeVar("T")
User = TypeVar("User", int, str)
# A job that is put in line counts as this long at once, so that equal users alternate.
_ADVANCE_SECONDS = 60.0


def recent_use(gpus: float, started_at: float, ended_at: float, now: float, half_life: float) -> float:
    """GPU-seconds, each counting half after every `half_life`."""
    rate = log(2) / half_life
    return gpus * (exp(-rate * max(now - ended_at, 0)) - exp(-rate * max(now - started_at, 0))) / rate


def interleave(
    queues: Mapping[User, Sequence[T]],
    use: Mapping[User, float],
    weights: Mapping[User, float],
    gpus: Callable[[T], float],
) -> list[T]:
    """One line out of each user's own, which keep their order. On a tie, the earlier of `queues` goes first."""
    turns = [(use.get(user, 0) / weights[user], rank, user, 0) for rank, user in enumerate(queues)]
    heapq.heapify(turns)
    line = []
    while turns:
        standing, rank, user, position = heapq.heappop(turns)
        if position < len(queues[user]):
            line.append(job := queues[user][position])
            advance = gpus(job) * _ADVANCE_SECONDS / weights[user]
            heapq.heappush(turns, (standing + advance, rank, user, position + 1))
    return line
