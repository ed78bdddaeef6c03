"""Why a job waits in the local queue, or can never run there, in words."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from math import inf

from gpuce.devices.machine import Machine
from gpuce.model.device import DEAD_END, DRAINED, FREE, Device
from gpuce.model.job import StoredJob, Wait
from gpuce.model.units import counted, format_duration, format_size
from gpuce.system.interpreter import missing_installation
from gpuce.targets.local.cards import STARTING
from gpuce.targets.local.dispatcher import Dispatcher
from gpuce.targets.wording import wanted

_ABOUT_TO_START = Wait("starting", "about to start")


def inventory(devices: Sequence[Device]) -> str:
    kinds = Counter(
        (device.model or "unknown model")
        + (f" ({format_size(device.memory_bytes)})" if device.memory_bytes else "")
        for device in devices
    )
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "none"


def explain(job: StoredJob, dispatcher: Dispatcher, running: Sequence[StoredJob]) -> Wait:
    machine, occupancy = dispatcher.cards.machine, dispatcher.occupancy
    if trouble := dispatcher.attempts.pool.trouble:
        return Wait("paused", trouble)
    if machine.reader.driver_starting and job.spec.gpus:
        return Wait("starting", STARTING)
    if not dispatcher.cards.listed and (job.spec.gpus or job.spec.mics):
        return Wait("starting", "the daemon has only just started, and has yet to list the devices")
    if job.id in dispatcher.starting:
        return _ABOUT_TO_START
    spec, shape = job.spec, occupancy.shape(job.submission)
    holders = occupancy.holders()
    suitable = [device for device in dispatcher.cards.devices if device.uuid in shape.suitable]
    verdicts = [occupancy.verdict(device, holders) for device in suitable]
    free = [device for device, verdict in zip(suitable, verdicts, strict=True) if verdict.state == FREE]
    reservation = dispatcher.plan.reservation
    closing = occupancy.full_shape(job.submission).suitable - shape.suitable
    if closing and shape.need.choose(suitable) is None:
        return Wait(
            "drained", "its GPUs are to be drained, and it could not end by then; give a shorter --time"
        )
    if shape.need.choose(free) is None:
        states = Counter(verdict.state for verdict in verdicts)
        found = ", ".join(f"{count} {state}" for state, count in states.items()) or _none_here(machine)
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
        return Wait("devices", f"needs {wanted(spec)}: {found}{start}")
    host = occupancy.host
    own, others = host.own(spec), [host.drawn(other.spec) for other in running]
    cpus, mem = (
        host.common.cpus - sum(one.cpus for one in others),
        host.common.mem - sum(one.mem for one in others),
    )
    kept = "; the rest is kept for jobs on the other GPUs" * (host.common.mem < host.mem)
    if spec.cpus and shape.cpus > cpus:
        return Wait(
            "cpus", f"needs {counted(spec.cpus, 'CPU')}, and running jobs leave {own.cpus + cpus}{kept}"
        )
    if spec.mem and shape.mem > mem:
        left = format_size(own.mem + mem)
        return Wait("memory", f"needs {format_size(spec.mem)} of memory, and running jobs leave {left}{kept}")
    if not shape.suitable and dispatcher.cpu_slots() <= 0:
        limit = dispatcher.settings.max_cpu_jobs
        return Wait("throttled", f"{limit} jobs without GPUs are running, which is the setting max_cpu_jobs")
    if reservation and reservation.job != job.id:
        return Wait("priority", f"what is free is kept for job {reservation.job}, which is ahead of it")
    return _ABOUT_TO_START


def _none_here(machine: Machine) -> str:
    """The job was accepted, so the machine once had cards for it."""
    missing = list(machine.missing.values())
    causes = [error for error in missing if error.installed] or ([] if machine.devices else missing[:1])
    return missing_installation() or "; ".join(["none is here now", *map(str, causes)])
