"""Which processes are a job's.

A shepherd is a subreaper with one job at a time, so the job is simply all its descendants. The exception
is gpuce's own services, which a job may start but which outlive it. They are known by their process names.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from signal import SIGKILL

from gpuce.system.snapshot import Snapshot

# In the environment of a job's processes, so that they can be found when their shepherd is gone.
MARK = "GPUCE_MARK"
# The name of a shepherd's child beneath which `gpuce attach` runs a command.
VISIT = "gpuce-visit"
# The name of the parent of a program that is on a terminal of its shepherd's.
LEADER = "gpuce-terminal"
_SERVICES = (
    b"gpuce-daemon",
    b"gpuce-shepherd",
    b"gpuce-reader",
    b"gpuce-guardian",
    b"gpuce-asker",
    b"gpuce-nodes",
    VISIT.encode(),
    b"gpuce-anchor",
)
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 1, 4, 36
# Fields of /proc/PID/stat, counted from the one after the name.
_STATE, _PARENT, _SESSION, _CPU, _START = 0, 1, 3, slice(11, 15), 19
# The pid and birth of the meter's reader, which has no name of its own while Python starts.
_reader: tuple[int, int | None] = (0, None)


class Marked:
    """The processes that have an attempt's mark, and their descendants, wherever a runtime has put them."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._members: list[int] = []
        self._seen: set[int] = set()

    def processes(self) -> list[int]:
        """The oldest comes first."""
        present = set(_all())
        found = [pid for pid in present - self._seen if _mark_of(pid) == self._token]
        found += [pid for pid in self._members if pid in present]
        found += descendants(found)
        births = {pid: born for pid in found if (born := birth(pid)) is not None and not is_service(pid)}
        # A parent and its child may be born in the same tick.
        self._members = sorted(births, key=lambda pid: (births[pid], _parent_of(pid) in births))
        # Until the program has started, any process might yet become it.
        self._seen = present if self._members else set()
        return self._members


def become_subreaper(on: bool = True) -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, on)


def die_with_parent(number: int = SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def set_traceable(on: bool) -> None:
    """Whether its user may debug this process, and owns its files under /proc. `exec` turns that on."""
    _prctl(_PR_SET_DUMPABLE, on)


def name_this_process(name: str) -> None:
    # A process that has changed its user may write only its thread's.
    with open("/proc/thread-self/comm", "w") as file:
        file.write(name)


def note_reader(pid: int) -> None:
    global _reader
    _reader = pid, birth(pid)


def is_service(pid: int) -> bool:
    if pid == _reader[0] and birth(pid) == _reader[1]:
        return True
    return _read(f"/proc/{pid}/comm").strip() in _SERVICES


def descendants(roots: Iterable[int], services: bool = False) -> list[int]:
    """Parents come before their children."""
    children = _children if os.path.exists("/proc/thread-self/children") else _children_by_scan()
    found: list[int] = []
    parents = list(roots)
    while parents:
        parents = [
            child for parent in parents for child in children(parent) if services or not is_service(child)
        ]
        found += parents
    return found


def visitors(shepherd: int) -> list[int]:
    """What its job's owner runs beside the job. It is not the job's program, but its use of a card is the job's."""
    beneath = descendants([shepherd], services=True)
    helpers = [pid for pid in beneath if _read(f"/proc/{pid}/comm").strip() == VISIT.encode()]
    return descendants(pid for pid in helpers if _parent_of(pid) == shepherd)


def visitors_mark(token: str, helper: int) -> str:
    """For a visitor's command in a container, where whatever has the attempt's own mark is the job's program."""
    return f"{token}+{helper}"


def survivors(token: str, session: int | None) -> list[int]:
    """The living processes of an attempt whose shepherd is gone: those with its mark or in its session."""
    found = [pid for pid in _all() if _mark_of(pid) == token or (session and session_of(pid) == session)]
    found = [pid for pid in found if not is_service(pid)]
    return [pid for pid in dict.fromkeys(found + descendants(found)) if birth(pid) is not None]


def of_submission(token: str) -> list[int]:
    """The processes that have the mark of any attempt of the same submission as this one."""
    tag = token.partition(".")[0]
    return [pid for pid in _all() if _mark_of(pid).partition(".")[0] == tag]


def snapshot(pids: Iterable[int]) -> Snapshot:
    """Of those that still live, in the same order."""
    from gpuce.system.snapshot import Process, Snapshot

    found = []
    for pid in pids:
        status = dict(
            line.split(b":", 1) for line in _read(f"/proc/{pid}/status").split(b"\n") if b":" in line
        )
        # In the middle of an exec, a process has only its name.
        words = _read(f"/proc/{pid}/cmdline").rstrip(b"\0") or status.get(b"Name", b"").strip()
        if status and (fields := _stat(pid)) and fields[_STATE] not in b"ZX":
            process = Process(
                pid,
                parent=int(fields[_PARENT]),
                words=tuple(words.decode(errors="replace").split("\0")),
                caught=_signals_in(status.get(b"SigCgt", b"0")),
                blocked=_signals_in(status.get(b"SigBlk", b"0")),
                session=int(fields[_SESSION]),
                born=int(fields[_START]) / os.sysconf("SC_CLK_TCK"),
            )
            found.append(process)
    return Snapshot(found)


def uptime() -> float:
    """The time now, by the clock that a snapshot's births follow."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def birth(pid: int) -> int | None:
    """When a living process started, which tells it from a later one with the same pid."""
    fields = _stat(pid)
    return int(fields[_START]) if fields and fields[_STATE] not in b"ZX" else None


def is_stopped(pid: int) -> bool:
    return _stat(pid)[:1] in ([b"T"], [b"t"])


def session_of(pid: int) -> int | None:
    fields = _stat(pid)
    return int(fields[_SESSION]) if fields else None


def words(pid: int) -> list[str]:
    return os.fsdecode(_read(f"/proc/{pid}/cmdline")).split("\0")


def is_led(pid: int) -> bool:
    """Whether it is the program beneath a `LEADER`."""
    return _read(f"/proc/{_parent_of(pid)}/comm").strip() == LEADER.encode()


def sleeps_among(pids: list[int]) -> list[tuple[str, ...]]:
    """The words of each `sleep` whose parent is among them too."""
    found = [pid for pid in pids if _read(f"/proc/{pid}/comm") == b"sleep\n" and _parent_of(pid) in pids]
    return [tuple(words(pid)[:-1]) for pid in found]


def inherited_mark(pid: int | None) -> str | None:
    """Its own or its nearest ancestor's, since a process that sets its title overwrites its variables.

    A visitor's counts as its attempt's.
    """
    while pid and not is_service(pid):
        if mark := _mark_of(pid):
            return mark.partition("+")[0]
        pid = _parent_of(pid)
    return None


def lineage(pid: int | None) -> dict[int, str]:
    """A process and its ancestors, each with its mark. Empty if one of them ends meanwhile."""
    marks = {}
    while pid:
        marks[pid], pid = _mark_of(pid), _parent_of(pid)
    return {} if pid is None else marks


def cpu_seconds(pids: Iterable[int]) -> float:
    """Of these processes, and of the children that they have reaped."""
    return sum(int(ticks) for pid in pids for ticks in _stat(pid)[_CPU]) / os.sysconf("SC_CLK_TCK")


def boot_id() -> str:
    return _read("/proc/sys/kernel/random/boot_id").decode().strip()


def _prctl(option: int, value: int) -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), f"prctl refused option {option}")


def _signals_in(mask: bytes) -> frozenset[int]:
    bits = int(mask, 16)
    return frozenset(bit + 1 for bit in range(bits.bit_length()) if bits >> bit & 1)


def _mark_of(pid: int) -> str:
    variables = b"\0" + _read(f"/proc/{pid}/environ")
    return os.fsdecode(variables.partition(f"\0{MARK}=".encode())[2].partition(b"\0")[0])


def _parent_of(pid: int) -> int | None:
    fields = _stat(pid)
    return int(fields[_PARENT]) if fields else None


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
