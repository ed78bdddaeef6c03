"""A job as the JSON that every front end shows."""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import cast

from gpuce.api.types import AssignedGpu, AttemptView, JobView, PlannedJob, Resources
from gpuce.daemon.usageview import usage_view
from gpuce.home import Home
from gpuce.model.attempt import Receipt
from gpuce.model.job import StoredJob
from gpuce.model.payloads import labels_among
from gpuce.queue.life import outcome
from gpuce.shepherd.files import LogStart
from gpuce.targets.described import options_of
from gpuce.targets.orders import command_of, folder_of, log_paths
from gpuce.targets.workspaces import workspace_of

_BYTES_OF_A_VIEW, _BYTES_OF_A_WORD = 1000, 16


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def job_view(job: StoredJob, home: Home, receipts: Sequence[Receipt], host: str | None = None) -> JobView:
    submission, spec = job.submission, job.spec
    # A job that waits for another attempt shows no trace of the last one, except in its usage.
    last: Receipt = receipts[-1] if receipts and (job.life is not None or job.ended_at) else {}
    stdout, stderr = log_paths(job, home)
    workspace = workspace_of(submission, home)
    started_at = last.get("started_at")
    on_terminal = spec.foreground and (spec.target == "local" or last.get("terminal", False))
    warnings = [*submission.warnings, *(warning for one in receipts for warning in one.get("warnings", []))]
    warnings += job.life.warnings if job.life else job.warnings
    return {
        "id": job.id,
        "name": job.name,
        "user": submission.owner.user,
        "target": spec.target,
        "host": host,
        "native_id": job.native_id,
        "state": job.state.value,
        "reason": "being cancelled" if job.cancelling else job.reason,
        "reason_code": job.reason_code,
        "stale": job.stale,
        "exit_code": last.get("exit_code"),
        "signal": last.get("signal"),
        "warnings": list(dict.fromkeys(warnings)),
        "command": command_of(job),
        "image": spec.image,
        "cwd": folder_of(job, home),
        "stdout_path": None if on_terminal and not spec.stdout else stdout,
        "stderr_path": None if on_terminal and not spec.stderr else stderr,
        "sweep": submission.id if submission.sweep else None,
        "params": labels_among(job.params),
        "priority": spec.priority,
        "attempts": job.attempts,
        "node": last.get("node"),
        "port": last.get("port"),
        "queue": spec.queue,
        "vo": submission.owner.vo,
        "request": cast(Resources, {name: getattr(spec, name) for name in Resources.__annotations__}),
        "gpus": _gpus(last),
        "submitted_at": timestamp(submission.submitted_at),
        "started_at": None if started_at is None else timestamp(started_at),
        "ended_at": None if job.ended_at is None else timestamp(job.ended_at),
        "usage": usage_view(job, receipts),
        "result": last.get("result"),
        "git": submission.git and {"commit": submission.git[0], "dirty": submission.git[1]},
        "snapshot": workspace and workspace.copy,
        "log_tail": None,
    }


def attempt_view(job: StoredJob, number: int, receipt: Receipt, start: LogStart | None) -> AttemptView:
    started_at, ended_at = receipt.get("started_at"), receipt.get("ended_at")
    ending = outcome(receipt, None)
    state, code, reason = ending.state, ending.code, ending.reason
    if number == job.attempts and (job.life is not None or job.ended_at == ended_at):
        state, code, reason = job.state, job.reason_code, job.reason
    return {
        "number": number,
        "state": state.value,
        "reason": reason,
        "reason_code": code,
        "started_at": None if started_at is None else timestamp(started_at),
        "ended_at": None if ended_at is None else timestamp(ended_at),
        "node": receipt.get("node"),
        "gpus": _gpus(receipt),
        "stdout_offset": None if start is None else start.stdout,
        "stderr_offset": None if start is None else start.stderr,
    }


def _gpus(receipt: Receipt) -> list[AssignedGpu]:
    gpus: list[AssignedGpu] = []
    for gpu in receipt.get("devices", []):
        gpus.append({"index": gpu.get("index"), "uuid": gpu.get("uuid"), "model": gpu.get("model")})
        if "node" in gpu:
            gpus[-1]["node"] = gpu["node"]
    return gpus


def size_of(view: JobView) -> int:
    """Roughly the bytes of its JSON, and a few more for each word, which takes time to make."""
    texts = view["name"], view["cwd"], view["stdout_path"], view["stderr_path"], view["reason"]
    words = [
        *view["command"],
        *view["warnings"],
        *view["params"],
        *view["params"].values(),
        *filter(None, texts),
        *([json.dumps(view["result"])] if view["result"] else []),
    ]
    return (
        _BYTES_OF_A_VIEW * (1 + len(view["gpus"]) // 2) + sum(map(len, words)) + _BYTES_OF_A_WORD * len(words)
    )


def planned_view(job: StoredJob, home: Home) -> PlannedJob:
    return {**job_view(job, home, []), "id": None, "options": options_of(job.submission)}
