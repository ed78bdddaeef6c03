"""How much of the state folder's disk users' files take, in bytes or in inodes. It blocks, and may raise OSError."""

from __future__ import annotations

import os
import stat
import subprocess
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from glob import escape, glob
from typing import Literal, NamedTuple

from gpuce.home import Home

Measure = Literal["bytes", "inodes"]

# The folders that are users' own. Those above them are root's.
_USERS_FOLDERS = "submissions/*/*", "jobs/*/*", "hosts/*/incoming/*", "hosts/*/uploads/*"
_DELETED = " (deleted)"


class Taken(NamedTuple):
    amount: int
    changed_at: float


def by_user(home: Home, measure: Measure) -> Counter[int]:
    owners = {}
    for path in (path for pattern in _USERS_FOLDERS for path in glob(f"{escape(home.root)}/{pattern}")):
        with suppress(OSError):
            if stat.S_ISDIR((status := os.lstat(path)).st_mode):
                owners[path] = status.st_uid
    use: Counter[int] = Counter()
    for path, taken in by_path(home, owners, measure).items():
        use[owners[path]] += taken.amount
    return use


def by_path(home: Home, paths: Iterable[str], measure: Measure) -> dict[str, Taken]:
    """By `du`, which follows no link and copes with any depth."""
    found = dict.fromkeys(paths, Taken(0, 0))
    unit = "--block-size=1" if measure == "bytes" else "--inodes"
    listed = subprocess.run(
        [
            "du",
            "--summarize",
            "--one-file-system",
            unit,
            "--time",
            "--time-style=+%s",
            "-0",
            "--files0-from=-",
        ],
        input=b"\0".join(map(os.fsencode, found)),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ).stdout
    for amount, changed_at, name in (line.split(b"\t", 2) for line in listed.split(b"\0") if line):
        found[os.fsdecode(name)] = Taken(int(amount), int(changed_at))
    for path, file in _deleted_but_open(home) if measure == "bytes" else ():
        while path not in found and path != "/":
            path = os.path.dirname(path)
        if known := found.get(path):
            found[path] = Taken(known.amount + file.st_blocks * 512, max(known.changed_at, file.st_mtime))
    return found


def _deleted_but_open(home: Home) -> Iterable[tuple[str, os.stat_result]]:
    """As when someone deletes the log of a running job to make room."""
    found, real = {}, os.path.realpath(home.root)
    for link in glob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            path = os.readlink(link)
            if (
                path.startswith(f"{real}/")
                and path.endswith(_DELETED)
                and not (file := os.stat(link)).st_nlink
            ):
                found[file.st_ino] = home.root + path[len(real) : -len(_DELETED)], file
    return found.values()
