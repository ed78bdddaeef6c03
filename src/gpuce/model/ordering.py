"""Putting jobs in the order of a parameter, or of a key of their results."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from gpuce.model.errors import Refused, suggestion

# Before a key of a result, where a parameter has the same name.
RESULT_PREFIX = "result."
_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_NOT_FINITE = "nan", "inf", "-inf", "infinity", "-infinity"
_DEEPEST = 4
_KEYS_REMEMBERED, _KEYS_NAMED = 1000, 30

# The kind of its value, that value, and its id.
Place = tuple[int, Any, int]


def is_number(text: str) -> bool:
    return len(text) < 400 and re.fullmatch(_NUMBER, text) is not None


def flattened(result: Mapping[str, Any] | None) -> dict[str, Any]:
    """`{"val": {"acc": 1}}` becomes `{"val.acc": 1}`."""

    def leaves(table: Mapping[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
        for key, value in table.items():
            if isinstance(value, dict) and value and depth < _DEEPEST:
                yield from leaves(value, f"{prefix}{key}.", depth + 1)
            else:
                yield prefix + key, value

    return dict(leaves(result or {}, "", 1))


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Ordering:
    """Numbers come first, then text, then the jobs that have no value, in either direction. Ties go by id."""

    def __init__(self, word: str) -> None:
        self.key, self.descending = word.removeprefix("-"), word.startswith("-")
        if not self.key:
            raise Refused("sort by what? Give a parameter, or a key of the jobs' results")
        self._found = self._has_seen_jobs = False
        self._other_keys: dict[str, None] = {}

    def place(self, job_id: int, params: Mapping[str, str], result: Mapping[str, Any] | None) -> Place:
        """To be sorted with `reverse=self.descending`."""
        values = flattened(result)
        if self.key.startswith(RESULT_PREFIX):
            values |= {RESULT_PREFIX + key: value for key, value in values.items()}
        values |= params
        self._has_seen_jobs, self._found = True, self._found or self.key in values
        if not self._found and len(self._other_keys) < _KEYS_REMEMBERED:
            self._other_keys |= dict.fromkeys([*params, *values])
        kind, value = _comparable(values.get(self.key))
        return (-kind, value, -job_id) if self.descending else (kind, value, job_id)

    def follows(self, place: Place, other: Place) -> bool:
        return place < other if self.descending else place > other

    def check(self) -> None:
        """Once every job has been given its place."""
        if self._found or not self._has_seen_jobs:
            return
        keys = [key[:60] for key in self._other_keys]
        named = ", ".join(map(ascii, islice(keys, _KEYS_NAMED))) + ", ..." * (len(keys) > _KEYS_NAMED)
        there_are = f"they have {named}" if keys else "they have no parameters, and no results so far"
        close = suggestion(self.key[:60], filter(str.isprintable, keys))
        raise Refused(f"none of these jobs has {self.key[:60]!r} to sort by; {there_are}{close}")


def _comparable(value: object) -> tuple[int, Any]:
    if isinstance(value, str) and (is_number(value) or value.lower() in _NOT_FINITE):
        value = int(value) if value.isdecimal() else float(value)
    if value is None or value == "" or value != value:  # A loss that has become NaN is no value.
        return 2, 0
    if isinstance(value, int | float) and not isinstance(value, bool):
        return 0, value
    return 1, as_text(value)
