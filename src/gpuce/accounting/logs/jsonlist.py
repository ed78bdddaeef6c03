"""The objects of a JSON list of any length, one at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from gpuce.accounting.logs.format import LONGEST_RECORD, Damaged
from gpuce.formats.text import BLOCK_BYTES

_NEXT = re.compile(r"[^\s,]")
_FIRST_KEY = re.compile(r'\{\s*"\w*"|.')
_decode = json.JSONDecoder().raw_decode


def objects(blocks: Iterator[str], opening: str, shape: Any = Any) -> Iterator[tuple[int, Any]]:
    """Of each list whose start matches `opening`, with their lines. `Damaged` stands for one that is.

    Keys that `shape` lacks may be left out, which is much quicker.
    """
    window, decoder = _Window(blocks), msgspec.json.Decoder(shape)
    while found := window.find(re.compile(opening)):
        window.move(found.end())
        while (found := window.find(_NEXT)) and found[0] != "]":
            line_start = window.text.rfind("\n", max(window.at - 80, 0), window.at)
            indent = window.text[line_start : window.at] if line_start >= 0 else ""
            try:
                yield window.line, window.take(decoder, indent + "}")
            except (ValueError, RecursionError):
                yield window.line, Damaged("the record is cut off, or is not JSON")
                # The next record is indented as this one is, or else starts as it does.
                key = _FIRST_KEY.match(window.text, window.at)
                window.move(window.at + 1)
                start = indent + "{" if indent.isspace() else key[0] if key else "{"
                if not window.find(_literal(start)):
                    return
        if not found:
            yield window.line, Damaged("the list is cut off")


@lru_cache(16)
def _literal(text: str) -> re.Pattern[str]:
    """Among so many spaces, a pattern is found sooner than by `str.find`."""
    return re.compile(re.escape(text))


class _Window:
    """The part of the text that is in memory, and a place in it."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks
        self.text, self.at, self.line = "", 0, 1

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def find(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Moves to the next match, which must be short."""
        while not (found := pattern.search(self.text, self.at)):
            self.move(max(self.at, len(self.text) - 200))
            if not self._extend():
                return None
        self.move(found.start())
        return found

    def take(self, decoder: msgspec.json.Decoder[Any], closing: str) -> Any:
        """msgspec is quicker, but must be told where the value ends, and `closing` is only a guess at it."""
        if len(self.text) - self.at < BLOCK_BYTES // 4:
            self._extend()
        if len(closing) > 1 and (found := _literal(closing).search(self.text, self.at)):
            with suppress(ValueError, msgspec.DecodeError):
                value = decoder.decode(self.text[self.at : found.end()])
                self.move(found.end())
                return value
        while True:
            try:
                value, end = _decode(self.text, self.at)
            except ValueError:
                if len(self.text) - self.at > LONGEST_RECORD or not self._extend():
                    raise
            else:
                self.move(end)
                return value

    def _extend(self) -> bool:
        if more := next(self._blocks, ""):
            kept = min(self.at, 80)
            self.text, self.at = self.text[self.at - kept :] + more, kept
        return bool(more)
