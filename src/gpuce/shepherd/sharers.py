"""Whose the processes on a shared card are."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from gpuce.devices.claims import Share
from gpuce.model.device import DeviceProcess
from gpuce.system import tree


class ProcessOwners(NamedTuple):
    by_share: dict[Share, list[DeviceProcess]]
    # Those that may be a sharer's: the driver's pids name no process here, as in a pod.
    unknown: list[DeviceProcess]
    strangers: list[DeviceProcess]


def sort_out(processes: Sequence[DeviceProcess], shares: Sequence[Share]) -> ProcessOwners:
    families = {share: {*tree.descendants([share.pid]), *tree.visitors(share.pid)} for share in shares}
    found = ProcessOwners({share: [] for share in shares}, [], [])
    for process in processes:
        owner = next((share for share, family in families.items() if process.pid in family), None)
        if owner := owner or _through_container(process.pid, families):
            found.by_share[owner].append(process)
        else:
            (found.strangers if os.path.exists(f"/proc/{process.pid}") else found.unknown).append(process)
    return found


def memory_of(processes: Sequence[DeviceProcess]) -> int:
    return sum(process.memory_bytes or 0 for process in processes)


def _through_container(pid: int, families: dict[Share, set[int]]) -> Share | None:
    """An engine starts a container's processes away from their job's."""
    try:
        uid = os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None
    if mark := tree.inherited_mark(pid):
        # The engine's client is the job's own process, and names the container after the mark.
        name = f"--name=gpuce-{mark}"
        runs_it = (
            share for share, family in families.items() if any(name in tree.words(one) for one in family)
        )
        return next(runs_it, None)
    # Another user's variables are private. Theirs is a container if it has mounts of its own.
    theirs = [share for share in families if share.uid == uid and os.geteuid() not in (0, uid)]
    return next((share for share in theirs if _first_mount(pid) != _first_mount(share.pid)), None)


def _first_mount(pid: int) -> bytes | None:
    try:
        with open(f"/proc/{pid}/mountinfo", "rb") as mounts:
            return mounts.readline()
    except OSError:
        return None
