"""Cards that several jobs share by declared memory, whoever's queue they came from."""

from __future__ import annotations

import os
from collections.abc import Collection

from gpuce.devices import claims
from gpuce.devices.idle import Thresholds, judge, nobodys_memory
from gpuce.model.device import BUSY, FREE, Reading, Verdict
from gpuce.model.units import format_size
from gpuce.shepherd import sharers


def judge_shared(uuid: str, reading: Reading, limits: Thresholds, under_mps: bool) -> Verdict | None:
    """Whether one more job may join a card: only its sharers use it, within what they declared.

    None if nobody shares it yet, and then it must be idle like any other.
    """
    # A share that is still the daemon's own is for a job that has not started.
    shares = [share for share in claims.shares(uuid) if share.pid != os.getpid()]
    if not shares:
        return None
    processes = reading.processes or []
    strangers = sharers.sort_out(processes, shares).strangers
    verdict = judge(reading._replace(processes=strangers, memory_used=None, utilization=None), limits)
    if verdict.state != FREE:
        return verdict
    # What a desktop holds is not the sharers'. What cannot be told from theirs counts as theirs.
    used = max(reading.memory_used or 0, sharers.memory_of(processes)) - sharers.memory_of(strangers)
    if used > (declared := sum(share.bytes for share in shares)) + nobodys_memory(reading, limits)[0]:
        overrun = f"{format_size(used)} are in use, and its sharing jobs declared {format_size(declared)}"
        return Verdict(BUSY, f"{overrun}; give them a larger --gpu-mem")
    if reading.mode == "exclusive_process" and not under_mps:
        remedy = "use MPS, or `nvidia-smi -c DEFAULT`"
        return Verdict(BUSY, f"its compute mode lets only one process use it; {remedy}")
    return verdict


def foreign_shares(uuid: str, own_shepherds: Collection[int]) -> list[claims.Share]:
    return [
        share for share in claims.shares(uuid) if share.pid != os.getpid() and share.pid not in own_shepherds
    ]
