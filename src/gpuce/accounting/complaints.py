"""Naming the runs that a report or a publication could not use."""

from __future__ import annotations

from collections.abc import Sequence

from gpuce.model.units import counted
from gpuce.model.usage import RunUsage
from gpuce.store.accounts.records import FaultyRun

_MOST_NAMED = 20


def complaints(faulty: Sequence[FaultyRun], fate: str) -> list[str]:
    if not faulty:
        return []
    named = [f"{name_of(run)} is {fate}: {fault}" for run, fault in faulty[:_MOST_NAMED]]
    return [*named, f"{counted(len(faulty), 'job')} {fate}; an administrator can run `gpuce usage correct`"]


def name_of(run: RunUsage) -> str:
    return f"job {run.native_id[:60]} of {run.user[:60]} on {run.target[:60]}"
