"""Grid Engine's `accounting` file: classic, Univa's, and the JSON lines of Cluster Scheduler 9."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpuce.accounting.logs.format import (
    CUT_OFF,
    RUN_TOGETHER,
    Damaged,
    Format,
    ImportOptions,
    Skipped,
    held,
    json_line,
)
from gpuce.model.usage import RunUsage

_RECORD = re.compile(
    r'^(?:[^:\n]*:){5}\d+:[^:\n]*:-?\d+(?::\d+){3}:|^ *\{.*"job_number"|^# DO NOT MODIFY', re.M
)
_USUAL = "gpu|gpus|ngpus|gpu_card|num_gpu"
_MODEL = re.compile(r"[ ,]gpu_(?:model|type)=([\w.-]+)(?![^ ,])")
_CLASSIC_FIELDS = 45


class _GridEngineRun(NamedTuple):
    job: int
    task: int
    user: str
    queue: str
    start: float
    end: float
    slots: int
    # The request, as `-l gpu=1 -pe smp 2`.
    category: str
    cpu_seconds: float | None
    kilobytes: float | None
    # Of one process within a parallel job, which has its own record too.
    is_part: bool


class GridEngineLog(Format):
    name = system = "gridengine"

    def __init__(self, options: ImportOptions) -> None:
        super().__init__(options)
        names = re.escape(options.resource) if options.resource else _USUAL
        self._gpus = re.compile(rf"[ ,](?:{names})=([\d.]+|(?i:true))")

    @staticmethod
    def recognises(head: str) -> bool:
        return bool(_RECORD.search(head))

    def parse(self, record: str) -> RunUsage | Skipped | None:
        run = _from_json(record) if record[0] == "{" else _from_fields(record)
        if run.is_part:
            return None
        if not run.start:
            return Skipped.NOT_RUN
        request = run.category.partition("-soft ")[0]
        found = self._gpus.search(request)
        if not found or not (gpus := 1 if found[1].isalpha() else float(found[1])):
            return Skipped.NO_GPUS
        if self.options.gpus_per == "slot":
            gpus = round(gpus * run.slots, 2)
        elif self.options.gpus_per is None and run.slots > 1:
            self.assumed[
                "counted GPUs once for the job; if the complex is consumable YES, use --gpus-per slot"
            ] += 1
        job, model = f"{run.job}.{run.task}" if run.task > 0 else str(run.job), _MODEL.search(request)
        return RunUsage(
            *(self.system, job, self.target, run.user, run.start, run.end, run.queue),
            cpus=run.slots,
            cpu_seconds=run.cpu_seconds,
            host_memory_bytes=int(run.kilobytes * 1024) if run.kilobytes else None,
            holdings=held(gpus, model[1] if model else None),
        )


def _from_fields(record: str) -> _GridEngineRun:
    fields = record.rstrip().split(":")
    if len(fields) < _CLASSIC_FIELDS:
        raise Damaged(CUT_OFF)
    # Univa counts milliseconds, and appends fields. Elsewhere more fields mean colons in the category.
    is_univa = int(fields[8]) > 1e11
    per_second, extra = (1000, 0) if is_univa else (1, len(fields) - _CLASSIC_FIELDS)
    if extra > 8 or (extra and fields[39][:1] != "-"):
        raise Damaged(RUN_TOGETHER)
    return _GridEngineRun(
        *(int(fields[5]), int(fields[35]), fields[3], fields[0]),
        *(int(fields[9]) / per_second, int(fields[10]) / per_second, int(fields[34])),
        *(":".join(fields[39 : 40 + extra]), float(fields[36]), float(fields[16])),
        is_part=fields[41 + extra] != "NONE",
    )


def _from_json(record: str) -> _GridEngineRun:
    fields = json_line(record)
    used = {name: value for group in fields.get("usage", {}).values() for name, value in group.items()}
    return _GridEngineRun(
        *(fields["job_number"], fields.get("task_number", 0), fields["owner"], fields.get("qname")),
        *(fields["start_time"] / 1e6, fields["end_time"] / 1e6, fields["slots"]),
        *(fields.get("category", ""), used.get("cpu"), used.get("ru_maxrss")),
        is_part=fields.get("pe_taskid", "NONE") != "NONE",
    )
