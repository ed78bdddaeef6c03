"""Reads the plain listings of Slurm, since its JSON changes with every release and ignores filters."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpuce.targets.batch import (
    Shell,
)
from gpuce.targets.batch.shell import unexpected

# A user's own settings for these commands would filter or reshape what is parsed here.
_DISPLAY_VARIABLES = ("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_")


def plain(shell: Shell) -> Shell:
    return replace(shell, environ={**shell.without(*_DISPLAY_VARIABLES).environ, "SLURM_TIME_FORMAT": "%s"})


def columns(fields: Sequence[str]) -> str:
    """Each field at its natural width, with `|` between."""
    return "--Format=" + ":|,".join(fields) + ":"


def rows(listing: str, width: int) -> Iterator[list[str]]:
    for line in listing.splitlines():
        if line.strip() and not line.startswith("CLUSTER:"):
            if len(row := line.split("|", width - 1)) != width:
                raise unexpected("Slurm", line)
            yield [field.strip() for field in row]


def numbers(ranges: str) -> list[int]:
    """`0,2-3` gives 0, 2 and 3."""
    pairs = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [number for first, last in pairs for number in range(int(first), int(last or first) + 1)]


def seconds_of(limit: str) -> int | None:
    """A time as `sinfo` writes it. None is infinite."""
    if not (clock := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", limit)):
        return None
    return sum(int(n or 0) * unit for n, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
