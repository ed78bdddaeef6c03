"""From a job to a task, and from a task's last update to a receipt. Pure."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping

from gpuce.model.attempt import Order, Receipt
from gpuce.model.job import StoredJob
from gpuce.shepherd import answers
from gpuce.targets.direct import own_variables, require_utf8
from gpuce.targets.mesos.api import Message

LIVE = frozenset({"TASK_STAGING", "TASK_STARTING", "TASK_RUNNING", "TASK_KILLING"})
# The task may yet come back.
OUT_OF_REACH = frozenset({"TASK_UNREACHABLE", "TASK_UNKNOWN", "TASK_LOST"})
# An agent's word on a program that has ended.
EXITED = frozenset({"TASK_FINISHED", "TASK_FAILED", "TASK_KILLED"})
FINAL = EXITED | {"TASK_ERROR", "TASK_DROPPED", "TASK_GONE", "TASK_GONE_BY_OPERATOR"}

_CAUSES = {
    "REASON_MAX_COMPLETION_TIME_REACHED": ("timeout", "Mesos ended it at its time limit"),
    "REASON_CONTAINER_LIMITATION_MEMORY": ("oom", "Mesos ended it for using too much memory"),
    "REASON_CONTAINER_PREEMPTED": ("preempted", "Mesos preempted it"),
    "REASON_AGENT_DRAINING": ("preempted", "its agent was drained"),
    "REASON_AGENT_RESTARTED": ("node_failure", "its agent was restarted"),
    "TASK_GONE_BY_OPERATOR": ("node_failure", "an operator declared its agent gone"),
    "TASK_KILLED": ("cancelled", "killed in Mesos, outside gpuce"),
    **dict.fromkeys(
        ["REASON_CONTAINER_LAUNCH_FAILED", "TASK_DROPPED"], ("not_started", "Mesos could not start it")
    ),
    "TASK_ERROR": ("refused", "Mesos refused the task"),
}
# Mesos's own limit gives no grace. It comes this much later, for when no daemon is there to stop the task.
_LIMIT_MARGIN = 5
# How `$GPUCE_RESULT` and `$GPUCE_DONE` begin, in the sandbox. A task starts there, unless its image names a folder.
ANSWERS = "gpuce"
_SANDBOX_IN_IMAGE = "/mnt/mesos/sandbox"


def task_id(job: StoredJob) -> str:
    return f"gpuce.{job.token}"


def task(job: StoredJob, order: Order, named: Mapping[str, str], user: str) -> Message:
    """All but the agent and the resources, which come from an offer."""
    spec = job.spec
    words = [*filter(None, [spec.entrypoint]), *order["command"]]
    require_utf8([*words, *named, *named.values()], "Mesos")
    stem = f"{_SANDBOX_IN_IMAGE if spec.image else '.'}/{ANSWERS}"
    variables = {**named, **own_variables(order, named), **answers.paths(stem)}
    made: Message = {
        "name": job.name.encode(errors="replace").decode(),
        "task_id": {"value": task_id(job)},
        "command": {
            "shell": False,
            **({"value": words[0], "arguments": words} if words else {}),
            "user": user,
            "environment": {"variables": [{"name": name, "value": text} for name, text in variables.items()]},
        },
        "kill_policy": {"grace_period": _duration(spec.grace)},
    }
    if spec.time:
        made["max_completion_time"] = _duration(spec.time + spec.grace + _LIMIT_MARGIN)
    if spec.image:
        # Only Mesos's own containerizer gives a container its GPUs.
        image = {"type": "DOCKER", "docker": {"name": spec.image}}
        made["container"] = {"type": "MESOS", "mesos": {"image": image}}
    return made


def ending(status: Message) -> Receipt:
    """An update has no field for the exit status, only the executor's sentence."""
    said = status.get("message", "")
    receipt: Receipt = {"ended_at": status.get("timestamp")}
    if match := re.search(r"exited with status (\d+)", said):
        receipt["exit_code"] = int(match[1])
    elif match := re.search(r"terminated with signal (.+?)( \(core dumped\))?$", said):
        names = {signal.strsignal(number): int(number) for number in signal.valid_signals()}
        receipt["signal"] = names.get(match[1])
    elif status["state"] == "TASK_FINISHED":
        receipt["exit_code"] = 0
    known = _CAUSES.get(status.get("reason", "")) or _CAUSES.get(status["state"])
    if not known and receipt.get("exit_code") is None and receipt.get("signal") is None:
        failed = status["state"] == "TASK_FAILED"
        known = ("failed", "it failed in Mesos") if failed else ("lost", "Mesos has lost it")
    if known:
        receipt["cause"], receipt["message"] = known[0], known[1] + (f" ({said})" if said else "")
    return receipt


def _duration(seconds: float) -> Message:
    return {"nanoseconds": round(seconds * 1e9)}
