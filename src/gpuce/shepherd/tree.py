"""Which processes are a job's.

A shepherd is a subreaper with one job at a time, so the job is simply all its descendants. The exception
is gpuce's own services, which a job may start but which outlive it. They are known by their process names.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

# In the environment of a job's processes, so that they can be found when their shepherd is gone.
MARK = "GPUCE_MARK"
_SERVICES = (b"gpuce-daemon", b"gpuce-shepherd", b"gpuce-reader", b"gpuce-guardian")
_PR_SET_CHILD_SUBREAPER = 36
# Fields of /proc/PID/stat, counted from the one after the name.
_STATE, _PARENT, _SESSION, _CPU, _START = 0, 1, 3, slice(11, 15), 19


def become_subreaper() -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def name_this_process(name: str) -> None:
    with open("/proc/self/comm", "w") as file:
        file.write(name)


def is_service(pid: int) -> bool:
    return _read(f"/proc/{pid}/comm").strip() in _SERVICES


def descendants(roots: Iterable[int]) -> list[int]:
    """Parents come before their children."""
    children = _children if os.path.exists("/proc/thread-self/children") else _children_by_scan()
    found: list[int] = []
    parents = list(roots)
    while parents:
        parents = [child for parent in parents for child in children(parent) if not is_service(child)]
        found += parents
    return found


def survivors(token: str, session: int | None) -> list[int]:
    """The living processes of an attempt whose shepherd is gone: those with its mark or in its session."""
    mark = f"\0{MARK}={token}\0".encode()
    found = [
        pid
        for pid in _all()
        if mark in b"\0" + _read(f"/proc/{pid}/environ") or (session and session_of(pid) == session)
    ]
    found = [pid for pid in found if not is_service(pid)]
    return [pid for pid in dict.fromkeys(found + descendants(found)) if birth(pid) is not None]


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        try:  # noqa: SIM105
            os.kill(pid, number)
        except (ProcessLookupError, PermissionError):
            pass


def birth(pid: int) -> int | None:
    """When a living process started, which tells it from a later one with the same pid."""
    fields = _stat(pid)
    return int(fields[_START]) if fields and fields[_STATE] not in b"ZX" else None


def session_of(pid: int) -> int | None:
    fields = _stat(pid)
    return int(fields[_SESSION]) if fields else None


def cpu_seconds(pids: Iterable[int]) -> float:
    """Of these processes, and of the children that they have reaped."""
    return sum(int(ticks) for pid in pids for ticks in _stat(pid)[_CPU]) / os.sysconf("SC_CLK_TCK")


def boot_id() -> str:
    return _read("/proc/sys/kernel/random/boot_id").decode().strip()


def _children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [
        int(child) for thread in threads for child in _read(f"/proc/{pid}/task/{thread}/children").split()
    ]


def _children_by_scan() -> Callable[[int], list[int]]:
    """For kernels built without the `children` files."""
    by_parent: dict[int, list[int]] = {}
    for pid in _all():
        if fields := _stat(pid):
            by_parent.setdefault(int(fields[_PARENT]), []).append(pid)
    return lambda parent: by_parent.get(parent, [])


def _all() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _stat(pid: int) -> list[bytes]:
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
