"""What a namespace's events say of Jobs. They outlast their objects, usually by an hour. Pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from gpuce.targets.batch import Status
from gpuce.targets.kubernetes.kubectl import Object
from gpuce.targets.kubernetes.listings import completed, failed, moment
from gpuce.targets.kubernetes.manifest import CONTAINER

_FAILURES = "PodFailurePolicy", "BackoffLimitExceeded", "DeadlineExceeded"
_DELETED = Status("ended", "its Job was deleted", "cancelled")
_UNTOLD = Status("ended", "its Job was removed, and no event says how it had ended")


def by_job(events: Sequence[Object]) -> dict[str, dict[str, Object]]:
    """For each Job, the latest event of each reason that is about it or about its program."""
    found: dict[str, dict[str, Object]] = defaultdict(dict)
    for event in sorted(events, key=lambda event: event.get("lastTimestamp") or ""):
        about, reason = event["involvedObject"], event.get("reason", "")
        if about.get("kind") == "Job":
            found[about["name"]][reason] = event
        elif about.get("fieldPath") == f"spec.containers{{{CONTAINER}}}":
            found[about["name"].rpartition("-")[0]][reason] = event
    return found


def of_podless(events: dict[str, Object], status: Status) -> Status:
    """Only an event says that a quota or a policy keeps the pod from being made."""
    return Status("waiting", events["FailedCreate"]["message"]) if "FailedCreate" in events else status


def of_removed(events: dict[str, Object]) -> Status:
    """A cluster may remove Jobs as they finish, so being gone does not mean that one was cancelled."""
    failure = next((events[reason] for reason in _FAILURES if reason in events), None)
    if "Completed" in events:
        status = completed(moment(events["Completed"].get("lastTimestamp")))
    elif failure:
        status = failed(failure, moment(failure.get("lastTimestamp")))
    elif "Killing" in events or (events and "Started" not in events):
        status = _DELETED
    else:
        status = _UNTOLD
    return replace(status, started_at=moment(events.get("Started", {}).get("lastTimestamp")))
