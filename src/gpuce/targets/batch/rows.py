"""Telling a scheduler's rows from text that looks like them.

Some schedulers print a job's name and variables unescaped. A row that such text adds is for a job that is listed
already, or that was not asked for, or that the scheduler says it does not have. Nothing then tells which lines are
the scheduler's own, so the whole listing is unreadable, and its jobs are asked about apart.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from gpuce.targets.batch.scheduler import Status
from gpuce.targets.batch.shell import Shell, Unreadable

T = TypeVar("T")

# A job's number in a complaint, unless that is about only one of its tasks.
_NUMBER = re.compile(r"(?<![\w.\[-])\d+(?!\d*\[\d)")
_TAG = re.compile(r"g[0-9a-f]{13}")
# The reason of a job whose own text makes its listing unreadable.
SPOILT = "its name or variables look like a row of the listing"
_Ask = Callable[[T, Shell, Sequence[str]], dict[str, Status]]


class _Spoilt(Unreadable):
    """The reply does list jobs, and has these of gpuce's tags."""

    def __init__(self, message: str, tags: list[str]) -> None:
        super().__init__(message)
        self.tags = tags


@contextmanager
def reading(reply: str, has_heading: bool = False) -> Iterator[None]:
    """Around the parsing of a listing, for `around_spoilt`. Its heading or a tag shows that it is one at all."""
    try:
        yield
    except Unreadable as error:
        if (tags := _TAG.findall(re.sub(r"\n\s+", "", reply))) or has_heading:
            raise _Spoilt(str(error), tags) from None
        raise


def around_spoilt(status: _Ask[T]) -> _Ask[T]:
    """Halves a spoilt listing until the job that spoils it is alone. That one can still be cancelled by its tag."""

    def whole(scheduler: T, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        try:
            return status(scheduler, shell, ids)
        except _Spoilt as error:
            if len(numbers := sorted(set(map(_number, ids)))) == 1:
                return dict.fromkeys(ids, Status("unknown", SPOILT, label=" ".join(set(error.tags))))
        first = set(numbers[: len(numbers) // 2])
        found: dict[str, Status] = {}
        for side in True, False:
            half = [native_id for native_id in ids if (_number(native_id) in first) is side]
            try:
                found |= whole(scheduler, shell, half)
            except Unreadable as error:
                found |= dict.fromkeys(half, Status("unknown", unanswered=str(error)))
        return found

    return whole


def once_each(source: str, rows: Iterable[tuple[str, T]]) -> dict[str, T]:
    found: dict[str, T] = {}
    for native_id, row in rows:
        if native_id in found:
            raise _suspect(source, native_id, "twice")
        found[native_id] = row
    return found


def require_asked(source: str, listed: Iterable[str], asked: Iterable[str], denials: Iterable[str]) -> None:
    """Ids are as in `7`, `7[2]` or `7[2].head`. `denials` are the scheduler's words for jobs that it lacks."""
    wanted = {_number(native_id) for native_id in asked}
    denied = {number for line in denials for number in _NUMBER.findall(line)}
    found = once_each(source, ((native_id.partition(".")[0], None) for native_id in listed))
    for native_id in found:
        if (number := _number(native_id)) not in wanted:
            raise _suspect(source, native_id, "unasked")
        if number in denied:
            raise _suspect(source, native_id, "and also says that it has no such job")
        if number != native_id and number in found:
            raise _suspect(source, number, "both alone and as an array")


def from_json(text: str, decisive: Callable[[str], bool]) -> Any:
    """Raises ValueError if an object has one of the decisive keys twice."""

    def checked(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs if decisive(key)]
            if len(set(keys)) < len(keys):
                raise ValueError("a key comes twice")
        return fields

    return json.loads(text, strict=False, object_pairs_hook=checked)


def _number(native_id: str) -> str:
    return native_id.partition(".")[0].partition("[")[0]


def _suspect(source: str, native_id: str, how: str) -> Unreadable:
    return Unreadable(
        f"{source} lists the job {native_id} {how}; some job's name or variables may look like a row"
    )
