"""Slurm's `sacct --json`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, TypedDict

from gpuce.accounting.logs.format import Skipped
from gpuce.accounting.logs.jsonlist import objects
from gpuce.accounting.logs.slurm import SlurmFormat
from gpuce.model.usage import UNKNOWN_USER, RunUsage

_JOBS = r'"jobs"\s*:\s*\['


class _StepTimes(TypedDict):
    total: Any


class _SacctStep(TypedDict):
    time: _StepTimes


class _Times(TypedDict):
    start: Any
    end: Any
    total: Any


class _Resources(TypedDict):
    allocated: Any


class _SacctJob(TypedDict):
    job_id: int
    array: Any
    het: Any
    user: str | None
    partition: str | None
    time: _Times
    tres: _Resources
    steps: list[_SacctStep]


class SacctJson(SlurmFormat):
    name = "sacct-json"

    @staticmethod
    def recognises(head: str) -> bool:
        return head.lstrip().startswith("{") and bool(re.search(_JOBS, head))

    def records(self, blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
        return objects(blocks, _JOBS, _SacctJob)

    def parse(self, record: _SacctJob) -> RunUsage | Skipped:
        times, allocated = record["time"], record["tres"]["allocated"]
        start, end = _number(times["start"]), _number(times["end"])
        if not (start and end and allocated):
            return Skipped.NOT_RUN
        resources = ",".join([f"{one.get('name') or one['type']}={one['count']}" for one in allocated])
        holdings, cpus, nodes = self.allocation(resources)
        if not holdings:
            return Skipped.NO_GPUS
        job, array, parts = str(record["job_id"]), record["array"], record["het"]
        if array["job_id"]:
            job = f"{array['job_id']}_{_number(array['task_id'])}"
        elif parts["job_id"]:
            job = f"{parts['job_id']}+{_number(parts['job_offset'])}"
        used = [step["time"]["total"] for step in record["steps"] or ()] or [times["total"]]
        return RunUsage(
            *(self.system, job, self.target, record["user"] or UNKNOWN_USER, start, end, record["partition"]),
            cpus=cpus,
            nodes=nodes,
            cpu_seconds=sum(one["seconds"] + one["microseconds"] / 1e6 for one in used) or None,
            holdings=holdings,
        )


def _number(value: Any) -> Any:
    """Later releases wrap a number that may be unset."""
    return (value["number"] if value["set"] else None) if isinstance(value, dict) else value
