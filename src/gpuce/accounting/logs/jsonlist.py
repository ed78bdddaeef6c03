"""The objects of a JSON list of any length, one at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from gpuce.accounting.logs.format import LONGEST_RECORD, Damaged

_CHUNK = 1 << 18
_NEXT = re.compile(r"[^\s,]")
_FIRST_KEY = re.compile(r'\{\s*"\w*"|.')
_decode = json.JSONDecoder().raw_decode


def objects(text: TextIO, opening: str) -> Iterator[tuple[int, Any]]:
    """Of each list whose start matches `opening`, with their lines. `Damaged` stands for one that is."""
    window = _Window(text)
    while found := window.find(re.compile(opening)):
        window.move(found.end())
        while (found := window.find(_NEXT)) and found[0] != "]":
            before = window.text[max(found.start() - 80, 0) : found.start()]
            try:
                yield window.line, window.take()
            except (ValueError, RecursionError):
                yield window.line, Damaged("the record is cut off, or is not JSON")
                # The next record is indented as this one is, or else starts as it does.
                indent = re.search(r"\n *\Z", before)
                key = _FIRST_KEY.match(window.text, window.at)
                window.move(window.at + 1)
                if not window.find(
                    re.compile(indent[0] + r"\{" if indent else re.escape(key[0] if key else "{"))
                ):
                    return
        if not found:
            yield window.line, Damaged("the list is cut off")


class _Window:
    """The part of the text that is in memory, and a place in it."""

    def __init__(self, source: TextIO) -> None:
        self._source = source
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

    def take(self) -> Any:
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
        if more := self._source.read(_CHUNK):
            kept = min(self.at, 80)
            self.text, self.at = self.text[self.at - kept :] + more, kept
        return bool(more)
