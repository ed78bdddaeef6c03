"""Cards, rows and logs as lines of a given width. Users' text is made printable here, and is never read as markup."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from gpuce.api.listing import ListingRow, SweepView
from gpuce.api.types import DeviceView, JobView
from gpuce.cli.cardtext import card_cells
from gpuce.cli.output import printable
from gpuce.cli.rowtext import (
    ended_share,
    mishaps,
    pairs,
    place_of,
    row_gpus,
    row_note,
    row_state,
    row_time,
    row_view,
    time_left,
)
from gpuce.cli.top.sources import LogLine, QueueLine, QueueState
from gpuce.model.units import counted

GREEN, BLUE, YELLOW, RED, GREY = "#9ece6a", "#7dcfff", "#e0af68", "#f7768e", "#8b93b8"
_TRACK, _CHOSEN, _STDERR = "#3b4261", "on #2e3c64", "#e6c3a5"
_COLOURS = {
    **dict.fromkeys(["succeeded", "free"], GREEN),
    **dict.fromkeys(["running", "allocated"], BLUE),
    **dict.fromkeys(["waiting", "held", "suspended", "busy"], YELLOW),
    **dict.fromkeys(["failed", "lost", "unhealthy", "unreachable"], RED),
}
_WARM, _HOT = 80, 90
# In columns. The more there are, the more bars are drawn.
_NARROW, _WIDE = 70, 96
_WIDEST_CELL, _LEAST_CELL, _LEAST_NOTE, _LONGEST_TEXT = 28, 8, 20, 2000
_CONSOLE = Console()

# Pieces of text with their styles.
Cell = tuple[tuple[str, str], ...]


def cell(text: object, style: str = "") -> Cell:
    return ((printable("" if text is None else str(text)[:_LONGEST_TEXT]), style),)


def counts_cell(counts: Mapping[str, int]) -> Cell:
    states = sorted(filter(counts.get, counts), key=lambda state: state != "running")
    return _with_commas([cell(f"{counts[state]:,} {state}", _colour(state)) for state in states])


def _with_commas(cells: Sequence[Cell]) -> Cell:
    return tuple(piece for one in cells if one for piece in ((", ", GREY), *one))[1:]


def title(name: str, *details: Cell) -> Text:
    pieces = (piece for one in details if one for piece in (("  ", ""), *one))
    return Text.assemble(" ", *cell(name, "bold"), *pieces, " ")


def paragraph(text: str, style: str, width: int) -> list[Text]:
    return list(_wrapped(printable(text[:_LONGEST_TEXT]), style, width))


def cards_title(devices: Sequence[DeviceView]) -> Text:
    targets = ",".join(dict.fromkeys(device["target"] for device in devices))
    where = "" if targets in ("", "local") else f" on {targets}"
    return title(f"Cards{where}", counts_cell(Counter(device["state"] for device in devices)))


def card_lines(devices: Sequence[DeviceView], width: int, headed: bool) -> list[Text]:
    """Of a cluster's many, those with this queue's jobs come first, and then the free ones."""
    if devices[0]["target"] != "local":
        devices = sorted(devices, key=lambda device: (not device["jobs"], device["state"] != "free"))
    meter = 0 if width < _NARROW else 5 if width < _WIDE else 8
    several = len({device["target"] for device in devices}) > 1
    rows = [{"ON": cell(device["target"] if several else ""), **_card(device, meter)} for device in devices]
    header = {name: cell(name if any(_width(row[name]) for row in rows) else "", GREY) for name in rows[0]}
    return _table([header] * headed + rows, width, shrinking={"MODEL", "NODE", "QUEUES"})


def _card(device: DeviceView, meter: int) -> dict[str, Cell]:
    words, heat = card_cells(device), device["temperature"] or 0
    used, size = device["memory_used_bytes"], device["memory_bytes"]
    load, memory = cell(words["LOAD"] and words["LOAD"].rjust(4)), cell(words["MEMORY"])
    if meter and device["utilization"] is not None:
        load = (*_bar([(device["utilization"], GREEN)], meter), *cell(" "), *load)
    if meter > 5 and used is not None and size:
        memory = (*_bar([(used / size, BLUE)], meter), *cell(" "), *memory)
    return {
        "NODE": cell(words["NODE"]),
        "QUEUES": cell(words["QUEUES"], GREY),
        "GPU": cell(words["GPU"], "bold"),
        "MODEL": cell(re.sub(r"^(NVIDIA|AMD|Intel(\(R\))?) (GeForce |Instinct )?", "", words["MODEL"] or "")),
        "LOAD": load,
        "MEMORY": memory,
        "TEMP": cell(words["TEMP"], RED if heat >= _HOT else YELLOW if heat >= _WARM else GREY),
        "STATE": cell(device["state"], _colour(device["state"])),
        "NOTE": cell((device["reason"] or "").removeprefix("held by "), GREY),
    }


def queue_lines(state: QueueState, opened: Collection[str], chosen: str | None, width: int) -> list[Text]:
    """A header, and a line for each of the state's."""
    rows = [_row(line, line.row, line.key in opened, width) for line in state.lines if line.row]
    # These are left out where they would say nothing.
    same = {"USER"} if len({row["USER"] for row in rows}) < 2 else set()
    same |= {"ON"} if all(row["ON"] == cell("local") for row in rows) else set()
    rows = [{name: one for name, one in row.items() if name not in same} for row in rows]
    header = {name: cell("  ID" if name == "ID" else name, GREY) for name in (rows[0] if rows else ["ID"])}
    drawn = iter(_table([header, *rows], width, shrinking={"NAME", "USER", "ON"}))
    lines = [next(drawn)]
    for line in state.lines:
        more = f"   {'  ' * bool(line.parent)}... {line.left_out}"
        text = next(drawn) if line.row else _joined(cell(set_cell_size(more, width), GREY))
        if line.key == chosen:
            # The mark shows where there is no colour.
            text = Text.assemble((">", f"bold {BLUE}"), text[1:])
            text.stylize(_CHOSEN)
        lines.append(text)
    return lines


def _row(line: QueueLine, row: ListingRow, is_open: bool, width: int) -> dict[str, Cell]:
    job, subject = row["job"], row_view(row)
    sign = "    " if line.parent else "  " if job else "- " if is_open else "+ "
    state = row_state(row)
    return {
        "ID": cell(sign, GREY) + cell(line.key, "" if job else "bold"),
        "USER": cell(subject["user"]),
        "NAME": cell(subject["name"]),
        "STATE": cell(state, _colour(state)),
        "ON": cell(place_of(subject)),
        "GPUS": cell(row_gpus(row)),
        "TIME": cell(row_time(row)),
        "NOTE": _progress(row["sweep"], width) if row["sweep"] else cell(row_note(row), GREY),
    }


def _progress(sweep: SweepView, width: int) -> Cell:
    """What matters most comes first, since a narrow terminal cuts it."""
    left = time_left(sweep, terse=width < _WIDE)
    parts = cell(ended_share(sweep)), counts_cell(mishaps(sweep)), cell(left, GREY) if left else ()
    return (_sweep_bar(sweep, 10) + cell(" ") if width >= _WIDE else ()) + _with_commas(parts)


def _sweep_bar(sweep: SweepView, width: int) -> Cell:
    order = "succeeded", "failed", "lost", "cancelled", "running", "suspended"
    counts, total = sweep["counts"], max(sweep["count"], 1)
    return _bar([(counts.get(state, 0) / total, _colour(state)) for state in order], width)


def describe(row: ListingRow) -> str:
    """Such as `job 14 (train.py lr=0.1)`."""
    what = f"job {row['id']}" if row["job"] else f"sweep:{row['id']}"
    about = f"{row_view(row)['name']} {pairs(row['job']['params']) if row['job'] else ''}".strip()
    return printable(f"{what} ({about[:200]})" if about else what)


def sweep_lines(sweep: SweepView, width: int) -> list[Text]:
    left = time_left(sweep)
    counts = counts_cell(sweep["counts"]) + cell(left and f"; {left}")
    varied = f" over {', '.join(sweep['params'])}" if sweep["params"] else ""
    lines = [_joined(cell(" ") + _sweep_bar(sweep, width - 2)), _joined(cell(" ") + counts)]
    if sweep["reason"]:
        lines += paragraph(f"the next job: {sweep['reason']}", YELLOW, width)
    said = f"{counted(sweep['count'], 'job')}{varied}. Enter lists them; choose one for its log."
    return lines + paragraph(said, GREY, width)


def log_lines(log: Sequence[LogLine], width: int) -> list[Text]:
    return [one for stream, text in log for one in _wrapped(text, _STDERR * (stream == "stderr"), width)]


def remark_lines(job: JobView, width: int) -> list[Text]:
    """They follow the log, where they are always in sight."""
    lines = [
        one for warning in job["warnings"][:3] for one in paragraph(f"warning: {warning}", YELLOW, width)
    ]
    if job["reason"]:
        lines += paragraph(f"{job['state']}: {job['reason']}", f"bold {_colour(job['state'])}", width)
    return lines


def _colour(state: str) -> str:
    return _COLOURS.get(state.partition(" ")[0], GREY)


def _bar(shares: Sequence[tuple[float, str]], width: int) -> Cell:
    """The rest has a thinner line, for where there is no colour."""
    pieces, filled, total = [], 0, 0.0
    for share, colour in shares:
        total += share
        # Even one failure in a thousand shows, and the successes beside it.
        length = min(max(round(total * width) - filled, colour in (RED, GREEN) and share > 0), width - filled)
        pieces.append(("━" * length, colour))
        filled += length
    return (*pieces, ("─" * (width - filled), _TRACK))


def _table(rows: Sequence[Mapping[str, Cell]], width: int, shrinking: Collection[str]) -> list[Text]:
    """The last column has the room that is left. One that is empty is left out."""
    *names, last = rows[0]
    widths = {name: min(max(_width(row[name]) for row in rows), _WIDEST_CELL) for name in names}
    widths = {name: size for name, size in widths.items() if size}
    while (left := width - 1 - sum(widths.values()) - 2 * len(widths)) < _LEAST_NOTE:
        if not (wide := [name for name in shrinking if widths.get(name, 0) > _LEAST_CELL]):
            break
        widths[max(sorted(wide), key=widths.__getitem__)] -= 1
    widths[last] = max(left, 1)
    return [_table_line(tuple((row[name], size) for name, size in widths.items())) for row in rows]


@lru_cache(1024)
def _width(one: Cell) -> int:
    return sum(cell_len(text) for text, _ in one)


def _joined(one: Cell) -> Text:
    return Text.assemble(*one)


@lru_cache(1024)
def _table_line(cells: tuple[tuple[Cell, int], ...]) -> Text:
    texts = [_joined(one) for one, _ in cells]
    for text, (_, size) in zip(texts, cells, strict=True):
        text.truncate(size, overflow="ellipsis", pad=True)
    return Text(" ") + Text("  ").join(texts)


@lru_cache(2048)
def _wrapped(text: str, style: str, width: int) -> tuple[Text, ...]:
    line = _joined(((text, style),))
    parts = [line] if line.cell_len < width else line.wrap(_CONSOLE, width - 1, overflow="fold")
    return tuple(Text(" ") + part for part in parts)
