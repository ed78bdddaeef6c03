"""What the Python API returns: the daemon's JSON as objects. The fields have the JSON's names."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, cast

from gpuce.api.types import (
    Advice,
    AssignedGpu,
    AttemptView,
    DeviceUsageView,
    DeviceView,
    EventView,
    GitState,
    JobExplanation,
    JobView,
    Resources,
    UsageView,
)
from gpuce.system.localtext import from_daemon


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The totals are over all of a job's attempts. None is unknown."""

    gpu_seconds: float | None
    cpu_seconds: float | None
    mean_utilization: float | None
    peak_utilization: float | None
    peak_memory_bytes: int | None
    host_memory_bytes: int | None
    energy_joules: float | None
    idle_seconds: float | None
    devices: list[DeviceUsageView]
    hints: list[str]
    unknown: dict[str, str]


class JobEvent(NamedTuple):
    at: datetime
    event: str


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job as it stood when it was fetched. The fields are named as in `gpuce show --json`."""

    id: int
    name: str
    user: str
    vo: str | None
    target: str
    queue: str | None
    host: str | None
    native_id: str | None
    state: str
    reason: str | None
    reason_code: str | None
    stale: bool
    exit_code: int | None
    signal: int | None
    warnings: list[str]
    command: list[str]
    image: str | None
    cwd: str | None
    stdout_path: str | None
    stderr_path: str | None
    sweep: int | None
    params: dict[str, str]
    priority: int
    attempts: int
    node: str | None
    request: Resources
    gpus: list[AssignedGpu]
    submitted_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    usage: Usage
    result: dict[str, Any] | None
    git: GitState | None
    snapshot: str | None
    port: int | None
    log_tail: str | None = field(default=None, compare=False)
    # Only `Client.job` and `Client.why` fetch these.
    events: list[JobEvent] | None = field(default=None, compare=False)
    attempt_history: list[AttemptView] | None = field(default=None, compare=False)
    options: dict[str, Any] | None = field(default=None, compare=False)
    sandbox: bool | None = field(default=None, compare=False)
    folder_on_host: str | None = field(default=None, compare=False)
    # And only `why` these.
    details: list[str] | None = field(default=None, compare=False)
    advice: Advice | None = field(default=None, compare=False)

    @property
    def done(self) -> bool:
        return self.ended_at is not None


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A row of `gpuce gpus`."""

    index: int | None
    uuid: str | None
    vendor: str | None
    model: str | None
    memory_bytes: int | None
    state: str
    reason: str | None
    node: str
    target: str
    jobs: list[int]


class Logs(NamedTuple):
    stdout: str
    stderr: str


def job_from(view: JobView, events: list[EventView] | None = None, details: list[str] | None = None) -> Job:
    more = cast(JobExplanation, view)
    return Job(
        id=view["id"],
        name=view["name"],
        user=view["user"],
        vo=view["vo"],
        target=view["target"],
        queue=view["queue"],
        host=view.get("host"),
        native_id=view["native_id"],
        state=view["state"],
        reason=view["reason"],
        reason_code=view["reason_code"],
        stale=view["stale"],
        exit_code=view["exit_code"],
        signal=view["signal"],
        warnings=view["warnings"],
        command=view["command"],
        image=view["image"],
        cwd=view["cwd"] and from_daemon(view["cwd"]),
        stdout_path=view["stdout_path"] and from_daemon(view["stdout_path"]),
        stderr_path=view["stderr_path"] and from_daemon(view["stderr_path"]),
        sweep=view["sweep"],
        params=view["params"],
        priority=view["priority"],
        attempts=view["attempts"],
        node=view["node"],
        request=view["request"],
        gpus=view["gpus"],
        submitted_at=datetime.fromisoformat(view["submitted_at"]),
        started_at=datetime.fromisoformat(view["started_at"]) if view["started_at"] else None,
        ended_at=datetime.fromisoformat(view["ended_at"]) if view["ended_at"] else None,
        usage=_usage_from(view["usage"]),
        result=view.get("result"),
        git=view.get("git"),
        snapshot=view.get("snapshot"),
        port=view.get("port"),
        events=None
        if events is None
        else [JobEvent(datetime.fromisoformat(one["at"]), one["event"]) for one in events],
        details=details,
        log_tail=view.get("log_tail"),
        attempt_history=more.get("attempt_history"),
        options=more.get("options"),
        sandbox=more.get("sandbox"),
        folder_on_host=more.get("folder_on_host"),
        advice=more.get("advice"),
    )


def gpu_from(view: DeviceView) -> Gpu:
    return Gpu(
        index=view["index"],
        uuid=view["uuid"],
        vendor=view["vendor"],
        model=view["model"],
        memory_bytes=view["memory_bytes"],
        state=view["state"],
        reason=view["reason"],
        node=view["node"],
        target=view["target"],
        jobs=view["jobs"],
    )


def _usage_from(view: UsageView) -> Usage:
    return Usage(
        gpu_seconds=view["gpu_seconds"],
        cpu_seconds=view["cpu_seconds"],
        mean_utilization=view["mean_utilization"],
        peak_utilization=view["peak_utilization"],
        peak_memory_bytes=view["peak_memory_bytes"],
        host_memory_bytes=view["host_memory_bytes"],
        energy_joules=view["energy_joules"],
        idle_seconds=view["idle_seconds"],
        devices=view["devices"],
        hints=view["hints"],
        unknown=view["unknown"],
    )
