"""Following a batch job's time limit, which may be changed in its scheduler.

The daemon leaves word of a change that it sees. Since it may be late or down, the shepherd also asks the
scheduler before it acts on the limit.
"""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from gpuce.model.units import MAX_SECONDS
from gpuce.shepherd.asking import output_of
from gpuce.shepherd.background import Background

# Schedulers count whole minutes, so a job's own limit may be this much shorter than theirs.
_ROUNDING = 60
_ANSWER_SECONDS = 10
# Slurm gives a job with no limit a year.
_AS_GOOD_AS_NEVER = 364 * 86400
# An answer stands for this long.
_FRESH_SECONDS = 1.0


class LimitReport(NamedTuple):
    limit: float
    # How much of it the scheduler has counted, if it says.
    used: float | None


def followed(asked: float, listed: float) -> float:
    """The limit of a job that asked for one, and for which its scheduler lists another."""
    return asked if 0 <= listed - asked < _ROUNDING else listed


def seconds_in(word: str) -> float | None:
    """From seconds, `[[DAYS-]HOURS:]MINUTES:SECONDS` or `UNLIMITED`."""
    if word == "UNLIMITED":
        return MAX_SECONDS
    if not (clock := re.fullmatch(r"(?:(?:(?:(\d+)-)?(\d+):)?(\d+):)?(\d+)", word)):
        return None
    return sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1)))


def end_in(variable: str) -> float | None:
    """From the value of a scheduler's `end_variable`."""
    if not (variable.isascii() and variable.isdecimal()):
        return None
    return inf if int(variable) - time.time() > _AS_GOOD_AS_NEVER else int(variable)


class Asker:
    """Runs a scheduler's `limit_command` without keeping the supervisor waiting."""

    def __init__(self, command: str, environ: Mapping[str, str]) -> None:
        self._command = command
        self._environ = environ
        self._asking = Background()
        self._answer: LimitReport | None = None
        self._answered_at = -inf

    def has_asked(self) -> bool:
        """Whether it has just done so, with or without success. If not, it sets about it."""
        if time.monotonic() - self._answered_at < _FRESH_SECONDS:
            return True
        self._asking.start(self._ask)
        return False

    def take_answer(self) -> LimitReport | None:
        answer, self._answer = self._answer, None
        return answer

    def end(self) -> float | None:
        """When the scheduler will end the job, in seconds since 1970. This waits for the answer."""
        self._asking.wait()
        self._asking.start(self._ask)
        self._asking.wait()
        if (answer := self.take_answer()) is None or answer.used is None:
            return None
        return inf if answer.limit > _AS_GOOD_AS_NEVER else time.time() + answer.limit - answer.used

    def _ask(self) -> None:
        try:
            output = output_of(self._command, self._environ, _ANSWER_SECONDS)
            limit, used, *_ = *map(seconds_in, output.split()), None, None
            self._answer = LimitReport(limit, used) if limit else None
        finally:
            self._answered_at = time.monotonic()
