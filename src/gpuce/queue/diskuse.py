"""How much of the state folder's disk each user's files take. It blocks."""

from __future__ import annotations

import os
import stat
import subprocess
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from glob import escape, glob
from typing import NamedTuple

from gpuce.home import Home

# The folders that are users' own. Those above them are root's.
_USERS_FOLDERS = "submissions/*/*", "jobs/*/*", "hosts/*/incoming/*", "hosts/*/uploads/*"


class DiskUse(NamedTuple):
    """In bytes."""

    of_user: Counter[int]
    of_folder: dict[str, int]


def measure(home: Home) -> DiskUse:
    owners = {}
    for path in (path for pattern in _USERS_FOLDERS for path in glob(f"{escape(home.root)}/{pattern}")):
        with suppress(OSError):
            if stat.S_ISDIR((status := os.lstat(path)).st_mode):
                owners[path] = status.st_uid
    use = DiskUse(Counter(), sizes(owners))
    for path, size in use.of_folder.items():
        use.of_user[owners[path]] += size
    return use


def sizes(folders: Iterable[str]) -> dict[str, int]:
    """By `du`, which follows no link and copes with any depth. A folder that has gone is left out."""
    listed = subprocess.run(
        ["du", "--summarize", "--one-file-system", "--block-size=1", "--null", "--files0-from=-"],
        input=b"\0".join(map(os.fsencode, folders)),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ).stdout
    lines = (line.partition(b"\t") for line in listed.split(b"\0") if line)
    return {os.fsdecode(path): int(size) for size, _, path in lines}
