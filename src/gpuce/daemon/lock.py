"""The lock that lets one process at a time write a host's store, and adopting the queue of a renamed host."""

from __future__ import annotations

import errno
import os
import socket
import time
from contextlib import ExitStack, suppress

from gpuce.connections.starting import connect, connect_abstract, locate
from gpuce.home import FORMER_NAMES, Home
from gpuce.model.errors import GpuceError
from gpuce.system import disk

_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
# A rival that has bound the lock's name may be about to listen, or may just have ended.
_PAUSES = 0.02, 0.1, 0.4, 0


def lock_queue(home: Home) -> ExitStack | None:
    """Locks this host's queue until the result is closed, and leaves `home` at it. None if another process has it."""
    locate(home)
    name = home.current_name()
    if home.instance == name:
        home.create()
    try:
        lock = _lock(home)
    except FileNotFoundError:
        if home.instance == name:
            raise
        return None  # Another process has just adopted it.
    if lock is None or home.instance == name:
        return lock
    try:
        _rename(home, name)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            # A queue is being begun under the new name after all.
            lock.close()
            home.use(name)
            return _lock(home)
        # On a full disk, say. The queue works as well under its old name.
    return lock


def _rename(home: Home, name: str) -> None:
    """The old name is recorded first, so that a kill leaves a whole queue under one name or the other."""
    os.makedirs(former := f"{home.local}/{FORMER_NAMES}", exist_ok=True)
    open(f"{former}/{home.instance}", "w").close()
    for folder in former, home.local:
        disk.sync_folder(folder)
    os.rename(home.local, f"{home.hosts}/{name}")
    home.use(name)
    with suppress(OSError):
        disk.sync_folder(home.hosts)


def _lock(home: Home) -> ExitStack | None:
    """The file `lock` is what 0.1.1 and other hosts go by. An abstract name does the job where it cannot be locked."""
    with ExitStack() as held:
        path = f"{home.local}/lock"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        held.callback(os.close, descriptor)
        # Taken even if `flock` works, since over NFS it may have failed for the process before us.
        status = os.fstat(descriptor)
        name = f"gpuce-lock/{os.geteuid()}/{status.st_dev}/{status.st_ino}"
        for pause in _PAUSES:
            if named := _take_name(name, held):
                break
            if holder := connect_abstract(home, name):
                holder.close()
                return None
            time.sleep(pause)
        try:
            if not disk.try_lock(descriptor):
                return None
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            # A daemon in another network namespace has abstract names of its own.
            if (channel := connect(home)) is not None:
                channel.close()
                return None
            if not named:
                raise GpuceError(
                    f"cannot lock {path}: its file system has no locks, and another process holds the socket "
                    f"@{name}, which stands in for them. Set GPUCE_HOME to a folder on another file system."
                ) from None
        # It may have been renamed, and its adopter may have ended, since we opened it.
        return held.pop_all() if os.path.samestat(status, os.stat(path)) else None


def _take_name(name: str, held: ExitStack) -> bool:
    sock = held.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
    try:
        sock.bind("\0" + name)
    except OSError:
        return False
    # Nothing is accepted. Connecting tells a rival whose name it is.
    sock.listen(socket.SOMAXCONN)
    return True
