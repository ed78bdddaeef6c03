"""The cgroups in which the system daemon runs jobs, on version 2, version 1 or a mixture. All of it may block.

Moving a process into a cgroup takes the kernel many milliseconds. So a cgroup is made for a shepherd, which has one
job at a time, and it is given each job's devices and limits in turn.
"""

from __future__ import annotations

import os
import re
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from glob import glob
from pathlib import Path
from typing import NamedTuple

from gpuce.system import devicefilter, tree

# The unit under which systemd lets gpuce make cgroups. It is stopped only with the machine.
JOBS_UNIT = "gpuce-jobs.service"
_MOUNTS = "/sys/fs/cgroup"
_CONTROLLERS = "devices", "memory", "cpu", "cpuacct", "pids"
# What /proc/self/cgroup calls version 2, and the hierarchy by which systemd knows its units under version 1.
_VERSION_2, _SYSTEMD = "", "name=systemd"
_NAME = re.compile(r"gpuce-(\d+)-(\d+)")
# An empty cgroup that is younger than this may be about to get its shepherd.
_YOUNG_SECONDS = 60


class CgroupCounters(NamedTuple):
    """Since the cgroup was made. None where its controller is missing."""

    cpu_seconds: float | None
    oom_kills: int | None


class Cgroup:
    """`folders` has its folder for each of version 1's controllers, and under "" that of version 2."""

    def __init__(self, folders: dict[str, str]) -> None:
        self.folders = folders
        self._denied: Sequence[str] | None = None
        self._weight: int | None = None
        self._limited = True

    @classmethod
    def of_shepherd(cls, pid: int, birth: int) -> Cgroup | None:
        """Where it is, or is to be made. None if this process can make no cgroups."""
        folders = {name: f"{parent}/gpuce-{pid}-{birth}" for name, parent in _parents().items()}
        return cls(folders) if folders else None

    @property
    def parent(self) -> str:
        return os.path.dirname(self._folder("devices"))

    def exists(self) -> bool:
        return os.path.isdir(self._folder("devices"))

    def enclose(self, pid: int) -> None:
        """Makes it, and moves a process in."""
        if _VERSION_2 in self.folders:
            for controller in "memory", "cpu", "pids":
                with suppress(OSError):  # `missing` tells of it.
                    _write(
                        os.path.dirname(self.folders[_VERSION_2]), "cgroup.subtree_control", f"+{controller}"
                    )
        for folder in dict.fromkeys(self.folders.values()):
            if not os.path.isdir(folder):
                os.mkdir(folder)
                # Runtimes such as Java's read their limits here.
                os.chmod(folder, 0o755)
            _write(folder, "cgroup.procs", pid)
        self._limit_processes(_most_processes())

    def missing(self) -> list[str]:
        """The controllers that it should have, and has not."""
        needed = {
            "memory": "memory.stat",
            "pids": "pids.max",
            "cpu": self._named("cpu", "cpu.shares", "cpu.weight"),
        }
        return [name for name, file in needed.items() if not os.path.exists(f"{self._folder(name)}/{file}")]

    def set_devices(self, denied: Sequence[str], allowed: Sequence[str]) -> bool:
        """False where it cannot keep out any device: version 2 needs BPF, which a kernel or a container may lack."""
        if denied != self._denied:
            try:
                devicefilter.deny(self._folder("devices"), denied, allowed, replace=True)
            except OSError:
                if self._denied is not None:
                    raise
                return False
            self._denied = denied
        return True

    def set_weight(self, cpus: int) -> None:
        """When CPUs are short, it gets them in proportion to this."""
        if cpus != self._weight:
            with suppress(FileNotFoundError):
                if "cpu" in self.folders:
                    _write(self.folders["cpu"], "cpu.shares", min(cpus, 1000) * 256)
                else:
                    _write(self._folder("cpu"), "cpu.weight", min(cpus, 400) * 25)
            self._weight = cpus

    def set_memory(self, size: int | None) -> None:
        """So much more than its shepherd has now, and no swap. None lifts the limit."""
        folder = self._folder("memory")
        if (size is None and not self._limited) or not (used := _table(folder, "memory.stat")):
            return
        self._limited = size is not None
        limit = size and size + used.get("anon", used.get("rss", 0))
        settings: list[tuple[str, object]]
        if "memory" in self.folders:
            # The limit with swap must never be below the one without.
            with_swap = "memory.memsw.limit_in_bytes"
            settings = [(with_swap, -1), ("memory.limit_in_bytes", limit or -1), (with_swap, limit or -1)]
        else:
            settings = [("memory.max", limit or "max"), ("memory.swap.max", 0 if limit else "max")]
        for file, value in settings:
            with suppress(FileNotFoundError):  # A kernel need not count swap.
                _write(folder, file, value)

    def shared_memory(self) -> int:
        """It outlasts the processes that wrote it, as a file in /dev/shm does."""
        return _table(self._folder("memory"), "memory.stat").get("shmem", 0)

    def counters(self) -> CgroupCounters:
        if "cpuacct" in self.folders:
            nanoseconds = _read(self.folders["cpuacct"], "cpuacct.usage")
            cpu = int(nanoseconds) / 1e9 if nanoseconds else None
        else:
            microseconds = _table(self._folder("cpu"), "cpu.stat").get("usage_usec")
            cpu = None if microseconds is None else microseconds / 1e6
        events = _table(self._folder("memory"), self._named("memory", "memory.oom_control", "memory.events"))
        return CgroupCounters(cpu, events.get("oom_kill"))

    def members(self) -> list[int]:
        return [int(pid) for pid in _read(self._folder("devices"), "cgroup.procs").split() if pid != "0"]

    def kill(self, spare: int | None) -> list[int]:
        """Sends SIGKILL to its processes, but for one, and returns them. They may take a while to go."""
        if not (doomed := [pid for pid in self.members() if pid != spare]):
            return []
        # Otherwise a process could fork between being listed and being killed, for ever.
        self._limit_processes(0)
        doomed = [pid for pid in self.members() if pid != spare]
        tree.send(doomed, signal.SIGKILL)
        self._limit_processes(_most_processes())
        return doomed

    def remove(self) -> bool:
        """False while it has processes."""
        for folder in self.folders.values():
            with suppress(OSError):
                os.rmdir(folder)
        return not self.exists()

    def _limit_processes(self, most: int) -> None:
        with suppress(FileNotFoundError):
            _write(self._folder("pids"), "pids.max", most)

    def _folder(self, controller: str) -> str:
        return self.folders.get(controller) or self.folders.get(_VERSION_2) or self.folders["devices"]

    def _named(self, controller: str, in_version_1: str, in_version_2: str) -> str:
        return in_version_1 if controller in self.folders else in_version_2


def remove_abandoned(in_use: set[str]) -> None:
    """The empty ones that earlier daemons have left."""
    for parent in _parents().values():
        for folder in set(glob(f"{parent}/gpuce-*-*")) - in_use:
            with suppress(OSError):
                if (
                    _NAME.fullmatch(os.path.basename(folder))
                    and time.time() - os.stat(folder).st_mtime > _YOUNG_SECONDS
                ):
                    os.rmdir(folder)


def hold_unit() -> str:
    """For the process of the jobs' unit. Returns the folder in which jobs' cgroups will appear."""
    own = _own_folders()
    if _VERSION_2 in own:
        # Under version 2, a cgroup that has controllers for those below it can have no process itself.
        os.makedirs(f"{own[_VERSION_2]}/unit", exist_ok=True)
        _write(f"{own[_VERSION_2]}/unit", "cgroup.procs", os.getpid())
    return own.get("devices") or own.get(_VERSION_2, "")


def living_shepherds(parent: str) -> list[int]:
    names = filter(None, map(_NAME.fullmatch, os.listdir(parent)))
    return [int(name[1]) for name in names if tree.birth(int(name[1])) == int(name[2])]


def _parents() -> dict[str, str]:
    """The jobs' unit if it runs. Otherwise next to this process, so that limits on its surroundings still hold."""
    own, parents = _own_folders(), {}
    for name, folder in own.items():
        beside = os.path.dirname(folder) if os.path.exists(f"{folder}/../cgroup.procs") else folder
        if os.path.isdir(f"{beside}/{JOBS_UNIT}"):
            parents[name] = f"{beside}/{JOBS_UNIT}"
        elif name in _CONTROLLERS:
            parents[name] = folder
        elif name == _VERSION_2 and "devices" not in own:
            parents[name] = beside
    return parents if parents.keys() & {"devices", _VERSION_2} else {}


def _own_folders() -> dict[str, str]:
    """This process's cgroup in each hierarchy that it can write."""
    found = {}
    for line in _read("/proc/self", "cgroup").splitlines():
        _, names, path = line.split(":", 2)
        for name in set(names.split(",")) & {*_CONTROLLERS, _VERSION_2, _SYSTEMD}:
            mounts = [name.removeprefix("name=")] if name else ["", "unified"]
            # In a container, the mount may begin at the container's own cgroup.
            folders = [
                os.path.normpath(f"{_MOUNTS}/{mount}/{below}") for mount in mounts for below in (path, "")
            ]
            if writable := [one for one in folders if os.access(f"{one}/cgroup.procs", os.W_OK)]:
                found[name] = os.path.realpath(writable[0])
    return found


def _most_processes() -> int:
    """A job that forks without end must leave the machine some."""
    return min(int(_read("/proc/sys/kernel", name) or 32768) for name in ("pid_max", "threads-max")) // 2


def _table(folder: str, file: str) -> dict[str, int]:
    return {key: int(value) for key, value in map(str.split, _read(folder, file).splitlines())}


def _read(folder: str, file: str) -> str:
    try:
        return Path(folder, file).read_text()
    except OSError:
        return ""


def _write(folder: str, file: str, value: object) -> None:
    descriptor = os.open(f"{folder}/{file}", os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)
