"""A job in the words of `sbatch`."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from typing import Any

from gpuce.model.units import format_duration
from gpuce.targets.batch import (
    Batch,
    CommandFailed,
    Handover,
    JobSpec,
    Refused,
    Shell,
    site_word,
)
from gpuce.targets.slurm import shape
from gpuce.targets.slurm.settings import SlurmSettings
from gpuce.targets.slurm.tables import columns, plain, rows, seconds_of


def resolve(shell: Shell | None, spec: JobSpec, models: list[str] | None) -> dict[str, Any]:
    if spec.priority > 0:
        raise Refused("Slurm lets users only lower a priority; give the other jobs a negative one")
    words: dict[str, Any] = {"model": models and site_word(models[0], "the GPU model")}
    if shell is not None:
        if spec.time or spec.nodes > 1:
            _refuse_beyond_partition(plain(shell), spec)
        with suppress(CommandFailed):
            if size := re.search(r"^MaxArraySize\s*=\s*(\d+)", shell("scontrol", "show", "config"), re.M):
                words["max_array"] = max(int(size[1]) - 1, 1)
    return words


def render(batch: Batch, settings: SlurmSettings) -> Handover:
    spec = batch.spec
    gres = [
        ":".join(filter(None, [settings.gres, batch.words["model"], str(spec.gpus)])) if spec.gpus else "",
        f"{settings.mic_gres}:{spec.mics}" if spec.mics else "",
    ]
    throttle = f"%{spec.max_running}" if spec.max_running else ""
    directives = {
        **shape.directives(spec),
        "gres": ",".join(filter(None, gres)),
        "time": spec.time and _clock(spec.time),
        "nice": -spec.priority,
        "array": batch.size > 1 and f"1-{batch.size}{throttle}",
        "output": "log.%a" if batch.size > 1 else "log.1",
    }
    lines = [f"#SBATCH --{name}={value}" for name, value in directives.items() if value]
    text = batch.script([*lines, "#SBATCH --no-requeue"], task="${SLURM_ARRAY_TASK_ID:-1}")
    words = {
        "partition": spec.queue,
        "account": spec.account,
        "qos": spec.qos,
        "constraint": spec.constraint,
    }
    options = [f"--{name}={value}" for name, value in words.items() if value]
    # The name goes last, so that no native argument can make the job unfindable.
    ours = ["--export=ALL", "--export-file=exported", "--chdir=.", f"--job-name={batch.name}"]
    return Handover(text, ["sbatch", "--parsable", *options, *spec.native, *ours, "script"])


def _clock(seconds: float) -> str:
    """Slurm counts whole minutes. The shepherd keeps to the exact limit."""
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{f'{hours // 24}-' if hours >= 24 else ''}{hours % 24:02}:{minutes:02}:00"


def _refuse_beyond_partition(shell: Shell, spec: JobSpec) -> None:
    """Slurm accepts too much time or too many nodes, and lets the job wait for ever. A QoS may lift the limits."""
    if spec.qos or spec.native:
        return
    queue = spec.queue or shell.environ.get("SBATCH_PARTITION")
    fields = "Partition", "Time", "Size"
    complaints = []
    for name, limit, sizes in rows(shell("sinfo", "--noheader", "--all", columns(fields)), len(fields)):
        if name.rstrip("*") in queue.split(",") if queue else name.endswith("*"):
            seconds = seconds_of(limit)
            most = sizes.rpartition("-")[2]
            if seconds and (spec.time or 0) > seconds:
                complaints.append(
                    f"the partition {name.rstrip('*')} allows at most {format_duration(seconds)}"
                )
            elif most.isdecimal() and spec.nodes > int(most):
                complaints.append(f"the partition {name.rstrip('*')} allows at most {most} nodes")
            else:
                return
    if complaints:
        raise Refused(
            f"{complaints[0]}, so the job would wait for ever; give a lower --time or --nodes, or another --queue"
        )
