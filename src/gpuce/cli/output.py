"""Printing: colour and fitted tables on a terminal, plain text in a pipe."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Mapping, Sequence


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
        from gpuce.cli.terminal import fitted

        for lines_of_row in fitted(header, cells, state_column):
            print("\n".join(lines_of_row))
        return
    lines = [header, *cells] if header else cells
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)


def epoch(stamp: str) -> float:
    """A time of the JSON, in seconds since 1970."""
    from datetime import datetime  # It would add 3% to `submit`.

    return datetime.fromisoformat(stamp).timestamp()


def local_time(stamp: str) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(epoch(stamp)))
