"""Printing: colour and fitted tables on a terminal, plain text in a pipe."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Mapping, Sequence

_COLOURS = {
    **dict.fromkeys(["succeeded", "free", "ok", "passed"], "green"),
    **dict.fromkeys(["running", "allocated"], "cyan"),
    **dict.fromkeys(["waiting", "held", "suspended", "busy", "warning"], "yellow"),
    **dict.fromkeys(["failed", "lost", "unhealthy", "fault"], "red"),
    **dict.fromkeys(["cancelled", "drained"], "dim"),
}
# On a terminal, any column but the last is cut to this width.
_WIDEST = 32


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None))


def note(message: str) -> None:
    print(f"gpuce: {printable(message)}", file=sys.stderr, flush=True)


def warn(warnings: Sequence[str]) -> None:
    for warning in warnings:
        note(f"warning: {warning}")


def printable(text: str) -> str:
    """Users' text must not move the cursor or start a new row."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1].replace("\\udc", "\\x") for c in text)


def print_table(
    header: Sequence[str] | None, rows: Sequence[Sequence[object]], state_column: int = -1
) -> None:
    """The last column is the one that wraps. None is shown as a dash."""
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    if sys.stdout.isatty():
        _print_for_terminal(header, cells, state_column)
        return
    lines = [header, *cells] if header else cells
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def _print_for_terminal(header: Sequence[str] | None, cells: list[list[str]], state_column: int) -> None:
    from rich.cells import cell_len
    from rich.console import Console
    from rich.text import Text

    console = Console()
    rows = [header, *cells] if header else cells
    widths = [min(max(map(cell_len, column)), _WIDEST) + 2 for column in zip(*rows, strict=True)][:-1]
    while sum(widths) > console.width and max(widths) > _WIDEST // 3:
        widths[widths.index(max(widths))] -= 1
    for row in rows:
        texts = [Text(cell, "bold" if row is header else "") for cell in row]
        texts[state_column].stylize(_colour(row[state_column]))
        line, last = Text(), texts.pop()
        for text, width in zip(texts, widths, strict=True):
            text.truncate(width - 2, overflow="ellipsis", pad=True)
            line += text + "  "
        indent = sum(widths)
        if console.width - indent < min(last.cell_len, _WIDEST):
            # Beside the others it would be a tall sliver, so it goes beneath them.
            indent = widths[0]
            line.rstrip()
            line += "" if row is header else "\n" + " " * indent
            last = Text("" if row is header else last.plain, "dim")
        line += Text("\n" + " " * indent).join(last.wrap(console, max(console.width - indent, 1)))
        console.print(line, soft_wrap=True)


def _colour(cell: str) -> str:
    return _COLOURS.get(cell.partition(" ")[0].rstrip(":"), "")


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)


def epoch(stamp: str) -> float:
    """A time of the JSON, in seconds since 1970."""
    from datetime import datetime  # It would add 3% to `submit`.

    return datetime.fromisoformat(stamp).timestamp()


def local_time(stamp: str) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(epoch(stamp)))
