"""From the objects that Kubernetes lists to jobs' states and an inventory. Pure."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from gpuce.model.attempt import Receipt
from gpuce.model.results import UnusableResult
from gpuce.targets.batch import Card, Node, Status, Unreadable
from gpuce.targets.direct import answer_in
from gpuce.targets.kubernetes.kubectl import Object
from gpuce.targets.kubernetes.manifest import CONTAINER, KubernetesSettings

NO_POD = Status("waiting", "its Job has no pod yet")
SUSPENDED = Status("held", "its Job is suspended")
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
# With one of these reasons a container's message is its program's, of which the kubelet keeps the last 4 KiB.
_RAN, _MESSAGE_BYTES = ("Completed", "Error", "OOMKilled"), 4096
_FACTORS: dict[str, float] = {
    "": 1,
    "m": 1e-3,
    **{unit: 1000**power for power, unit in enumerate("kMGTPE", 1)},
    **{f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)},
}


def pods_by_job(objects: Sequence[Object]) -> dict[str, Object]:
    """The newest pod of each Job. One that was held and released may have had another.

    A Job's labels prove nothing, since a pod that is made from a copy has them too.
    """
    pods = [one for one in objects if one["kind"] == "Pod"]
    pods.sort(key=lambda pod: (pod["metadata"]["creationTimestamp"], not _deleted(pod)))
    return {pod["metadata"].get("generateName", "").removesuffix("-"): pod for pod in pods}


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
    if done := condition(job, "Complete"):
        return completed(moment(done.get("lastTransitionTime")))
    if failure := condition(job, "Failed"):
        return failed(failure, moment(failure.get("lastTransitionTime")))
    if any(status.get(key) for key in ("failed", "succeeded", "uncountedTerminatedPods")):
        return Status("unknown")  # Its pod has ended, and the verdict is about to follow.
    return SUSPENDED if job["spec"].get("suspend") else NO_POD


def completed(ended_at: float | None) -> Status:
    return Status("ended", "Completed", exit_code=0, ended_at=ended_at)


def failed(verdict: Object, ended_at: float | None) -> Status:
    """From the reason and the message of a Job's condition, or of the event that repeats them."""
    ended, message = Status("ended", _words(verdict), ended_at=ended_at), verdict.get("message", "")
    match = re.search(r"failed with exit code (\d+)", message)
    code = int(match[1]) if match else None
    if "DisruptionTarget" in message:
        return replace(ended, reason="its pod was evicted", cause="preempted")
    if verdict.get("reason") in _CAUSES:
        return replace(ended, cause=_CAUSES[verdict["reason"]])
    if code in (None, 128 + 9, 128 + 15):
        return replace(ended, reason=_POD_DELETED, cause="cancelled", exit_code=code)
    return replace(ended, exit_code=code)


def _of_pod(pod: Object) -> Status:
    status, node = pod["status"], pod["spec"].get("nodeName")
    states = (one["state"] for one in status.get("containerStatuses", ()) if one["name"] == CONTAINER)
    state: Object = next(states, {})
    exited = state.get("terminated", {})
    started_at = moment((exited or state.get("running", {})).get("startedAt"))
    # A container that the cluster has added may run on, or fail, long after the program has ended.
    has_sidecar = len(pod["spec"]["containers"]) > 1
    if exited and has_sidecar:
        return _beside_sidecar(pod, exited)
    if status["phase"] == "Pending" and not (started_at and has_sidecar):
        reason = _words(state.get("waiting") or condition(pod, "PodScheduled", "False"))
        return Status("waiting", reason or "its pod is starting", node=node)
    if status["phase"] in ("Pending", "Running"):
        return Status("running", node=node, started_at=started_at)
    if status["phase"] not in ("Succeeded", "Failed"):
        return Status("unknown", node=node)
    ended = _ending(pod, exited)
    # A pod that finished first may still be marked for a disruption, or be cleared away.
    if status["phase"] == "Succeeded" and _finished_untroubled(pod, ended.ended_at):
        return ended
    return _with_cause(ended, pod, exited)


def _beside_sidecar(pod: Object, exited: Object) -> Status:
    """Until its last container ends, the pod does not say that its deadline has passed."""
    ended, seconds = _ending(pod, exited), pod["spec"].get("activeDeadlineSeconds")
    began = moment(pod["status"].get("startTime"))
    if seconds and began and (ended.ended_at or 0) >= began + seconds:
        return replace(ended, reason="DeadlineExceeded", cause="timeout")
    if _finished_untroubled(pod, ended.ended_at):
        return replace(ended, cause=_CAUSES.get(exited.get("reason", "")))
    return _with_cause(ended, pod, exited)


def _ending(pod: Object, exited: Object) -> Status:
    return Status(
        "ended",
        _words(exited) or _words(pod["status"]),
        node=pod["spec"].get("nodeName"),
        exit_code=exited.get("exitCode"),
        started_at=moment(exited.get("startedAt")),
        ended_at=moment(exited.get("finishedAt")),
        answer=_answer(exited),
    )


def _answer(exited: Object) -> Receipt | None:
    if exited.get("reason") not in _RAN or not exited.get("message"):
        return None
    answer = answer_in(written := exited["message"].encode(errors="replace"))
    if "result" not in answer and len(written) >= _MESSAGE_BYTES:
        return {"warnings": [str(UnusableResult("is larger than the 4 KiB that Kubernetes keeps"))]}
    return answer


def _with_cause(ended: Status, pod: Object, exited: Object) -> Status:
    for source in pod["status"], condition(pod, "DisruptionTarget"), exited:
        if cause := _CAUSES.get(source.get("reason", "")):
            return replace(ended, reason=_words(source), cause=cause)
    if _deleted(pod) and not _finished_untroubled(pod, ended.ended_at):
        return replace(ended, reason=_POD_DELETED, cause="cancelled")
    return ended if exited else replace(ended, cause="not_started")


def _finished_untroubled(pod: Object, ended_at: float | None) -> bool:
    """Whether its program had ended before anyone set out to remove it."""
    metadata = pod["metadata"]
    troubles = [moment(condition(pod, "DisruptionTarget").get("lastTransitionTime"))]
    if deleted_at := moment(metadata.get("deletionTimestamp")):
        troubles.append(deleted_at - metadata.get("deletionGracePeriodSeconds", 0))
    return ended_at is not None and all(ended_at < trouble for trouble in troubles if trouble)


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
    card = Card(
        model=labels.get(settings.model_label),
        memory_bytes=_memory(labels, settings),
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
        down=cordoned if condition(node, "Ready") else "its node is not ready",
    )


def _memory(labels: dict[str, str], settings: KubernetesSettings) -> int | None:
    """A MIG slice has a label of its own, and its size in its name. The usual label is the whole card's."""
    mig = re.search(r"/mig-.*?(\d+)gb", settings.resource)
    mebibytes = labels.get(f"{settings.resource}.memory" if mig else settings.memory_label, "")
    if mebibytes.isdecimal():
        return int(mebibytes) << 20
    return int(mig[1]) << 30 if mig else None


def quantity(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d*)?(?:[eE][+-]?\d+)?)([A-Za-z]*)", text)
    if not match or match[2] not in _FACTORS:
        raise Unreadable(f"kubectl printed an unexpected quantity: {text!r}")
    return float(match[1]) * _FACTORS[match[2]]


def condition(of: Object, kind: str, value: str = "True") -> Object:
    conditions = of.get("status", {}).get("conditions", ())
    return next((one for one in conditions if (one["type"], one["status"]) == (kind, value)), {})


def _deleted(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def _words(source: Object) -> str:
    is_result = "exitCode" in source and source.get("reason") in _RAN
    keys = ["reason"] if is_result else ["reason", "message"]
    return ": ".join(source[key].strip() for key in keys if source.get(key))


def moment(stamp: Any) -> float | None:
    """A container that never ran is said to have started in 1970."""
    return (datetime.fromisoformat(stamp).timestamp() or None) if stamp else None
