"""Jobs that Kueue queues. It keeps each one suspended until its Workload has quota, and would undo a change to that."""

from __future__ import annotations

from gpuce.targets.batch import CommandFailed, Shell, Status
from gpuce.targets.kubernetes.kubectl import Object, Place
from gpuce.targets.kubernetes.listings import condition

WORKLOADS = "workloads.kueue.x-k8s.io"
_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def workloads(shell: Shell, place: Place) -> dict[str, Object]:
    """By their Jobs' names. There are none where Kueue is not installed, or does not show them."""
    try:
        listed = place.get_if_allowed(shell, WORKLOADS) or []
    except CommandFailed as error:
        if "doesn't have a resource type" not in str(error):
            raise
        return {}
    return {owner["name"]: one for one in listed for owner in one["metadata"].get("ownerReferences", ())}


def queue_of(job: Object) -> str | None:
    name: str | None = job["metadata"].get("labels", {}).get(_QUEUE_LABEL)
    return name


def status(job: Object, workload: Object | None) -> Status | None:
    """Of a suspended Job, or None if Kueue is not what suspends it."""
    if workload is None:
        queue = queue_of(job)
        return Status("waiting", f"it waits for quota in Kueue's queue {queue}") if queue else None
    if workload["spec"].get("active") is False:
        return Status("held", "its Workload in Kueue is deactivated")
    if condition(workload, "QuotaReserved"):
        return Status("waiting", "it has quota in Kueue, and waits to be admitted")
    said = condition(workload, "QuotaReserved", "False").get("message")
    return Status("waiting", "it waits for quota in Kueue" + (f": {said}" if said else ""))
