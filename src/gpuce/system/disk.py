"""Writing files whole, locking them, and telling what kind of file system holds them."""

from __future__ import annotations

import errno
import fcntl
import json
import os
from typing import Any

FULL = (errno.ENOSPC, errno.EDQUOT)
_MAX_BYTES = 16 << 20
_LOCAL_FILE_SYSTEMS = frozenset(
    [
        "bcachefs",
        "btrfs",
        "ecryptfs",
        "erofs",
        "exfat",
        "ext2",
        "ext3",
        "ext4",
        "f2fs",
        "fuseblk",
        "jfs",
        "nilfs2",
        "ntfs3",
        "overlay",
        "ramfs",
        "reiserfs",
        "rootfs",
        "squashfs",
        "tmpfs",
        "ubifs",
        "vfat",
        "xfs",
        "zfs",
    ]
)


def write_json(path: str, document: object, durable: bool = False, mode: int = 0o600) -> None:
    """Readers see the old content or the new, never a part."""
    descriptor = os.open(path + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    try:
        data = json.dumps(document).encode()
        while data:
            data = data[os.write(descriptor, data) :]
        if durable:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
    os.rename(path + ".new", path)
    if durable:
        sync_folder(os.path.dirname(path))


def sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, shared: bool = False) -> bool:
    """False if another holds it. The lock lasts until the descriptor is closed."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def read_json(path: str, most_bytes: int = _MAX_BYTES) -> Any:
    """None for a file that is absent or was cut short, or that its owner has made into something else."""
    try:
        with open(path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
            return json.loads(file.read(min(os.fstat(file.fileno()).st_size, most_bytes)))
    except (FileNotFoundError, IsADirectoryError, ValueError, RecursionError):
        return None


def on_network(path: str) -> bool:
    """Whether other hosts may share the file system that holds `path`. One of an unknown type may be shared."""
    return file_system(path) not in _LOCAL_FILE_SYSTEMS


def locks_are_shared(path: str) -> bool:
    """Whether a lock on a file there is known to be seen by every host that can see the file."""
    kind, options = _mount(path)
    if kind in ("nfs", "nfs4"):
        return "local_lock=none" in options and "nolock" not in options
    return kind in _LOCAL_FILE_SYSTEMS or (kind == "lustre" and "flock" in options)


def file_system(path: str) -> str | None:
    """Its type as `mount` names it, if /proc tells. A path that is not there yet has that of its parent."""
    return _mount(path)[0]


def _mount(path: str) -> tuple[str | None, list[str]]:
    """The type and the options of the file system that holds `path`."""
    path = os.path.abspath(path)
    while not os.path.exists(path) and path != "/":
        path = os.path.dirname(path)
    try:
        descriptor = os.open(path, getattr(os, "O_PATH", os.O_RDONLY))
        try:
            with open(f"/proc/self/fdinfo/{descriptor}", "rb") as about:
                mount_id = about.read().partition(b"mnt_id:")[2].split()[:1]
        finally:
            os.close(descriptor)
        with open("/proc/self/mountinfo", "rb") as mounts:
            for line in mounts:
                if line.split()[:1] == mount_id:
                    kind, *_, options = os.fsdecode(line.partition(b" - ")[2]).split()
                    return kind, options.split(",")
    except OSError:
        pass
    return None, []
