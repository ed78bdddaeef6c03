"""How many jobs to offer a scheduler that has been full or out of reach, and when.

It is kept for each owner's cluster and each submission, so that one user's trouble holds up no other.
"""

from __future__ import annotations

import time
from math import inf
from typing import NamedTuple

from gpuce.model.job import Submission, Wait

_MAX_BACK_OFF = 300


class _Ration(NamedTuple):
    size: float = inf
    since: float = -inf
    pause: float = 0
    why: Wait | None = None

    @property
    def room(self) -> float:
        return 0 if time.monotonic() < self.since + self.pause else self.size


class Pacing:
    """None of it need survive the daemon."""

    def __init__(self) -> None:
        self._troubles: dict[str, _Ration] = {}
        self._rations: dict[int, _Ration] = {}

    def room(self, submission: Submission) -> float:
        return min(self._trouble(submission).room, self._ration(submission).room)

    def why(self, submission: Submission) -> Wait | None:
        return self._trouble(submission).why or self._ration(submission).why

    def unreachable(self, submission: Submission, reason: str) -> None:
        pause = min(max(2 * self._trouble(submission).pause, 1), _MAX_BACK_OFF)
        limit = _Ration(inf, time.monotonic(), pause, Wait("unreachable", reason))
        self._troubles[submission.pool] = limit

    def full(self, submission: Submission, offered: int, reason: str, pause: float) -> None:
        """Half as many are offered at once. After a single job, nothing is for `pause` seconds."""
        self._troubles.pop(submission.pool, None)
        limit = _Ration(
            max(offered // 2, 1), time.monotonic(), pause * (offered == 1), Wait("throttled", reason)
        )
        self._rations[submission.id] = limit

    def accepted(self, submission: Submission, count: int) -> None:
        self._troubles.pop(submission.pool, None)
        if submission.id in self._rations:
            self._rations[submission.id] = _Ration(2 * count)

    def _trouble(self, submission: Submission) -> _Ration:
        return self._troubles.get(submission.pool, _Ration())

    def _ration(self, submission: Submission) -> _Ration:
        return self._rations.get(submission.id, _Ration())
