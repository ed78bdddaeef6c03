"""A cgroup that denies some devices. It is made below our own, so a batch system's limits still hold."""

from __future__ import annotations

import os
from collections.abc import Sequence

from gpuce.system import devicefilter


def child_path(name: str) -> str | None:
    """Where such a cgroup can go: under version 1's `devices` controller, or else under version 2."""
    with open("/proc/self/cgroup") as file:
        own = dict(line.rstrip("\n").split(":", 2)[1:] for line in file)
    for controller, mount in ("devices", "/devices"), ("", ""), ("", "/unified"):
        parent = os.path.normpath(f"/sys/fs/cgroup{mount}{own.get(controller)}")
        if controller in own and os.access(f"{parent}/cgroup.procs", os.W_OK):
            return f"{parent}/{name}"
    return None


def create(path: str, denied: Sequence[str]) -> None:
    os.mkdir(path)
    devicefilter.deny(path, denied)


def join(path: str, pid: int = 0) -> None:
    with open(f"{path}/cgroup.procs", "w") as file:
        file.write(str(pid))


def remove(path: str) -> list[str]:
    try:
        # The job has gone, so these are services that it started, such as a gpuce daemon.
        with open(f"{path}/cgroup.procs") as file:
            for pid in file.read().split():
                join(os.path.dirname(path), int(pid))
        os.rmdir(path)
    except FileNotFoundError:
        pass
    except OSError as error:
        return [f"cannot remove the job's cgroup {path}: {error.strerror}"]
    return []
