"""What one run of a job held and used: the unit of all accounting."""

from __future__ import annotations

from typing import NamedTuple

# Kinds of target that are stored under one name, since a log does not always say which of them wrote it.
SYSTEMS = {"torque": "pbs", "maui": "pbs", "openpbs": "pbs", "lsf-legacy": "lsf"}
# The kind of target that is another gpuce.
HOST = "host"
# For a record whose log names no user.
UNKNOWN_USER = "unknown"
# A device is idle at this utilisation or below, since a display or a monitor can cause as much.
IDLE = 0.01
# More than any node or card has.
MOST_CPUS, MOST_WATTS = 2048, 3000.0
# The readings of a receipt that come with a reason when they are unknown.
READINGS = ("mean_utilization", "peak_memory_bytes", "energy_joules")


class HeldDevices(NamedTuple):
    """The devices of one model that a run held, on all its nodes. Its seconds are summed over them."""

    model: str | None = None
    # A fraction for part of a shared card.
    devices: float = 0
    # `gpu`, or `mic` for Xeon Phi.
    kind: str = "gpu"
    # For how long utilisation is known, and that time weighted by the utilisation.
    measured_seconds: float = 0
    used_seconds: float = 0
    energy_joules: float | None = None


class RunUsage(NamedTuple):
    """The devices were held from `started_at` to `ended_at`, in seconds since 1970. None is unknown."""

    # The target's kind.
    system: str
    # As the job's `native_id` is written for that kind. Locally, the job's id, and `ID.N` for attempt N > 1.
    native_id: str
    target: str
    user: str
    started_at: float
    ended_at: float
    queue: str | None = None
    vo: str | None = None
    subject: str | None = None
    # On all its nodes.
    cpus: int | None = None
    nodes: int | None = None
    cpu_seconds: float | None = None
    host_memory_bytes: int | None = None
    holdings: tuple[HeldDevices, ...] = ()
    # If its log gave the end with no zone: by how many seconds the zone that was assumed is ahead of UTC.
    utc_offset: int | None = None
    # Whether a token proved its subject, or someone whom the site trusts gave it. None is as False.
    verified: bool | None = None
    # For an allocation: how many attempts it ran, and the part of its time in which it ran none.
    jobs: int | None = None
    idle_part: float | None = None
