"""From the objects that Kubernetes lists to jobs' states and an inventory. Pure."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from gpuce.targets.batch import Card, Node, Status, Unreadable
from gpuce.targets.kubernetes.kubectl import Object
from gpuce.targets.kubernetes.manifest import CONTAINER, KubernetesSettings

NO_POD = Status("waiting", "its Job has no pod yet")
_POD_DELETED = "its pod was deleted"
# By the reason that a pod, its container or its disruption gives.
_CAUSES = {
    "DeadlineExceeded": "timeout",
    "OOMKilled": "oom",
    **dict.fromkeys(["StartError", "ContainerCannotRun", "UnexpectedAdmissionError"], "not_started"),
    **dict.fromkeys(["DeletionByTaintManager", "DeletionByPodGC", "NodeLost"], "node_failure"),
    **dict.fromkeys(["NodeShutdown", "Terminated", "ContainerStatusUnknown"], "node_failure"),
    **dict.fromkeys(["PreemptionByScheduler", "EvictionByEvictionAPI", "TerminationByKubelet"], "preempted"),
    **dict.fromkeys(["Evicted", "Preempting"], "preempted"),
}
_FACTORS: dict[str, float] = {
    "": 1,
    "m": 1e-3,
    **{unit: 1000**power for power, unit in enumerate("kMGTPE", 1)},
    **{f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)},
}


def pods_by_job(objects: Sequence[Object]) -> dict[str, Object]:
    """The newest pod of each Job. One that was held and released may have had another."""
    pods = [one for one in objects if one["kind"] == "Pod"]
    pods.sort(key=lambda pod: (pod["metadata"]["creationTimestamp"], not _deleted(pod)))
    return {pod["metadata"]["labels"].get("job-name", ""): pod for pod in pods}


def statuses(objects: Sequence[Object]) -> dict[str, Status]:
    """By the Job's name. A pod that is being stopped may outlive its Job."""
    jobs = {one["metadata"]["name"]: one for one in objects if one["kind"] == "Job"}
    found = {name: _of_job(job) for name, job in jobs.items()}
    suspended = {name for name, job in jobs.items() if job["spec"].get("suspend")}
    for name, pod in pods_by_job(objects).items():
        status = _of_pod(pod)
        # A hold deletes the waiting pod, and that is no ending.
        if status.started_at or not (_deleted(pod) or name in suspended):
            found[name] = status
    for name in suspended:
        if found[name].cause == "cancelled":
            found[name] = replace(found[name], reason="its Job was suspended", cause="preempted")
    return found


def _of_job(job: Object) -> Status:
    """All that is known of a Job without its pod."""
    status = job.get("status", {})
    if done := _condition(job, "Complete"):
        return Status("ended", "Completed", exit_code=0, ended_at=_time(done.get("lastTransitionTime")))
    if failed := _condition(job, "Failed"):
        ended = Status("ended", _words(failed), ended_at=_time(failed.get("lastTransitionTime")))
        match = re.search(r"failed with exit code (\d+)", failed.get("message", ""))
        code = match and int(match[1])
        if "DisruptionTarget" in failed.get("message", ""):
            return replace(ended, reason="its pod was evicted", cause="preempted")
        if failed.get("reason") in _CAUSES:
            return replace(ended, cause=_CAUSES[failed["reason"]])
        if code in (None, 128 + 9, 128 + 15):
            return replace(ended, reason=_POD_DELETED, cause="cancelled", exit_code=code)
        return replace(ended, exit_code=code)
    if any(status.get(key) for key in ("failed", "succeeded", "uncountedTerminatedPods")):
        return Status("unknown")  # Its pod has ended, and the verdict is about to follow.
    return Status("held", "its Job is suspended") if job["spec"].get("suspend") else NO_POD


def _of_pod(pod: Object) -> Status:
    status, node = pod["status"], pod["spec"].get("nodeName")
    states = (one["state"] for one in status.get("containerStatuses", ()) if one["name"] == CONTAINER)
    state: Object = next(states, {})
    exited = state.get("terminated", {})
    started_at = _time((exited or state.get("running", {})).get("startedAt"))
    if status["phase"] == "Pending":
        reason = _words(state.get("waiting") or _condition(pod, "PodScheduled", "False"))
        return Status("waiting", reason or "its pod is starting", node=node)
    if status["phase"] == "Running":
        return Status("running", node=node, started_at=started_at)
    if status["phase"] not in ("Succeeded", "Failed"):
        return Status("unknown", node=node)
    ended = Status(
        "ended",
        _words(exited) or _words(status),
        node=node,
        exit_code=exited.get("exitCode"),
        started_at=started_at,
        ended_at=_time(exited.get("finishedAt")),
    )
    # A pod that finished first may still be marked for a disruption, or be cleared away.
    if not (status["phase"] == "Succeeded" and _finished_untroubled(pod, ended.ended_at)):
        for source in status, _condition(pod, "DisruptionTarget"), exited:
            if cause := _CAUSES.get(source.get("reason", "")):
                return replace(ended, reason=_words(source), cause=cause)
        if _deleted(pod) and not _finished_untroubled(pod, ended.ended_at):
            return replace(ended, reason=_POD_DELETED, cause="cancelled")
    return ended if exited else replace(ended, cause="not_started")


def _finished_untroubled(pod: Object, ended_at: float | None) -> bool:
    """Whether its program had ended before anyone set out to remove it."""
    metadata = pod["metadata"]
    troubles = [_time(_condition(pod, "DisruptionTarget").get("lastTransitionTime"))]
    if deleted_at := _time(metadata.get("deletionTimestamp")):
        troubles.append(deleted_at - metadata.get("deletionGracePeriodSeconds", 0))
    return ended_at is not None and all(ended_at < trouble for trouble in troubles if trouble)


def complaints(events: Sequence[Object]) -> dict[str, str]:
    """The latest event's message, by the name of the object that it is about."""
    ordered = sorted(events, key=lambda event: event.get("lastTimestamp") or "")
    return {event["involvedObject"]["name"]: event["message"] for event in ordered}


def nodes(listed: Sequence[Object], pods: Sequence[Object], settings: KubernetesSettings) -> list[Node]:
    """Kubernetes only counts GPUs, so the first of a node's stand for those in use."""
    in_use: Counter[str] = Counter()
    for pod in pods:
        if pod["status"]["phase"] not in ("Succeeded", "Failed"):
            for container in pod["spec"]["containers"]:
                limits = container.get("resources", {}).get("limits", {})
                in_use[pod["spec"].get("nodeName")] += int(quantity(limits.get(settings.resource, "0")))
    return [_node(node, in_use[node["metadata"]["name"]], settings) for node in listed]


def _node(node: Object, in_use: int, settings: KubernetesSettings) -> Node:
    labels, usable = node["metadata"].get("labels", {}), node["status"].get("allocatable", {})
    healthy = int(quantity(usable.get(settings.resource, "0")))
    fitted = max(healthy, int(quantity(node["status"].get("capacity", {}).get(settings.resource, "0"))))
    mebibytes = labels.get(settings.memory_label, "")
    card = Card(
        model=labels.get(settings.model_label),
        memory_bytes=int(mebibytes) << 20 if mebibytes.isdecimal() else None,
    )
    cards = [replace(card, state="allocated", reason="held by a pod")] * min(in_use, healthy)
    cards += [card] * (healthy - len(cards))
    cards += [replace(card, state="unhealthy", reason="its device plug-in withholds it")] * (fitted - healthy)
    cordoned = "its node is cordoned" if node["spec"].get("unschedulable") else None
    return Node(
        name=node["metadata"]["name"],
        cards=cards,
        cpus=int(quantity(usable["cpu"])) if "cpu" in usable else None,
        memory_bytes=int(quantity(usable["memory"])) if "memory" in usable else None,
        down=cordoned if _condition(node, "Ready") else "its node is not ready",
    )


def quantity(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d*)?(?:[eE][+-]?\d+)?)([A-Za-z]*)", text)
    if not match or match[2] not in _FACTORS:
        raise Unreadable(f"kubectl printed an unexpected quantity: {text!r}")
    return float(match[1]) * _FACTORS[match[2]]


def _condition(of: Object, kind: str, value: str = "True") -> Object:
    conditions = of.get("status", {}).get("conditions", ())
    return next((one for one in conditions if (one["type"], one["status"]) == (kind, value)), {})


def _deleted(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def _words(source: Object) -> str:
    return ": ".join(source[key].strip() for key in ("reason", "message") if source.get(key))


def _time(stamp: Any) -> float | None:
    """A container that never ran is said to have started in 1970."""
    return (datetime.fromisoformat(stamp).timestamp() or None) if stamp else None
