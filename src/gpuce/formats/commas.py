"""Cutting a parameter's text into values, at the commas that are not part of one."""

from __future__ import annotations

import re

_PAIRS = {"(": ")", "[": "]", "{": "}"}
_SPECIAL = re.compile(r"""\\[,()\[\]{}]|[,()\[\]{}"']""")
# A quote counts only if its partner ends a value. So `'90s,'80s` is two values.
_QUOTED = re.compile(r"""("[^"]*+"|'[^']*+')(?=\s*+(?:[,:)\]}]|\Z))""")
_COMMA = re.compile(r"(?<!\\),")


def split_values(text: str) -> list[str]:
    """Brackets and quotes stay in the values. Spaces beside a comma go, and so does a last comma."""
    if not _COMMA.search(text):
        return [text]
    values, start, position = [], 0, 0
    awaited: list[str] = []
    while found := _SPECIAL.search(text, position):
        mark, before, position = found[0], text[max(position - 1, 0) : found.start()].rstrip(), found.end()
        if mark in _PAIRS:
            awaited.append(_PAIRS[mark])
        elif mark in _PAIRS.values():
            if not awaited or awaited.pop() != mark:
                raise _unbalanced(mark)
        elif mark == "," and not awaited:
            values.append(text[start : found.start()].strip())
            start = position
        elif mark in ("'", '"'):
            opens_value = before in ("", ",") or (bool(awaited) and before[-1] in ",:=([{")
            if opens_value and (quoted := _QUOTED.match(text, found.start())):
                position = quoted.end()
    if awaited:
        raise _unbalanced(next(opening for opening, closing in _PAIRS.items() if closing == awaited[-1]))
    return [*values, last] if (last := text[start:].strip()) else values


def split_at_every_comma(text: str) -> list[str]:
    return _COMMA.split(text)


def _unbalanced(bracket: str) -> ValueError:
    return ValueError(
        f"a {bracket} has no partner, so it is unclear which commas divide the values; "
        "add the partner, write \\, for a comma within a value, or list the values in a job file"
    )
