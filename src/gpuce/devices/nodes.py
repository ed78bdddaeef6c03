"""The device files that a job is to be kept from."""

from __future__ import annotations

import os
import stat
from collections.abc import Collection, Sequence
from glob import glob

# By name rather than by asking the drivers, so that a card which does not answer is hidden too.
_ACCELERATORS = "nvidia[0-9]*", "nvidia-caps/*", "dxg", "kfd", "dri/*", "accel/*", "mic[0-9]*", "mic/*"


def accelerator_nodes() -> dict[str, int]:
    """Each with its device number."""
    found = {path: os.lstat(path) for pattern in _ACCELERATORS for path in glob("/dev/" + pattern)}
    return {path: node.st_rdev for path, node in found.items() if stat.S_ISCHR(node.st_mode)}


def other_nodes(nodes: dict[str, int], granted: Sequence[str], cards: Collection[str | None]) -> list[str]:
    """`cards` are the PCI addresses of the job's own, through whose other files a program may render."""
    own = {os.stat(node).st_rdev for node in granted if os.path.exists(node)}
    return [
        path
        for path, number in nodes.items()
        if number not in own and not (path.startswith("/dev/dri/") and _address_of(number) in cards)
    ]


def _address_of(number: int) -> str:
    return os.path.basename(os.path.realpath(f"/sys/dev/char/{os.major(number)}:{os.minor(number)}/device"))
