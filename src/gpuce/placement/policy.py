"""Waiting jobs, the devices and the time go in; starts come out.

Jobs are considered in the order given. The first that cannot start gets a reservation on the devices that
will be free soonest. A later job may use what is reserved only if its time limit shows that it will be
gone in time. Where that time is unknown, a bounded number of jobs may pass. Devices that outsiders hold
are never reserved, since they may not come back.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from gpuce.model.device import MAX_SHARES, Device, Need

# So many jobs may pass at once, and one more for each minute of waiting.
_PASSES_AT_ONCE = 8


class Shape(NamedTuple):
    """All that placement needs to know of a request. Jobs of one shape are interchangeable."""

    need: Need
    # The UUIDs of the devices that suit it and that its submitter may use.
    suitable: frozenset[str]
    cpus: int = 0
    mem: int = 0
    # The longest that it can hold its resources, in seconds.
    duration: float = inf
    # The bytes that it needs of each device, or 0 if it needs all.
    share: int = 0


class Waiting(NamedTuple):
    id: int
    shape: Shape
    # How many later jobs have started at its cost, and since when it has waited.
    passes: int = 0
    since: float = -inf


class HeldResources(NamedTuple):
    """Resources that a gpuce job holds, and the time by which it will have ended."""

    uuids: tuple[str, ...]
    cpus: int = 0
    mem: int = 0
    until: float = inf
    share: int = 0


class NodeState(NamedTuple):
    # Without those that are busy, unhealthy or drained.
    devices: Sequence[Device]
    holdings: Sequence[HeldResources]
    cpus: int
    mem: int


class Reservation(NamedTuple):
    job: int
    uuids: frozenset[str]
    # When the job can start at the latest, or infinity if that is unknown.
    at: float


@dataclass
class Plan:
    starts: dict[int, list[Device]] = field(default_factory=dict)
    reservation: Reservation | None = None
    # The starts that may delay the job with the reservation, each with all the waiting jobs that it passes.
    passing: dict[int, list[int]] = field(default_factory=dict)


def place(waiting: Sequence[Waiting], node: NodeState, now: float, max_passes: int) -> Plan:
    plan = Plan()
    holdings = list(node.holdings)
    reserved_for: Waiting | None = None
    stuck: set[Shape] = set()
    shapes = {job.shape for job in waiting}
    # Of the devices that would do, a job takes the preferred, and then those that the fewest others could use.
    devices = sorted(
        node.devices,
        key=lambda device: (
            device.by_model,
            device.rank,
            sum(device.uuid in shape.suitable for shape in shapes),
            device.memory_bytes or 0,
        ),
    )
    node = node._replace(devices=devices)

    for position, job in enumerate(waiting):
        if job.shape in stuck:
            continue
        chosen = _fit(job.shape, node, holdings)
        if chosen is not None and reserved_for and plan.reservation:
            harmless = _fit_beside(job.shape, reserved_for.shape, plan.reservation, node, holdings, now)
            if harmless is not None:
                chosen = harmless
            elif plan.reservation.at == inf and len(plan.passing) < _passes_left(
                reserved_for, now, max_passes
            ):
                plan.passing[job.id] = [
                    other.id for other in waiting[:position] if other.id not in plan.starts
                ]
            else:
                chosen = None
        if chosen is not None:
            plan.starts[job.id] = chosen
            holdings.append(_holding(job.shape, chosen, now))
            continue
        stuck.add(job.shape)
        if reserved_for is None and (reservation := _reserve(job, node, holdings)):
            reserved_for, plan.reservation = job, reservation
    return plan


def _passes_left(job: Waiting, now: float, max_passes: int) -> float:
    """Waiting for short jobs wastes little, so a stream of them soon has to stop."""
    return min(_PASSES_AT_ONCE + min(max(now - job.since, 0), 1e9) // 60, max_passes) - job.passes


def _holding(shape: Shape, devices: Sequence[Device], now: float) -> HeldResources:
    return HeldResources(
        tuple(device.uuid for device in devices), shape.cpus, shape.mem, now + shape.duration, shape.share
    )


def _fit(shape: Shape, node: NodeState, holdings: Sequence[HeldResources]) -> list[Device] | None:
    """Devices for a job beside these holdings, or None if it does not fit."""
    if shape.cpus and shape.cpus + sum(holding.cpus for holding in holdings) > node.cpus:
        return None
    if shape.mem and shape.mem + sum(holding.mem for holding in holdings) > node.mem:
        return None
    free = shape.suitable.difference(*(one.uuids for one in holdings if not (one.share and shape.share)))
    devices = [device for device in node.devices if device.uuid in free]
    return shape.need.choose(_with_room(devices, shape.share, holdings) if shape.share else devices)


def _with_room(devices: list[Device], share: int, holdings: Sequence[HeldResources]) -> list[Device]:
    """The fullest first, so that sharing jobs leave whole devices whole."""
    fullest = []
    for device in devices:
        shares = [holding.share for holding in holdings if device.uuid in holding.uuids]
        if not shares or (len(shares) < MAX_SHARES and sum(shares) + share <= (device.memory_bytes or 0)):
            fullest.append((-sum(shares), device))
    return [device for _, device in sorted(fullest, key=lambda pair: pair[0])]


def _reserve(job: Waiting, node: NodeState, holdings: Sequence[HeldResources]) -> Reservation | None:
    """Lets the holdings end one by one until the job fits."""
    remaining = sorted(holdings, key=lambda holding: holding.until, reverse=True)
    while remaining:
        ended = remaining.pop()
        if (chosen := _fit(job.shape, node, remaining)) is not None:
            return Reservation(job.id, frozenset(device.uuid for device in chosen), ended.until)
    return None


def _fit_beside(
    shape: Shape,
    first: Shape,
    reservation: Reservation,
    node: NodeState,
    holdings: list[HeldResources],
    now: float,
) -> list[Device] | None:
    """Devices with which a job cannot delay the reservation of the job whose shape is `first`."""
    if now + shape.duration <= reservation.at < inf:
        return _fit(shape, node, holdings)
    if reservation.at == inf:
        # Any holding may be the next to end, so whatever the first job could use now may be what it needs.
        untouched = shape._replace(suitable=shape.suitable - first.suitable)
        lasting = holdings
    else:
        untouched = shape._replace(suitable=shape.suitable - reservation.uuids)
        lasting = [holding for holding in holdings if holding.until > reservation.at]
    counted_only = shape._replace(need=Need())
    if _fit(counted_only, node, [*lasting, HeldResources((), first.cpus, first.mem)]) is None:
        return None
    return _fit(untouched, node, holdings)
