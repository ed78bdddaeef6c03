"""How jobs stand, from `squeue` and `sacct`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuce.targets.batch import (
    Shell,
    Status,
)
from gpuce.targets.batch.replies import moment
from gpuce.targets.slurm.settings import SlurmSettings
from gpuce.targets.slurm.tables import columns, numbers, plain, rows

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
# squeue's fields, by the names that `_status` uses. The reason is last, since it may hold any character.
_LISTED = {
    "job": "JobArrayID",
    "state": "State",
    "node": "NodeList",
    "start": "StartTime",
    "end": "EndTime",
    "wait_status": "exit_code",
    "tres": "tres-alloc",
    "per_job": "tres-per-job",
    "per_node": "tres-per-node",
    "per_task": "tres-per-task",
    "per_socket": "tres-per-socket",
    "nodes": "NumNodes",
    "tasks": "NumTasks",
    "sockets": "Sockets",
    "reason": "Reason",
}
_ACCOUNTED = {
    "job": "JobID",
    "state": "State",
    "node": "NodeList",
    "start": "Start",
    "end": "End",
    "exit": "ExitCode",
    "tres": "AllocTRES",
}


def find(shell: Shell, name: str, size: int) -> list[str] | None:
    fields = "ArrayJobID", "State", "NodeList"
    listing = plain(shell)(
        "squeue",
        "--noheader",
        "--all",
        "--states=all",
        f"--user={shell.user.uid}",
        f"--name={name}",
        columns(fields),
    )
    # A request that Slurm refuses may still use up an id, and show as a job that failed on no node.
    found = [job for job, state, node in rows(listing, len(fields)) if state != "FAILED" or node]
    return task_ids(found[0], size) if found else None


def find_ended(shell: Shell, name: str, size: int) -> list[str] | None:
    wanted = f"--user={shell.user.uid}", f"--name={name}", "--starttime=now-30days"
    ran = [row["job"] for row in _accounted(shell, *wanted) if _node(row)]
    return task_ids(ran[0].partition("_")[0], size) if ran else None


def status(shell: Shell, ids: Sequence[str], settings: SlurmSettings) -> dict[str, Status]:
    command = ["squeue", "--noheader", "--all", "--array", "--states=all", f"--user={shell.user.uid}"]
    listing = plain(shell)(*command, columns(list(_LISTED.values())))
    wanted = set(ids)
    jobs = (dict(zip(_LISTED, row, strict=True)) for row in rows(listing, len(_LISTED)))
    return {row["job"]: _status(row, settings.gres) for row in jobs if row["job"] in wanted}


def history(shell: Shell, ids: Sequence[str], settings: SlurmSettings) -> dict[str, Status]:
    jobs = ",".join(sorted({native_id.partition("_")[0] for native_id in ids})[:2000])
    statuses = {
        job: _status(row, settings.gres)
        for row in _accounted(shell, f"--jobs={jobs}")
        for job in _expand(row["job"])
    }
    # The database may go on calling a job running that the controller has lost.
    return {job: status for job, status in statuses.items() if status.state == "ended"}


def _accounted(shell: Shell, *wanted: str) -> Iterator[dict[str, str]]:
    command = [
        "sacct",
        "--allocations",
        "--noheader",
        "--parsable2",
        f"--format={','.join(_ACCOUNTED.values())}",
    ]
    for row in rows(plain(shell)(*command, *wanted), len(_ACCOUNTED)):
        yield dict(zip(_ACCOUNTED, row, strict=True))


def _status(row: Mapping[str, str], gres: str) -> Status:
    word, node, reason = row["state"].split()[0], _node(row), row.get("reason", "")
    state: Any = "held" if word == "PENDING" and "held" in reason.lower() else _LIVE.get(word, "unknown")
    ended = word in _ENDED
    # The start of a job that waits is a forecast, and that of one cancelled meanwhile is its end.
    ran = node is not None and (ended or state in ("running", "suspended"))
    exit_code, signal = _exit(row) if ended and ran else (None, None)
    gpus, model = _gpus(row, gres)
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
    )


def _node(row: Mapping[str, str]) -> str | None:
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


def _gpus(row: Mapping[str, str], gres: str) -> tuple[int | None, str | None]:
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
        if counts := _counts(row.get(field, ""), gres):
            typed = {name: count for name, count in counts.items() if name}
            # `tres` has the total beside the count of each model, whereas a request's parts add up.
            total = max(counts.get("", 0), sum(typed.values())) if field == "tres" else sum(counts.values())
            if most is None or total * factor > most:
                most, model = total * factor, None
            if total * factor == most:
                model = model or next((name for name, count in typed.items() if count == total), None)
    return most, model


def _counts(text: str, gres: str) -> dict[str, int]:
    """By model, from `gres:gpu:a100:2`, `gres/gpu:2`, `gpu`, or `cpu=1,gres/gpu=2,gres/gpu:a100=2`."""
    entry = rf"(?:^|,)(?:gres[:/])?{re.escape(gres)}(?::([^:,=]+))??(?:[:=](\d+))?(?=,|$)"
    counts: dict[str, int] = {}
    for model, count in re.findall(entry, text):
        counts[model] = counts.get(model, 0) + int(count or 1)
    return counts


def task_ids(job: str, size: int) -> list[str]:
    return [job] if size == 1 else [f"{job}_{task}" for task in range(1, size + 1)]


def _expand(listed: str) -> list[str]:
    """sacct has one row, such as `28_[2-3%2]`, for the tasks that never started."""
    match = re.fullmatch(r"(\d+)_\[([\d,-]+)(%\d+)?\]", listed)
    return [f"{match[1]}_{task}" for task in numbers(match[2])] if match else [listed]
