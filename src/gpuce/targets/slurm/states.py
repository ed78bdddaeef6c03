"""What a job's row in `squeue` or `sacct` means. Pure."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from gpuce.shepherd.timelimit import seconds_in
from gpuce.targets.batch import Status
from gpuce.targets.batch.replies import moment
from gpuce.targets.slurm import gres

_LIVE = {
    **dict.fromkeys(["PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "RESV_DEL_HOLD"], "waiting"),
    **dict.fromkeys(["RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "RESIZING"], "running"),
    **dict.fromkeys(["SUSPENDED", "STOPPED"], "suspended"),
    **dict.fromkeys(["REQUEUE_HOLD", "SPECIAL_EXIT"], "held"),
}
_ENDED = {
    **dict.fromkeys(["COMPLETED", "FAILED"]),
    **dict.fromkeys(["TIMEOUT", "DEADLINE"], "timeout"),
    **dict.fromkeys(["NODE_FAIL", "BOOT_FAIL"], "node_failure"),
    **dict.fromkeys(["CANCELLED", "REVOKED"], "cancelled"),
    "OUT_OF_MEMORY": "oom",
    "PREEMPTED": "preempted",
}


def status_of(row: Mapping[str, str], resource: str) -> Status:
    word, node, reason = row["state"].split()[0], node_of(row), row.get("reason", "")
    state: Any = "held" if word == "PENDING" and "held" in reason.lower() else _LIVE.get(word, "unknown")
    ended = word in _ENDED
    # The start of a job that waits is a forecast, and that of one cancelled meanwhile is its end.
    ran = node is not None and (ended or state in ("running", "suspended"))
    exit_code, signal = _exit(row) if ended and ran else (None, None)
    gpus, model = _gpus(row, resource)
    cpus = re.search(r"\bcpu=(\d+)", row["tres"])
    return Status(
        "ended" if ended else state,
        word if ended else None if reason in ("None", "") else reason,
        _ENDED.get(word),
        node,
        exit_code=exit_code,
        signal=signal,
        started_at=moment(row["start"]) if ran else None,
        ended_at=moment(row["end"]) if ran and ended else None,
        gpus=gpus,
        cpus=int(cpus[1]) if cpus else None,
        gpu_model=model,
        # A script may rename its job, but nobody can change its command.
        label=" ".join(row.get(field, "") for field in ("name", "command", "folder")),
        time_limit=seconds_in(row.get("limit", "")),
    )


def node_of(row: Mapping[str, str]) -> str | None:
    return None if row["node"] in ("", "None assigned") else row["node"]


def _exit(row: Mapping[str, str]) -> tuple[int | None, int | None]:
    """The script's exit code or signal. sacct writes `CODE:SIGNAL`, and squeue the number that `wait` gave."""
    code, colon, signal = row.get("exit", row.get("wait_status", "")).partition(":")
    if not code.isdecimal():
        return None, None
    exit_code, number = (int(code), int(signal)) if colon else (int(code) >> 8 & 255, int(code) & 127)
    if number:
        return None, number
    # Slurm may fail a job whose script did not, as for its prolog.
    return exit_code or int(row["state"] == "FAILED"), None


def _gpus(row: Mapping[str, str], resource: str) -> tuple[int | None, str | None]:
    """How many on all nodes, and their model. Not every site has them in `tres`, so the request counts too."""

    def times(name: str) -> int:
        # A job that waits may have a range, or `*` for any.
        return int(match[0]) if (match := re.match(r"\d+", row.get(name, ""))) else 1

    factors = {
        "tres": 1,
        "per_job": 1,
        "per_node": times("nodes"),
        "per_task": times("tasks"),
        "per_socket": times("nodes") * times("sockets"),
    }
    most, model = None, None
    for field, factor in factors.items():
        if counts := gres.counts(row.get(field, ""), resource):
            typed = {name: count for name, count in counts.items() if name}
            # `tres` has the total beside the count of each model, whereas a request's parts add up.
            total = max(counts.get("", 0), sum(typed.values())) if field == "tres" else sum(counts.values())
            if most is None or total * factor > most:
                most, model = total * factor, None
            if total * factor == most:
                model = model or next((name for name, count in typed.items() if count == total), None)
    return most, model
