"""Directives' values, in Slurm's own units and notations. Each function raises ValueError for a wrong one."""

from __future__ import annotations

import math
import re
import signal
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from gpuce.formats.sbatch.directives import Directive
from gpuce.formats.sweep import MAX_JOBS
from gpuce.model.placeholders import padded

T = TypeVar("T")

_MEGABYTES = {"": 1, "K": 1 / 1024, "M": 1, "G": 1 << 10, "T": 1 << 20}


class Gres(NamedTuple):
    """So many of a generic resource, such as `gpu:a100:2`."""

    name: str
    model: str | None
    # Other resources than GPUs may have a unit.
    amount: str

    def __str__(self) -> str:
        return ":".join(filter(None, self))


class Array(NamedTuple):
    indices: list[int]
    max_running: int | None

    @property
    def step(self) -> int:
        """As Slurm reports it, which is 1 unless the indices are evenly spaced."""
        steps = {later - earlier for earlier, later in zip(self.indices, self.indices[1:], strict=False)}
        return steps.pop() if len(steps) == 1 else 1


def read(directive: Directive, parse: Callable[[str], T]) -> T:
    try:
        return parse(directive.value or "")
    except ValueError as error:
        unexpanded = "; a directive's variables are not expanded" * ("$" in directive.word)
        raise directive.refusal(f"{error}{unexpanded}") from None


def count(text: str) -> int:
    if not re.fullmatch(r"\+?0*[1-9][0-9]{0,5}", text):
        raise ValueError("it must be a whole number from 1 to 999999")
    return int(text)


def node_range(text: str) -> tuple[int, int]:
    """The least and the most, from `2`, `2-4`, `2-8:2` or `2,4,8`."""
    listed, colon, step = text.partition(":")
    if colon:
        count(step)
    counts = [count(part) for part in re.split("[-,]", listed)]
    return min(counts), max(counts)


def seconds(text: str) -> int | None:
    """None is no limit."""
    if text.upper() in ("-1", "INFINITE", "UNLIMITED"):
        return None
    if not (clock := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)):
        raise ValueError("write a time as MINUTES, MM:SS, HH:MM:SS or DAYS-HH:MM:SS")
    parts = [int(part) for part in clock[2].split(":")]
    units = (3600, 60, 1) if clock[1] or len(parts) == 3 else (60, 1)
    return int(clock[1] or 0) * 86400 + sum(n * unit for n, unit in zip(parts, units, strict=False)) or None


def megabytes(text: str) -> int:
    if not (size := re.fullmatch(r"([0-9]{1,12})(?:([KMGT])(?:I?B)?)?", text.upper())):
        raise ValueError("write a whole number of megabytes, or one with K, M, G or T")
    return math.ceil(int(size[1]) * _MEGABYTES[size[2] or ""])


def gres_list(text: str) -> list[Gres]:
    entries = []
    for entry in filter(None, text.split(",")) if text.lower() != "none" else ():
        pattern = r"(?:gres[:/])?([\w.+-]+)(?::([\w.+-]+))??(?::([0-9]{1,12}(?:[KMGTP]i?B?)?))?"
        if not (match := re.fullmatch(pattern, entry, re.A | re.I)):
            raise ValueError("write it as NAME, NAME:COUNT or NAME:TYPE:COUNT")
        entries.append(Gres(match[1], match[2], match[3] or "1"))
    return entries


def gpu_list(text: str) -> list[Gres]:
    """Of `--gpus` and its like, which leave the name out."""
    try:
        return gres_list(",".join(f"gpu:{entry}" for entry in text.split(",")))
    except ValueError:
        raise ValueError("write it as COUNT or TYPE:COUNT") from None


def array(text: str) -> Array:
    listed, percent, most = text.partition("%")
    indices: set[int] = set()
    room = MAX_JOBS
    for part in listed.removeprefix("[").removesuffix("]").split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::(0*[1-9][0-9]{0,8}))?)?", part.strip())
        some = match and range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        if not some:
            raise ValueError("write an array as 0-9, 1,3,5 or 0-20:2, with %N after it to run N at once")
        if (room := room - len(some)) < 0:
            raise ValueError(f"a sweep may have at most {MAX_JOBS:,} jobs; split it")
        indices.update(some)
    return Array(sorted(indices), count(most) if percent and most != "0" else None)


def warning_signal(text: str) -> tuple[bool, str]:
    """Whether it is for the script itself and not for its steps, and the same as gpuce's `--signal`."""
    if not (match := re.fullmatch(r"(?:([RB]{0,2}):)?(\w{1,12})(?:@([0-9]{1,5}))?", text.upper(), re.A)):
        raise ValueError("write it as SIGNAL@SECONDS or B:SIGNAL@SECONDS")
    name = {str(int(one)): one.name for one in signal.Signals}.get(match[2], match[2])
    return "B" in (match[1] or ""), f"{name}@{match[3] or 60}s"


def log_template(pattern: str, texts: Mapping[str, str], numbers: Mapping[str, str]) -> str:
    """A file name with gpuce's placeholders for Slurm's. By its letter, each is a text, or a placeholder's name."""
    if "\\" in pattern:
        return pattern.replace("\\", "")

    def replaced(match: re.Match[str]) -> str:
        dollar, width, letter = match[1], min(int(match[2] or 0), 10), match[3]
        if letter in numbers:
            # A plain placeholder would not count after `$`.
            plain = not (width or dollar)
            return dollar + (f"{{{numbers[letter]}}}" if plain else padded(numbers[letter], width or 1))
        if letter not in texts:
            return match[0]
        return dollar + (texts[letter].zfill(width) if letter in "ant" else texts[letter])

    return re.sub(r"(\$?)%([0-9]{0,9})(.)", replaced, pattern)
