"""What `gpuce gpus` adds about running jobs. It reads files, so it is for a thread."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from gpuce.model.device import Reading
from gpuce.model.units import format_duration
from gpuce.shepherd import files
from gpuce.shepherd.meter import strays
from gpuce.store.receipts import checked
from gpuce.system import owners, tree

_WORTH_SAYING_SECONDS = 60


class Running(NamedTuple):
    label: str
    owner: int
    handle: Mapping[str, Any]
    files: str
    token: str


def remarks(
    jobs: Iterable[Running], readings: Mapping[str, Reading], warn_idle: float | None
) -> dict[str, list[str]]:
    """For each UUID: the jobs that use it without having been given it, and how long it has been left idle."""
    found: dict[str, list[str]] = defaultdict(list)
    users = {uuid: {process.pid for process in one.processes or ()} for uuid, one in readings.items()}
    for job in jobs:
        elsewhere = [uuid for uuid, pids in users.items() if pids and uuid not in job.handle["uuids"]]
        ours = set(tree.descendants([job.handle["pid"]])) if elsewhere else set()
        for uuid in elsewhere:
            if any(strays(pid, uuid) for pid in users[uuid] & ours):
                found[uuid].append(f"stray use by {job.label}, which was not given it")
        progress = None
        with owners.acting_as(job.owner), suppress(OSError):
            progress = checked(files.read_progress(job.files, job.token))
        for device in (progress or {}).get("devices", []):
            idle = device.get("idle_seconds") or 0
            if (
                idle >= min(warn_idle or _WORTH_SAYING_SECONDS, _WORTH_SAYING_SECONDS)
                and "share" not in device
            ):
                found[str(device.get("uuid"))].append(f"idle for {format_duration(idle)}")
    return found
