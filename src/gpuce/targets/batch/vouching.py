"""What a shared site takes for an attempt's ending, times and devices. Pure.

A job's owner can write every one of its files. So the scheduler says when an attempt is over, how long it ran, on how
many GPUs, and whether it succeeded. Where it does not say, the daemon's own sightings bound what the files claim.
"""

from __future__ import annotations

import math

from msgspec import Struct

from gpuce.model.attempt import DeviceUse, Receipt
from gpuce.model.device import model_matches
from gpuce.model.job import JobSpec
from gpuce.model.receipts import unaccounted
from gpuce.targets.batch.endings import Evidence, because, ending
from gpuce.targets.batch.scheduler import Status

# A scheduler's accounting may lag behind its listing. Grid Engine's does by 15 seconds.
_HISTORY_SECONDS = 20
# For so long after a job's end, a scheduler may go on listing it as running.
_LISTING_LAG = 60
# Some schedulers let a job's owner edit its record, so even their figures must be possible.
_CLOCKS_APART = 300
_MOST_GPUS_ON_A_NODE = 1024
_LONGEST_MODEL = 100


class Sightings(Struct, kw_only=True):
    """What the scheduler's listings have shown of an attempt."""

    opened_at: float
    # When it was last known not to have started, first and last known to run, and first known to run no more.
    queued_at: float
    started_at: float | None = None
    running_at: float | None = None
    gone_at: float | None = None
    node: str | None = None
    # On all of its nodes.
    gpus: int | None = None
    cpus: int | None = None
    gpu_model: str | None = None
    # Why the daemon has the scheduler cancel it, although nobody asked.
    fate: Status | None = None

    def add(self, status: Status | None, now: float) -> None:
        had = self.gpus if self.started_at is not None else None
        if status is None or status.state == "ended":
            self.gone_at = self.gone_at or now
        elif status.state in ("running", "suspended"):
            self.started_at = min(self.started_at or now, self.possible(status.started_at or now, now))
            self.running_at, self.gone_at = now, None
        elif status.state != "unknown":
            self.queued_at = now if self.started_at is None else self.queued_at
            self.gone_at = None if self.started_at is None else self.gone_at or now
        if status is not None:
            if status.gpus is not None:
                # A request may shrink while it waits, but what a job has held stays held.
                self.gpus = max(had or 0, status.gpus)
            self.node = status.node or self.node
            self.cpus = status.cpus or self.cpus
            self.gpu_model = status.gpu_model or self.gpu_model

    def possible(self, moment: float, now: float) -> float:
        return min(max(moment, self.opened_at - _CLOCKS_APART), now + _CLOCKS_APART)


def vouched_ending(
    evidence: Evidence,
    seen: Sightings,
    spec: JobSpec,
    target: str,
    runs_shepherd: bool,
    cancelling: bool,
    patience_spent: bool,
    now: float,
) -> Receipt | None:
    """The attempt's receipt, or None while it may still be running or more word may come."""
    status = evidence.status
    if status is not None and (status.state != "ended" or status.parked):
        return None
    history_may_come = status is None and now - (seen.gone_at or now) < _HISTORY_SECONDS
    if (history_may_come or evidence.unread) and not patience_spent:
        return None
    told = ending(evidence, target, None if runs_shepherd else spec.gpus, cancelling, patience_spent)
    if told is None and seen.fate is None:
        return None
    receipt = _with_outcome(told or evidence.receipt, seen.fate or status, target, cancelling)
    if (span := _span(receipt, status, seen, now)) is None:
        return unaccounted(receipt)
    started_at, ended_at = span
    return {
        **vouched_progress(receipt, seen, spec),
        "started_at": started_at,
        "ended_at": ended_at,
        "seconds": ended_at - started_at,
    }


def vouched_progress(claimed: Receipt, seen: Sightings, spec: JobSpec) -> Receipt:
    """The files still say which cards the job had, and give their readings."""
    devices = as_granted(claimed, seen.gpus, spec)
    for device in devices:
        model = (device.get("model") or "")[:_LONGEST_MODEL]
        if device.get("kind", "gpu") == "gpu" and seen.gpu_model:
            device["model"] = model if model_matches(seen.gpu_model, model) else seen.gpu_model
    progress: Receipt = {**claimed, "started_at": seen.started_at, "devices": devices, "cpus": seen.cpus}
    return {**progress, "node": seen.node or claimed.get("node")}


def as_granted(claimed: Receipt, gpus: int | None, spec: JobSpec) -> list[DeviceUse]:
    """As many devices as the scheduler gave. A receipt that has one node's counts once for each of `spec.nodes`."""
    covered = spec.nodes if spec.each_node else 1
    each = spec.gpus * covered if gpus is None else min(gpus * covered / spec.nodes, _MOST_GPUS_ON_A_NODE)
    devices = []
    for kind, count in ("gpu", math.ceil(each)), ("mic", spec.mics * covered):
        named = [one for one in claimed.get("devices", ()) if one.get("kind", "gpu") == kind][:count]
        devices += [DeviceUse(**one) for one in named + [DeviceUse(kind=kind)] * (count - len(named))]
    for device in devices:
        device.pop("share", None)
    if each % 1:
        devices[int(each)]["share"] = each % 1
    return devices


def _with_outcome(claimed: Receipt, status: Status | None, target: str, cancelling: bool) -> Receipt:
    """A shepherd tells its scheduler only whether the program succeeded, so the files still say how it failed."""
    if status is None:
        return claimed
    if status.cause is not None:
        return claimed if claimed.get("cause") == status.cause else because(claimed, status, target)
    if status.exit_code is None and status.signal is None:
        return claimed
    own: Receipt = {"exit_code": status.exit_code, "signal": status.signal, "cause": None, "message": None}
    cause = claimed.get("cause")
    if cause == "lost" or (cause == "cancelled" and not cancelling):
        cause = None
    explains_failure = cause or claimed.get("exit_code") or claimed.get("signal")
    if status.exit_code == 0 or not explains_failure:
        return {**claimed, **own}
    return {**claimed, "cause": cause, "message": claimed.get("message") if cause else None}


def _span(claimed: Receipt, status: Status | None, seen: Sightings, now: float) -> tuple[float, float] | None:
    """When it started and ended, or None if nothing shows that it started."""
    claimed_start, gone_at = claimed.get("started_at"), seen.gone_at or now
    if status is not None and status.started_at is not None:
        started_at = min(seen.possible(status.started_at, now), seen.started_at or math.inf)
        if status.ended_at is not None:
            return started_at, max(
                seen.possible(status.ended_at, now), started_at, (seen.running_at or 0) - _LISTING_LAG
            )
    elif seen.started_at is not None:
        started_at = min(max(claimed_start or math.inf, seen.queued_at), seen.started_at)
    elif claimed_start is not None:
        started_at = min(max(claimed_start, seen.queued_at), gone_at)
    elif status is not None and status.node and status.cause != "not_started":
        started_at = seen.queued_at
    else:
        return None
    seconds = claimed.get("seconds")
    ended_at = gone_at if claimed_start is None or seconds is None else claimed_start + seconds
    return started_at, max(min(ended_at, gone_at), seen.running_at or started_at, started_at)
