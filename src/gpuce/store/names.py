"""Ids and keys that are unique among all the hosts that share a state folder.

Each is a symbolic link, since that is created exclusively and whole, on NFS too. `ids/N` says
"COUNT INSTANCE": the ids from N on were given to one submission. The next free id is at the chain's end.
"""

from __future__ import annotations

import os
from contextlib import suppress

from gpuce.home import Home


def take_ids(home: Home, start: int, count: int) -> int:
    """The first of `count` new ids. `start` is any id at which a link of the chain begins."""
    os.makedirs(f"{home.root}/ids", exist_ok=True)
    while True:
        try:
            os.symlink(f"{count} {home.instance}", f"{home.root}/ids/{start}")
            return start
        except FileExistsError:
            start += int(os.readlink(f"{home.root}/ids/{start}").split()[0])


def origin(home: Home, job_id: int) -> tuple[int, str] | None:
    """The first id of a job's submission, and the instance that it was made on."""
    with suppress(OSError, ValueError):
        first = max(start for start in map(int, os.listdir(f"{home.root}/ids")) if start <= job_id)
        count, instance = os.readlink(f"{home.root}/ids/{first}").split(" ", 1)
        if job_id < first + int(count):
            return first, instance
    return None


def take_key(home: Home, key: str) -> str:
    """The instance that has this key, which is ours unless another had it first."""
    os.makedirs(f"{home.root}/keys", exist_ok=True)
    with suppress(FileExistsError):
        os.symlink(home.instance, f"{home.root}/keys/{key}")
    return os.readlink(f"{home.root}/keys/{key}")


def release_key(home: Home, key: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(f"{home.root}/keys/{key}")
