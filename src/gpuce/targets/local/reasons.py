"""Why a job waits in the local queue, or can never run there, in words."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from math import inf

from gpuce.model.device import DEAD_END, DRAINED, FREE, Device
from gpuce.model.job import Job
from gpuce.model.units import counted, format_duration, format_size
from gpuce.targets.local.cards import STARTING
from gpuce.targets.local.dispatcher import Dispatcher
from gpuce.targets.wording import throttled, wanted


def inventory(devices: Sequence[Device]) -> str:
    kinds = Counter(
        (device.model or "unknown model")
        + (f" ({format_size(device.memory_bytes)})" if device.memory_bytes else "")
        for device in devices
    )
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "none"


def explain(job: Job, dispatcher: Dispatcher) -> tuple[str, str]:
    if halted := dispatcher.halted():
        return halted
    if dispatcher.cards.machine.reader.driver_starting and job.spec.gpus:
        return "starting", STARTING
    spec, shape = job.spec, dispatcher.shape(job.submission)
    running = dispatcher.attempts.running.values()
    if (
        spec.max_running
        and sum(other.submission.id == job.submission.id for other in running) >= spec.max_running
    ):
        return throttled(spec.max_running)

    holders = dispatcher.holders()
    suitable = [device for device in dispatcher.cards.devices if device.uuid in shape.suitable]
    verdicts = [dispatcher.verdict(device, holders) for device in suitable]
    free = [device for device, verdict in zip(suitable, verdicts, strict=True) if verdict.state == FREE]
    reservation = dispatcher.plan.reservation
    if job.id in dispatcher.plan.starts:
        return "starting", "about to start"
    if shape.need.choose(free) is None:
        states = Counter(verdict.state for verdict in verdicts)
        found = ", ".join(f"{count} {state}" for state, count in states.items()) or "none is here now"
        start = ""
        if reservation and reservation.job == job.id and reservation.at < inf:
            start = f"; starts within {format_duration(max(reservation.at - time.time(), 0))}"
        if user := dispatcher.turns.whose_turn(shape.suitable - holders.keys()):
            start = f"; it is another user's turn, so what comes free is kept for a job of {user}'s"
        hoped_for = [
            device for device, verdict in zip(suitable, verdicts, strict=True) if not verdict.lasting
        ]
        if shape.need.choose(hoped_for) is None:
            start = f"; {DEAD_END}" + ", but `gpuce undrain` may" * (DRAINED in states)
        return "devices", f"needs {wanted(spec)}: {found}{start}"

    if spec.cpus and spec.cpus > (cpus := dispatcher.cpus - sum(other.spec.cpus or 0 for other in running)):
        return "cpus", f"needs {counted(spec.cpus, 'CPU')}, and running jobs leave {cpus}"
    if spec.mem and spec.mem > (mem := dispatcher.mem - sum(other.spec.mem or 0 for other in running)):
        return "memory", f"needs {format_size(spec.mem)} of memory, and running jobs leave {format_size(mem)}"
    limit = dispatcher.settings.max_cpu_jobs
    if not shape.suitable and sum(not other.handle["uuids"] for other in running) >= limit:
        return "throttled", f"{limit} jobs without GPUs are running, which is the setting max_cpu_jobs"
    if reservation and reservation.job != job.id:
        return "priority", f"what is free is kept for job {reservation.job}, which is ahead of it"
    return "starting", "about to start"
