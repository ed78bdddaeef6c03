"""Whether users can change a file that root relies on."""

from __future__ import annotations

import os
import stat
from pathlib import Path


def users_can_write(path: str, status: os.stat_result) -> bool:
    if status.st_uid != 0 or status.st_mode & stat.S_IWOTH:
        return True
    # With an access list, the group's bits stand for the users that it names.
    return bool(status.st_mode & stat.S_IWGRP) and (status.st_gid != 0 or _has_access_list(path))


def open_to_users(path: str) -> str | None:
    """The path itself, or a folder above it, if a user could use that to replace what the path names."""
    for spelling in Path(path), Path(path).resolve():
        parts = [one for one in (spelling, *spelling.parents) if one.exists()]
        for part in parts:
            status = part.stat()
            # In a folder such as /tmp, users can add names but cannot replace root's.
            sticky = part != parts[0] and status.st_uid == 0 and status.st_mode & stat.S_ISVTX
            if not sticky and users_can_write(str(part), status):
                return str(part)
    return None


def _has_access_list(path: str) -> bool:
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False
