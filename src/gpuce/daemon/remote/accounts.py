"""Unix accounts, and what they have left on this machine. These block, as on a directory server."""

from __future__ import annotations

import os
import pwd
import re
import signal
from contextlib import suppress

from gpuce.connections.backoff import Backoff
from gpuce.model.errors import Forbidden
from gpuce.system import owners, tree

# Where an account can leave files besides its home, and so pass them on to its next holder.
_OPEN_FOLDERS = "/tmp", "/var/tmp", "/dev/shm", "/var/mail"
_SCHEDULES = "/var/spool/cron", "/var/spool/cron/crontabs", "/var/spool/cron/atjobs", "/var/spool/at"


def find_uid(user: str) -> int | None:
    """A number is a uid, whether or not it has an entry."""
    try:
        return int(user) if user.isdecimal() and int(user) < 2**32 - 1 else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        return None


def uid_of(user: str) -> int:
    if (uid := find_uid(user)) is None:
        raise Forbidden(f"there is no account {user[:60]!r} on this machine")
    return uid


def fingerprint(uid: int) -> str:
    """Changes when the account is removed, or its uid goes to another."""
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return ""
    return ascii(f"{entry.pw_name}:{entry.pw_dir}")


def subordinates_version() -> object:
    """Changes whenever `subordinate_to` might answer otherwise. It is quick enough for the loop."""
    try:
        status = os.stat("/etc/subuid")
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


def subordinate_to(uid: int) -> str | None:
    """The user who may take on this uid, as in a rootless container."""
    with suppress(OSError), open("/etc/subuid", errors="replace") as file:
        for match in filter(None, (re.fullmatch(r"([^:#]+):([0-9]+):([0-9]+)\s*", line) for line in file)):
            if 0 <= uid - int(match[2]) < int(match[3]):
                return match[1]
    return None


def stray_process(uid: int) -> int | None:
    """One that is left once the account's idle shepherds have been ended, since its jobs could have changed those."""
    tree.send(shepherds := set(filter(tree.is_service, _processes_of(uid))), signal.SIGKILL)
    backoff = Backoff(0.01, 0.1, 10)
    while shepherds.intersection(left := _processes_of(uid)) and backoff.pause():
        pass
    return left[0] if left else None


def _processes_of(uid: int) -> list[int]:
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        # The folder's owner would not do: it is root for a process that forbids tracing.
        with suppress(OSError), open(f"/proc/{pid}/status", "rb") as file:
            status = {name: rest.split() for name, _, rest in (line.partition(b":") for line in file)}
            has_ended = status[b"State"][0] == b"Z" and status[b"Threads"] == [b"1"]
            if b"%d" % uid in status[b"Uid"] and not has_ended:
                found.append(int(pid))
    return found


def a_file_of(uid: int) -> str | None:
    """Looks at the top of its home, and of the folders that all may write to."""
    # Its home may be on an export that root cannot read.
    with owners.acting_as(uid):
        found = _owned_in(owners.account(uid).home, uid)
    return found or next(filter(None, (_owned_in(one, uid) for one in (*_OPEN_FOLDERS, *_SCHEDULES))), None)


def _owned_in(folder: str, uid: int) -> str | None:
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.stat(follow_symlinks=False).st_uid == uid:
                        return entry.path
    except PermissionError:
        return folder  # What cannot be seen to be clear is not.
    except (FileNotFoundError, NotADirectoryError):
        pass
    return None
