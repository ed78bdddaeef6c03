"""What `gpuce gpus` adds about running jobs. It reads files, so it is for a thread."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

from gpuce.model.device import Reading
from gpuce.model.receipts import checked
from gpuce.model.units import format_duration
from gpuce.shepherd import files
from gpuce.shepherd.meter import strays
from gpuce.system import owners, tree
from gpuce.targets.local.orphans import LocalAttempt

_WORTH_SAYING_SECONDS = 60


def remarks(
    jobs: Iterable[tuple[str, LocalAttempt]], readings: Mapping[str, Reading], warn_idle: float | None
) -> dict[str, list[str]]:
    """For each UUID: the jobs that use it without having been given it, and how long it has been left idle.

    Each job comes with the words that name it.
    """
    found: dict[str, list[str]] = defaultdict(list)
    users = {uuid: {process.pid for process in one.processes or ()} for uuid, one in readings.items()}
    for label, attempt in jobs:
        elsewhere = [uuid for uuid, pids in users.items() if pids and uuid not in attempt.handle["uuids"]]
        shepherd = attempt.handle["pid"]
        ours = {*tree.descendants([shepherd]), *tree.visitors(shepherd)} if elsewhere else set()
        for uuid in elsewhere:
            if any(strays(pid, uuid) for pid in users[uuid] & ours):
                found[uuid].append(f"stray use by {label}, which was not given it")
        progress = None
        with owners.acting_as(attempt.job.submission.owner.uid), suppress(OSError):
            progress = checked(files.read_progress(attempt.files, attempt.token))
        for device in (progress or {}).get("devices", []):
            idle = device.get("idle_seconds") or 0
            if (
                idle >= min(warn_idle or _WORTH_SAYING_SECONDS, _WORTH_SAYING_SECONDS)
                and "share" not in device
            ):
                found[str(device.get("uuid"))].append(f"idle for {format_duration(idle)}")
    return found
