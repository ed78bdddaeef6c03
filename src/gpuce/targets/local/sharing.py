"""Cards that several jobs share by declared memory, whoever's queue they came from."""

from __future__ import annotations

import os
from collections.abc import Collection

from gpuce.devices import claims
from gpuce.devices.idle import Thresholds, judge
from gpuce.model.device import BUSY, Reading, Verdict
from gpuce.model.units import format_size
from gpuce.shepherd import tree


def judge_shared(uuid: str, reading: Reading, limits: Thresholds) -> Verdict | None:
    """Whether one more job may join a card: only its sharers use it, within what they declared.

    None if nobody shares it yet, and then it must be idle like any other.
    """
    # A share that is still the daemon's own is for a job that has not started.
    shares = [share for share in claims.shares(uuid) if share.pid != os.getpid()]
    if not shares:
        return None
    declared, used = sum(share.bytes for share in shares), reading.memory_used or 0
    sharers = set(tree.descendants(share.pid for share in shares))
    strangers = [process for process in reading.processes or () if process.pid not in sharers]
    verdict = judge(reading._replace(processes=strangers, memory_used=None, utilization=None), limits)
    drawing = sum(process.memory_bytes or 0 for process in strangers)
    if verdict.reason is None and used - drawing > declared + limits.max_memory:
        return Verdict(
            BUSY, f"{format_size(used)} are in use, and its sharing jobs declared {format_size(declared)}"
        )
    if verdict.reason is None and reading.mode == "exclusive_process":
        return Verdict(BUSY, "its compute mode lets only one process use it")
    return verdict


def foreign_shares(uuid: str, own_shepherds: Collection[int]) -> list[claims.Share]:
    return [
        share for share in claims.shares(uuid) if share.pid != os.getpid() and share.pid not in own_shepherds
    ]
