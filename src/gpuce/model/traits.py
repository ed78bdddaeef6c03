"""What a target can tell of itself for the grid's information system. What it cannot tell is left out."""

from __future__ import annotations

from typing import TypedDict


class QueueTraits(TypedDict):
    """None is no limit."""

    default_seconds: float | None
    most_seconds: float | None


class NodeTraits(TypedDict, total=False):
    sockets: int
    # Main memory and swap together.
    virtual_memory_bytes: int
    # As in /etc/os-release.
    os_id: str
    os_version: str


class Traits(TypedDict, total=False):
    version: str
    # A target without queues has one that is named "".
    queues: dict[str, QueueTraits]
    nodes: dict[str, NodeTraits]
    limits_cpu_time: bool
    limits_virtual_memory: bool
    # Whether its time limits are scaled by a node's speed.
    scales_time: bool
