"""What `gpuce apel` was asked for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpuce.accounting.apel.policy import Policy
from gpuce.accounting.periods import Period
from gpuce.model.usage import RunUsage


class ApelRequest(NamedTuple):
    policy: Policy
    kinds: Sequence[str]
    folder: str
    layout: str
    period: Period
    republish: bool

    def covers(self, run: RunUsage) -> bool:
        return self.period.since <= run.ended_at < self.period.until
