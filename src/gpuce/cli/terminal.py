"""Tables that fit the terminal. Only rich's measure of characters is used, since its console is slow to load."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress

from rich.cells import cell_len, set_cell_size

CLEAR_SCREEN = "\x1b[H\x1b[J"
GAP = 2
_BOLD, _DIM, _RED, _GREEN, _YELLOW, _CYAN = 1, 2, 31, 32, 33, 36
_COLOURS = {
    **dict.fromkeys(["succeeded", "free", "ok", "passed"], _GREEN),
    **dict.fromkeys(["running", "allocated"], _CYAN),
    **dict.fromkeys(["waiting", "held", "suspended", "busy", "warning"], _YELLOW),
    **dict.fromkeys(["failed", "lost", "unhealthy", "unreachable", "fault"], _RED),
    **dict.fromkeys(["cancelled", "drained"], _DIM),
}
# Any column but the last is cut to the first of these, and towards the others if room is short.
_WIDEST, _NARROW, _NARROWEST = 32, 13, 4
# With less room than this, the last column goes beneath the others, where it is not a tall sliver.
ROOM_FOR_LAST = 24


def screen_size() -> os.terminal_size:
    size = os.terminal_size((0, 0))
    with suppress(OSError, ValueError):
        size = os.get_terminal_size(sys.stdout.fileno())
    given = (os.environ.get(name, "") for name in ("COLUMNS", "LINES"))
    columns, lines = (int(text) if text.isdecimal() else 0 for text in given)
    return os.terminal_size((columns or size.columns or 80, lines or size.lines or 24))


def width_of(cells: Sequence[str]) -> int:
    """Of a column, with the gap after it."""
    return min(max(map(cell_len, cells)), _WIDEST) + GAP


def cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 1).rstrip() + "…"


def wrapped(text: str, width: int, whole_paths: bool = False) -> list[str]:
    if cell_len(text) <= width:
        return [text]
    lines: list[str] = []
    # A count stays with what it counts.
    for word in re.findall(r"(?:^| )((?:[0-9][0-9,]* (?=[a-z]))?[^ ]*)", text):
        if lines and cell_len(lines[-1]) + 1 + cell_len(word) <= width:
            lines[-1] += " " + word
            continue
        while cell_len(word) > width and not (whole_paths and word.startswith("/")):
            lines.append(set_cell_size(word, width).rstrip() or word[0])
            word = word[len(lines[-1]) :]
        lines.append(word)
    return lines


def fitted(
    header: Sequence[str] | None, cells: Sequence[Sequence[str]], state_column: int
) -> list[list[str]]:
    """The lines of each row, after those of the header. The cells must be printable. The last column wraps.

    With no header the rows are facts, and a long path is left for the terminal to fold, so that it can be copied.
    """
    rows, room = [header, *cells] if header else cells, screen_size().columns
    widths = [width_of(column) for column in zip(*rows, strict=True)][:-1]
    every = range(len(widths))
    # The first column and the state are what a reader goes by.
    others = [number for number in every[1:] if number != state_column % (len(widths) + 1)]
    for numbers, least in (every, _NARROW), (others, _NARROWEST):
        while numbers and sum(widths) - GAP > room:
            if widths[widest := max(numbers, key=widths.__getitem__)] <= least + GAP:
                break
            widths[widest] -= 1
    return [_lines(row, widths, room, state_column, header) for row in rows]


def _lines(
    row: Sequence[str], widths: list[int], room: int, state_column: int, header: Sequence[str] | None
) -> list[str]:
    is_header, whole_paths = row is header, header is None
    styles: list[int | None] = [_BOLD if is_header else None] * len(row)
    styles[state_column] = styles[state_column] or _COLOURS.get(
        row[state_column].partition(" ")[0].rstrip(":")
    )
    line = ""
    for cell, width, style in zip(row, widths, styles, strict=False):
        text = cut(cell, width - GAP)
        line += _styled(text, style) + " " * (width - cell_len(text))
    indent, last = sum(widths), row[-1]
    if not last or room - indent >= min(cell_len(last), ROOM_FOR_LAST):
        first, *rest = (
            _styled(part, styles[-1]) for part in wrapped(last, max(room - indent, 0), whole_paths)
        )
        return [(line + first).rstrip(), *(" " * indent + part for part in rest)]
    indent = min(widths[0] if widths else 0, room // 2)
    beneath = [] if is_header else wrapped(last, room - indent, whole_paths)
    return [line.rstrip(), *(" " * indent + _styled(part, _DIM) for part in beneath)]


def _styled(text: str, style: int | None) -> str:
    if not (style and text) or os.environ.get("NO_COLOR") or os.environ.get("TERM") in ("dumb", "unknown"):
        return text
    return f"\x1b[{style}m{text}\x1b[0m"
