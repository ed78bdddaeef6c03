"""How a job's options bear on one another, at submission and when they are changed."""

from __future__ import annotations

from math import ceil

from gpuce.api.options import OptionName
from gpuce.model.errors import Refused
from gpuce.model.job import JobSpec
from gpuce.model.receipts import MOST_DEVICES

DESCRIBE_GPUS: set[OptionName] = {"gpu_model", "gpu_mem", "gpu_mode", "gpu_vendor"}
NEED_IMAGE: set[OptionName] = {"runtime", "mount"}
FOR_PACKING: set[OptionName] = {"pack", "pack_time"}


def check(spec: JobSpec, signal_spelt: str = "signal") -> None:
    if not spec.gpus and any(getattr(spec, name) for name in DESCRIBE_GPUS):
        raise Refused("the job describes its GPUs and asks for none; set gpus to 1 or more")
    if not spec.image and (spec.runtime or spec.mount or spec.entrypoint is not None):
        raise Refused("--runtime, --mount and --entrypoint are for containers, so they need --image")
    if spec.share and (not spec.gpu_mem or spec.gpu_mode):
        raise Refused("--share needs --gpu-mem, which is the job's part, and cannot set a --gpu-mode for all")
    if spec.pack_time and not spec.pack:
        raise Refused("--pack-time is the limit of a packed sweep's allocations, so it needs --pack")
    if spec.each_node and spec.pack:
        raise Refused("--each-node and --pack cannot be used together; leave one out")
    if spec.each_node and (spec.gpus + spec.mics) * spec.nodes > MOST_DEVICES:
        raise Refused(f"--each-node meters at most {MOST_DEVICES:,} devices; leave it out, and use srun")
    if spec.signal and spec.signal[1] >= (spec.time or 0):
        raise Refused(f"{signal_spelt}: the warning comes before the time limit, so it needs a longer --time")


def warnings(spec: JobSpec) -> list[str]:
    """Not refusals, since `[defaults]` may have set these options, and `update` can give a running job a limit."""
    if not spec.resume_on or spec.target != "local" or (spec.time and "timeout" in spec.resume_on):
        return []
    remedy = "give a --time" if "timeout" in spec.resume_on else "add timeout to it, with a --time"
    return [f"--resume-on cannot act, since only a time limit interrupts a job on the local queue; {remedy}"]


def cpus_for(tasks: int, cpus: int | None, is_typed: bool) -> int:
    """Each task has as many as the others."""
    if cpus and cpus % tasks and is_typed:
        raise Refused(
            f"--cpus is for each node, and {tasks} tasks cannot share {cpus}; give a multiple of {tasks}"
        )
    return ceil((cpus or 1) / tasks) * tasks
