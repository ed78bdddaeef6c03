"""Reading a large request a little at a time, and refusing it as soon as it is past a limit.

`json.loads` would keep the interpreter for seconds, in a thread too, and could make gigabytes of a few megabytes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from gpuce.model.errors import TooLarge
from gpuce.model.units import format_size
from gpuce.system.slices import in_slices

SMALL_BYTES = 64 << 10
MOST_BYTES = 128 << 20
_DEEPEST = 16
# A list or a table takes the memory of several short texts.
_VALUES_FOR_A_CONTAINER = 4
_VALUES_AT_ONCE = 64
_SIGN = re.compile(r"[ \t\r]*([\[\]{}:,]?)[ \t\r]*")
_DECODER = json.JSONDecoder()


class _Limit(NamedTuple):
    size: int
    values: int
    longest_text: int = 128 << 10


_A_JOBS_OWN = _Limit(16 << 20, 500_000)
# The parameters that may be large. All else in a request must be small, taken together.
_LARGE = {
    **dict.fromkeys(["command", "options", "file_variables", "sandbox", "context", "environ"], _A_JOBS_OWN),
    **dict.fromkeys(["lines", "commands"], _Limit(MOST_BYTES, 1_100_000)),
    "params": _Limit(MOST_BYTES, 2_000_000, longest_text=16 << 20),
    **dict.fromkeys(["table", "batch"], _Limit(MOST_BYTES, 2_100_000)),
    # JSON takes up to six characters for each of a script's bytes. Its own limit is checked when it is read.
    "script": _Limit(32 << 20, 1000, longest_text=8 << 20),
    "ids": _Limit(16 << 20, 1_000_000, longest_text=100),
    "keys": _Limit(1 << 20, 20_000),
}


async def decode(line: bytes | bytearray) -> Any:
    """Raises TooLarge, or ValueError for what is not JSON."""
    if len(line) <= SMALL_BYTES:
        return json.loads(line)
    reader = _Reader(line.decode("ascii"))
    async for _ in in_slices(reader.steps()):
        pass
    return reader.result


class _Part:
    """One parameter, or the rest of the request, and how much of it has been read."""

    def __init__(self, name: str, limit: _Limit) -> None:
        self._name, self._limit = name, limit
        self._size = self.values = 0

    def count(self, size: int, value: object = None, values: int = 1) -> None:
        self._size += size
        self.values += values
        limit = self._limit
        if self._size > limit.size:
            raise TooLarge(f"{self._name} is past the limit of {format_size(limit.size)}")
        if self.values > limit.values:
            raise TooLarge(f"{self._name} is past the limit of {limit.values:,} values")
        if type(value) is str and len(value) > limit.longest_text:
            longest = f"{limit.longest_text >> 10:,} KiB" if limit.longest_text >> 10 else "an id"
            raise TooLarge(f"{self._name} has a piece of text that is longer than {longest}")


class _Reader:
    def __init__(self, text: str) -> None:
        self.result: Any = None
        self._text, self._place = text, 0
        self._parts: dict[str, _Part] = {}
        self._read = 0

    def steps(self) -> Iterator[None]:
        rest = _Part("the request, apart from its job and its ids,", _Limit(SMALL_BYTES, SMALL_BYTES))
        self.result = yield from self._value(rest, ())
        if self._place < len(self._text):
            raise ValueError("more follows the request")

    def _value(self, part: _Part, path: tuple[object, ...]) -> Generator[None, None, Any]:
        if len(path) > _DEEPEST:
            raise TooLarge(f"the request nests deeper than the limit of {_DEEPEST}")
        if len(path) == 2 and path[0] == "arguments" and (name := str(path[1])) in _LARGE:
            part = self._parts.setdefault(name, _Part(f"the request's `{name}`", _LARGE[name]))
        self._read += 1
        if not self._read % _VALUES_AT_ONCE:
            yield
        if not (opening := self._take("[{")):
            value = self._single(part)
            if type(value) is str and len(value) > SMALL_BYTES // _VALUES_AT_ONCE:
                yield
            return value
        part.count(1, values=_VALUES_FOR_A_CONTAINER)
        closing, items, table = "]" if opening == "[" else "}", [], {}
        more = not self._take(closing)
        while more:
            if opening == "[":
                items.append((yield from self._value(part, (*path, None))))
            elif self._text.startswith('"', self._place):
                key = self._single(part)
                self._expect(":")
                table[key] = yield from self._value(part, (*path, key))
            else:
                raise ValueError("a key is not text")
            more = self._expect("," + closing) == ","
        return items if opening == "[" else table

    def _single(self, part: _Part) -> Any:
        """A text, a number, a boolean or null."""
        start = self._place
        value, self._place = _DECODER.raw_decode(self._text, start)
        part.count(self._place - start, value)
        return value

    def _take(self, signs: str) -> str:
        """The next sign, if it is one of these. Spaces are passed in any case."""
        found = _SIGN.match(self._text, self._place)
        assert found is not None
        taken = found[1] and found[1] in signs
        self._place = found.end() if taken else found.start(1)
        return found[1] if taken else ""

    def _expect(self, signs: str) -> str:
        if not (sign := self._take(signs)):
            raise ValueError(f"one of {signs} is missing")
        return sign
