"""What the formats share."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from datetime import tzinfo
from enum import StrEnum
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from gpuce.model.usage import HeldDevices, RunUsage

# In characters. It keeps memory flat whatever a file holds.
LONGEST_RECORD = 16 << 20


class ImportOptions(NamedTuple):
    """What a log does not say. None takes the format's usual."""

    target: str | None = None
    # Of times that are written without one.
    zone: tzinfo | None = None
    # The site's name for the resource that counts GPUs.
    resource: str | None = None
    gpus_per: Literal["job", "slot"] | None = None


class Skipped(StrEnum):
    NO_GPUS = "without_gpus"
    NOT_RUN = "not_run"


class Damaged(ValueError):
    """Its text ends the sentence "FILE:LINE: ..." for the user."""


CUT_OFF = "the record is cut off"
RUN_TOGETHER = "two records run together; the first may have been cut off"


class Format(ABC):
    """Reads one file."""

    name: ClassVar[str]
    # As `model.usage.SYSTEMS` stores it.
    system: ClassVar[str]
    # A line that starts with one of these is passed over. DOS tools end a file with Ctrl-Z.
    comment_marks: ClassVar[str] = "#\x1a"

    def __init__(self, options: ImportOptions) -> None:
        self.options = options
        self.target = options.target or self.system
        # What had to be assumed, and for how many jobs.
        self.assumed: Counter[str] = Counter()

    @staticmethod
    @abstractmethod
    def recognises(head: str) -> bool:
        """`head` is the start of a file, whose first lines may be damaged."""

    def records(self, blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
        """Each record with the number of its first line, or `Damaged` in its place. Here they are lines."""
        for number, line in enumerate(_lines(blocks), 1):
            if len(line) >= LONGEST_RECORD:
                yield number, Damaged(f"the line is longer than the limit of {LONGEST_RECORD >> 20} MiB")
                continue
            if "\0" in line:
                # A crash leaves zeros where the last writes should be, and the next record follows them.
                yield number, Damaged("part of the log is overwritten with NUL bytes")
                line = line.rpartition("\0")[2]
            if (line := line.lstrip()) and line[0] not in self.comment_marks:
                yield number, line

    @abstractmethod
    def parse(self, record: Any) -> RunUsage | Skipped | None:
        """None for a record that is not of a job's run. Any error in taking it apart counts as damage."""


def _lines(blocks: Iterator[str]) -> Iterator[str]:
    """Each with its line end, which the last may lack. Of one that is too long, only the start is kept."""
    unfinished = ""
    for block in blocks:
        *lines, last = block.split("\n")
        for line in lines:
            yield f"{unfinished}{line}\n"
            unfinished = ""
        if len(unfinished) < LONGEST_RECORD:
            unfinished += last
    if unfinished:
        yield unfinished


def json_line(line: str) -> Any:
    """msgspec is quicker, but refuses some of what json takes, such as a name that is not UTF-8."""
    try:
        return msgspec.json.decode(line)
    except (ValueError, msgspec.DecodeError):
        return json.loads(line)


def held(gpus: float, model: str | None = None, mics: float = 0) -> tuple[HeldDevices, ...]:
    cards = (HeldDevices(model, gpus),) if gpus else ()
    return (*cards, HeldDevices(None, mics, "mic")) if mics else cards


def clock_seconds(text: str) -> float:
    """From `[[[DAYS-]HOURS:]MINUTES:]SECONDS`."""
    if text.isdecimal():
        return float(text)
    days, _, clock = text.rpartition("-")
    seconds = 0.0
    for part in clock.split(":"):
        seconds = seconds * 60 + float(part)
    return seconds + int(days) * 86400 if days else seconds
