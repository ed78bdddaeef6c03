"""Whether a host's daemon is still there, as far as another host can tell from the state folder. These block."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from typing import IO

from gpuce.home import Home
from gpuce.system import disk, owners

BEAT_SECONDS = 20
_GONE_SECONDS = 300
# Its content is one of the three words below, and its time is that of the last beat.
_HEARTBEAT = "heartbeat"
_LOCKED, _UNLOCKED, _STOPPED = "others can see its lock", "others may not see its lock", "stopped"
# The host has had batch jobs, which another could take over.
_BATCH = "batch"


def arrive(home: Home) -> None:
    _say(home, _LOCKED if disk.locks_are_shared(home.local) else _UNLOCKED)


def beat(home: Home) -> None:
    with suppress(OSError):
        os.utime(f"{home.local}/{_HEARTBEAT}")


def leave(home: Home) -> None:
    _say(home, _STOPPED)


def note_batch_jobs(home: Home) -> None:
    with owners.acting_as(os.geteuid()), suppress(OSError):
        os.close(os.open(f"{home.local}/{_BATCH}", os.O_WRONLY | os.O_CREAT, 0o600))


def has_batch_jobs(home: Home, instance: str) -> bool:
    # A daemon of 0.1.1 made only the second, at its first hand-over.
    return any(os.path.exists(f"{home.hosts}/{instance}/{name}") for name in (_BATCH, "inbox"))


def knows_of_keepers(home: Home, instance: str) -> bool:
    """A daemon of 0.1.1 would go on with jobs that another host has taken over."""
    return os.path.exists(f"{home.hosts}/{instance}/{_HEARTBEAT}")


def is_gone(home: Home, instance: str) -> bool:
    folder = f"{home.hosts}/{instance}"
    try:
        with open(f"{folder}/{_HEARTBEAT}") as heartbeat:
            said, at = heartbeat.read(), os.fstat(heartbeat.fileno()).st_mtime
    except FileNotFoundError:
        return _lock_is_free(folder)
    if said == _STOPPED or (said == _LOCKED and disk.locks_are_shared(folder) and _lock_is_free(folder)):
        return True
    # Both times are by the file server's clock, since the hosts' own may differ.
    beat(home)
    with suppress(OSError):
        return os.stat(f"{home.local}/{_HEARTBEAT}").st_mtime - at > _GONE_SECONDS
    return False


def keep_away(home: Home, instance: str) -> IO[str] | None:
    """No daemon runs there until the result is closed. None if one does, or if that cannot be known for sure."""
    folder = f"{home.hosts}/{instance}"
    with suppress(OSError), ExitStack() as held:
        with open(f"{folder}/{_HEARTBEAT}") as heartbeat:
            is_seen = heartbeat.read() in (_LOCKED, _STOPPED) and disk.locks_are_shared(folder)
        if is_seen and disk.try_lock((lock := held.enter_context(open(f"{folder}/lock", "r+"))).fileno()):
            held.pop_all()
            return lock
    return None


def _say(home: Home, words: str) -> None:
    with suppress(OSError), open(f"{home.local}/{_HEARTBEAT}", "w") as heartbeat:
        heartbeat.write(words)


def _lock_is_free(folder: str) -> bool:
    with suppress(OSError), open(f"{folder}/lock") as lock:
        return disk.try_lock(lock.fileno(), shared=True)
    return False
