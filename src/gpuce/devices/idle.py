"""The idle verdict: whether one reading shows a device that a job can have to itself."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from gpuce.model.device import BUSY, FREE, UNHEALTHY, Process, Reading, Verdict
from gpuce.model.units import format_size
from gpuce.model.users import user_name


class Thresholds(NamedTuple):
    # Memory in use that no listed process explains.
    max_memory: int = 512 << 20
    # Memory of processes that only draw, such as a display server.
    max_display_memory: int = 2 << 30
    # Per cent.
    max_utilization: float = 10
    # Degrees Celsius.
    max_temperature: float = 85
    # Seconds after a job's end in which utilisation may still be that job's.
    utilization_lag: float = 3
    # Programs that sit on a card without using it.
    ignore_processes: Sequence[str] = ("nvidia-cuda-mps-server",)


def judge(reading: Reading, limits: Thresholds, just_released: bool = False) -> Verdict:
    if reading.fault:
        return Verdict(UNHEALTHY, reading.fault)
    processes = reading.processes or []
    ignored = [process for process in processes if _is_ignored(process, limits)]
    others = [process for process in processes if process not in ignored]
    drawing = sum(process.memory_bytes or 0 for process in others if not process.computes)
    users = [process for process in others if process.computes or drawing > limits.max_display_memory]
    if users:
        more = f" and {len(users) - 3} more" if len(users) > 3 else ""
        return Verdict(BUSY, "used by " + ", ".join(map(describe_process, users[:3])) + more)
    unexplained = (reading.memory_used or 0) - sum(process.memory_bytes or 0 for process in processes)
    if unexplained > limits.max_memory:
        return Verdict(
            BUSY, f"{format_size(unexplained)} of memory is in use by a process that is not listed"
        )
    if 100 * (reading.utilization or 0) > limits.max_utilization and not just_released:
        return Verdict(BUSY, f"utilisation is {reading.utilization:.0%}, from a process that is not listed")
    if (reading.temperature or 0) > limits.max_temperature:
        return Verdict(UNHEALTHY, f"too hot: {reading.temperature:g} C, over {limits.max_temperature:g} C")
    if reading.throttle:
        return Verdict(UNHEALTHY, f"throttled by {reading.throttle}")
    if reading.mode == "prohibited":
        return Verdict(UNHEALTHY, "its compute mode is prohibited; `nvidia-smi -c DEFAULT` allows programs")
    return Verdict(FREE)


def describe_process(process: Process) -> str:
    """Its owner and its program's name, but not its arguments, which may be private."""
    memory = "" if process.memory_bytes is None else f", {format_size(process.memory_bytes)}"
    try:
        owner = user_name(os.stat(f"/proc/{process.pid}").st_uid)
    except OSError:
        return f"a process that is not visible here (pid {process.pid}{memory})"
    return f"{owner}'s {_program(process.pid)} (pid {process.pid}{memory})"


def _is_ignored(process: Process, limits: Thresholds) -> bool:
    # The kernel keeps 15 characters of a name.
    return _program(process.pid) in [name[:15] for name in limits.ignore_processes]


def _program(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/comm", errors="replace") as file:
            return file.read().strip()
    except OSError:
        return "process"
