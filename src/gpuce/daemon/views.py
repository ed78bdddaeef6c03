"""A job as the JSON that every front end shows."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from gpuce.daemon.use import use_view
from gpuce.home import Home
from gpuce.model.attempt import Receipt
from gpuce.model.job import RESOURCES, Job
from gpuce.targets.orders import command_of, folder_of, log_paths


def timestamp(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def job_view(job: Job, home: Home, receipts: Sequence[Receipt]) -> dict[str, Any]:
    submission, spec = job.submission, job.spec
    # A job that waits for another attempt shows no trace of the last one, except in its usage.
    last: Receipt = receipts[-1] if receipts and (job.open or job.ended_at) else {}
    stdout, stderr = log_paths(job, home)
    on_terminal = spec.foreground and spec.target == "local"
    warnings = [*submission.warnings, *(warning for one in receipts for warning in one.get("warnings", []))]
    return {
        "id": job.id,
        "name": job.name,
        "user": submission.owner.user,
        "target": spec.target,
        "native_id": job.native_id,
        "state": job.state,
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
        "params": job.params,
        "priority": spec.priority,
        "attempts": job.attempts,
        "node": last.get("node"),
        "queue": spec.queue,
        "vo": submission.owner.vo,
        "request": {name: getattr(spec, name) for name in RESOURCES},
        "gpus": [
            {key: gpu.get(key) for key in ("index", "uuid", "model")} for gpu in last.get("devices", [])
        ],
        "submitted_at": timestamp(submission.submitted_at),
        "started_at": timestamp(last.get("started_at")),
        "ended_at": timestamp(job.ended_at),
        "usage": use_view(job, receipts),
    }
