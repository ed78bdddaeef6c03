"""Unix accounts, and what they have left on this machine. These block, as on a directory server."""

from __future__ import annotations

import os
import pwd
import re
import signal
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import filterfalse, islice

from gpuce.connections.backoff import Backoff
from gpuce.model.errors import Forbidden
from gpuce.system import owners, tree

_SKELETON, _MAIL = "/etc/skel", "/var/mail"
_OPENED = stat.S_IWGRP | stat.S_IWOTH | stat.S_ISUID
# Where an account can leave files besides its home, and so pass them on to its next holder.
_OPEN_FOLDERS = "/tmp", "/var/tmp", "/dev/shm", _MAIL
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


def files_of(uid: int, most: int) -> list[str]:
    """Looks at the top of its home, and of the folders that all may write to. What `useradd` made does not count."""
    # Its home may be on an export that root cannot read.
    with owners.acting_as(uid):
        home = owners.account(uid).home
        changed = (
            path
            for path in _owned_in(home, uid)
            if path == home or not _is_copy(path, os.path.join(_SKELETON, os.path.basename(path)))
        )
        found = list(islice(changed, most))
    elsewhere = (path for folder in (*_OPEN_FOLDERS, *_SCHEDULES) for path in _owned_in(folder, uid))
    return sorted([*found, *islice(filterfalse(_is_empty_mailbox, elsewhere), most - len(found))])


def _owned_in(folder: str, uid: int) -> Iterator[str]:
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.stat(follow_symlinks=False).st_uid == uid:
                        yield entry.path
    except PermissionError:
        yield folder  # What cannot be seen to be clear is not.
    except (FileNotFoundError, NotADirectoryError):
        pass


def _is_copy(path: str, original: str) -> bool:
    """Not if it has been opened to others, through whom a former holder could still change it."""
    with suppress(OSError):
        ours, theirs = os.lstat(path), os.lstat(original)
        if (
            stat.S_IFMT(ours.st_mode) != stat.S_IFMT(theirs.st_mode)
            or ours.st_mode & ~theirs.st_mode & _OPENED
        ):
            return False
        if stat.S_ISLNK(ours.st_mode):
            return os.readlink(path) == os.readlink(original)
        if stat.S_ISDIR(ours.st_mode):
            with os.scandir(path) as entries:
                return all(_is_copy(entry.path, os.path.join(original, entry.name)) for entry in entries)
        if stat.S_ISREG(ours.st_mode) and ours.st_size == theirs.st_size:
            with open(path, "rb", opener=owners.open_to_read) as copy, open(original, "rb") as file:
                return copy.read(ours.st_size + 1) == file.read()
    return False


def _is_empty_mailbox(path: str) -> bool:
    with suppress(OSError):
        return os.path.dirname(path) == _MAIL and os.lstat(path).st_size == 0 and os.path.isfile(path)
    return False
