"""The documents that pass between a daemon and a shepherd, as types only: they are plain JSON.

A shepherd of one release may report to the daemon of the next, so keys are only ever added.
"""

from __future__ import annotations

from typing import Any, TypedDict

from gpuce.model.variables import FileVariable


class Context(TypedDict, total=False):
    """What travels with a submission from its submitter. It holds secrets, so it is kept in a 0600 file."""

    environ: dict[str, str]
    # The variables that the job named, whose values may hold a sweep's parameters.
    named: dict[str, str]
    # Those of them that refer to variables which only the node knows.
    referring: list[FileVariable]
    umask: int
    nice: int
    affinity: list[int]
    limits: dict[str, list[int]]


class Order(TypedDict, total=False):
    """All that a shepherd needs to run one attempt."""

    job: int
    attempt: int
    token: str
    # The attempt's own files are this path with a suffix; see `shepherd.files`.
    files: str
    context: str
    # The job's `JobSpec`, less its default values.
    spec: dict[str, Any]
    params: dict[str, str]
    command: list[str]
    # The shell line that `command` runs, if it is from `--commands`.
    line: str
    cwd: str
    # None leaves the shepherd's own stream to the program.
    stdout: str | None
    stderr: str | None
    # The logs hold an earlier attempt's output, or are shared with other jobs.
    append: bool
    # The logs that other jobs of its sweep may write to, and that the first to start must empty.
    shared_logs: list[str]
    grace: float
    # The `Device`s that were claimed for it, each one's last `Reading`, and their `Grant`.
    devices: list[dict[str, Any]]
    readings: list[dict[str, Any]]
    grant: dict[str, Any]
    # The settings that apply on the node, by section.
    settings: dict[str, dict[str, Any]]
    # On a batch system, in place of the devices: how to learn on the node which ones are the job's.
    allocation: dict[str, Any]


class DeviceUse(TypedDict, total=False):
    """One device that an attempt held. A reading that is absent or None is unknown."""

    index: int | None
    uuid: str | None
    model: str | None
    vendor: str | None
    kind: str
    # The part of a shared card that the job reserved, from 0 to 1. Absent for a whole device.
    share: float
    # For how long its utilisation is known. The mean is over that time.
    measured_seconds: float
    mean_utilization: float | None
    peak_utilization: float | None
    peak_memory_bytes: int | None
    energy_joules: float | None
    # For how long it had been idle at the last reading.
    idle_seconds: float | None
    # The mean utilisation in per cent, for each `series_seconds` from the start.
    series: list[int | None]
    series_seconds: float
    # Why a reading is unknown, by its key.
    unknown: dict[str, str]


class Receipt(TypedDict, total=False):
    """What an attempt did and used. One without `ended_at` is progress, saved along the way."""

    node: str | None
    started_at: float | None
    ended_at: float | None
    # How long the devices were held, by a clock that does not jump.
    seconds: float | None
    exit_code: int | None
    signal: int | None
    # Why it ended, unless the program simply did. It becomes the job's `reason_code`.
    cause: str | None
    message: str | None
    devices: list[DeviceUse]
    cpu_seconds: float | None
    host_memory_bytes: int | None
    warnings: list[str]
