"""A log's bytes as the text that a terminal would have been left showing."""

from __future__ import annotations

import re

_LONGEST_LINE = 2000
# Colours and cursor moves, titles and links, and the short sequences.
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -/]*[0-~])")
# The control characters that are left, and those that turn text around.
_UNSEEN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def plain_lines(data: bytes) -> list[str]:
    """A progress bar leaves only its last state, and a very long line only its start."""
    return list(map(_plain, data.decode(errors="replace").removesuffix("\n").split("\n"))) if data else []


def _plain(line: str) -> str:
    if not line.isprintable():
        # Keras goes back over its bar with backspaces.
        states = re.split("[\r\b]+", _ESCAPES.sub("", line))
        line = next((state for state in reversed(states) if state.strip()), "")
        line = _UNSEEN.sub("", line[: _LONGEST_LINE + 1].expandtabs())
    return line.rstrip() if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "..."
