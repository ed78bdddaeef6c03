"""The idle verdict: whether one reading shows a device that a job can have to itself."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuce.model.device import (
    BUSY,
    DESKTOP,
    DRIVER,
    FREE,
    KERNEL,
    UNHEALTHY,
    WINDOWS,
    DeviceProcess,
    Reading,
    Verdict,
)
from gpuce.model.units import format_size
from gpuce.model.users import user_name

# Recorded cards show up to 869 MiB that their driver keeps for itself.
_RESERVED_AT_MOST = 900 << 20


class Thresholds(NamedTuple):
    # Memory in use that no listed process explains.
    max_memory: int = 512 << 20
    # The same where the operating system keeps memory on the card: under WSL2, and on a GH200 or GB200.
    max_system_memory: int = 4 << 30
    # Memory of all the processes that draw, such as a display server and a browser.
    max_display_memory: int = 2 << 30
    # Per cent.
    max_utilization: float = 10
    # The same where programs that draw, or that are ignored, may be the cause.
    max_display_utilization: float = 50
    # Degrees Celsius.
    max_temperature: float = 85
    # Seconds after a job's end in which utilisation may still be that job's.
    utilization_lag: float = 3
    # Programs that sit on a card without using it.
    ignore_processes: Sequence[str] = ("nvidia-cuda-mps-server",)


def judge(reading: Reading, limits: Thresholds, just_released: bool = False) -> Verdict:
    """Each reason ends with what lifts it."""
    if reading.fault:
        return Verdict(UNHEALTHY, reading.fault, lasting=True)
    present = [process for process in reading.processes or () if not _is_ignored(process, limits)]
    if users := [process for process in present if process.computes and not process.draws]:
        remedy = "wait for its end, or add a program that only sits there to idle.ignore_processes"
        return Verdict(BUSY, f"used by {_listing(users)}; {remedy}")
    return (
        _by_memory(reading, present, limits)
        or (None if just_released else _by_load(reading, present, limits))
        or _by_health(reading, limits)
        or Verdict(FREE)
    )


def users_of(reading: Reading, limits: Thresholds) -> set[int]:
    """The uids of the programs that compute on a device."""
    uids = set()
    for process in reading.processes or ():
        if process.computes and not process.draws and not _is_ignored(process, limits):
            with suppress(OSError):
                uids.add(os.stat(f"/proc/{process.pid}").st_uid)
    return uids


def nobodys_memory(reading: Reading, limits: Thresholds) -> tuple[int, str]:
    """How much memory may be in use by no listed process, and the setting that says so."""
    if reading.background in (WINDOWS, KERNEL):
        return max(limits.max_system_memory, limits.max_memory), "max_system_memory"
    if reading.background == DESKTOP:
        drawn = sum(process.memory_bytes or 0 for process in reading.processes or () if not process.computes)
        return max(limits.max_display_memory - drawn, limits.max_memory), "max_display_memory"
    return limits.max_memory + _RESERVED_AT_MOST * (reading.background == DRIVER), "max_memory"


def _by_memory(reading: Reading, drawing: list[DeviceProcess], limits: Thresholds) -> Verdict | None:
    if (drawn := sum(process.memory_bytes or 0 for process in drawing)) > limits.max_display_memory:
        return Verdict(
            BUSY,
            f"used by {_listing(drawing)}; programs that draw hold {format_size(drawn)}, "
            "so close some or raise idle.max_display_memory",
            lasting=not any(process.computes for process in drawing),
        )
    listed = sum(process.memory_bytes or 0 for process in reading.processes or ())
    unlisted, (allowed, setting) = (reading.memory_used or 0) - listed, nobodys_memory(reading, limits)
    if unlisted > allowed:
        return Verdict(
            BUSY,
            f"{format_size(unlisted)} of memory is in use by a process that is not listed; "
            f"if that is nobody's work, raise idle.{setting}",
        )
    return None


def _by_load(reading: Reading, drawing: list[DeviceProcess], limits: Thresholds) -> Verdict | None:
    load = reading.utilization or 0
    # After a program is killed in mid-kernel, some cards show full load until the next one starts.
    if (
        not reading.processes
        and reading.memory_used is not None
        and reading.memory_used < reading.context_bytes
    ):
        return None
    explained = reading.processes or reading.background in (DESKTOP, WINDOWS)
    if 100 * load <= max(limits.max_utilization, limits.max_display_utilization if explained else 0):
        return None
    source = _listing(drawing or reading.processes) if reading.processes else "a process that is not listed"
    setting = "max_display_utilization" if explained else "max_utilization"
    return Verdict(
        BUSY, f"utilisation is {load:.0%}, from {source}; if that is nobody's work, raise idle.{setting}"
    )


def _by_health(reading: Reading, limits: Thresholds) -> Verdict | None:
    if (reading.temperature or 0) > limits.max_temperature:
        heat = f"{reading.temperature:g} C, over {limits.max_temperature:g} C"
        return Verdict(UNHEALTHY, f"too hot: {heat}; let it cool, or raise idle.max_temperature")
    if reading.throttle:
        return Verdict(UNHEALTHY, f"throttled by {reading.throttle}; check its cooling and its power supply")
    if reading.mode == "prohibited":
        reason = "its compute mode is prohibited; `nvidia-smi -c DEFAULT` allows programs"
        return Verdict(UNHEALTHY, reason, lasting=True)
    return None


def _listing(processes: list[DeviceProcess]) -> str:
    largest = sorted(processes, key=lambda process: -(process.memory_bytes or 0))[:3]
    more = f" and {len(processes) - 3} more" if len(processes) > 3 else ""
    return ", ".join(map(describe_process, largest)) + more


def describe_process(process: DeviceProcess) -> str:
    """Its owner and its program's name, but not its arguments, which may be private."""
    memory = "" if process.memory_bytes is None else f", {format_size(process.memory_bytes)}"
    try:
        owner = user_name(os.stat(f"/proc/{process.pid}").st_uid)
    except OSError:
        return f"a process that is not visible here (pid {process.pid}{memory})"
    return f"{owner}'s {_program(process.pid)} (pid {process.pid}{memory})"


def _is_ignored(process: DeviceProcess, limits: Thresholds) -> bool:
    # The kernel keeps 15 characters of a name.
    return _program(process.pid) in [name[:15] for name in limits.ignore_processes]


def _program(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/comm", errors="replace") as file:
            return file.read().strip()
    except OSError:
        return "process"
