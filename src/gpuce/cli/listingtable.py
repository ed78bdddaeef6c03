"""A listing's rows as a table on a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpuce.api.listing import ListingRow, SweepView
from gpuce.cli import terminal
from gpuce.cli.jobvalues import titles, values_of
from gpuce.cli.output import printable
from gpuce.cli.rowtext import (
    brief,
    place_of,
    row_gpus,
    row_id,
    row_note,
    row_state,
    row_time,
    row_view,
    standstill,
    sweep_note,
    sweep_summaries,
)
from gpuce.model.units import counted

# `why` and `show` have the whole of each.
_LONGEST_NOTE, _LONGEST_VALUE = 240, 20
# A name, a user and a host are cut no shorter than this to make room for the notes.
_SHORTEST = {"NAME": 16, "USER": 10, "ON": 12}
_LEFT_OUT_NAMED = 6

# Its title, and then a cell for each row.
_Column = list[str]


class ListingTable(NamedTuple):
    """Lines, each of which fits the terminal."""

    above: list[str]
    rows: list[list[str]]
    below: list[str]

    def lines(self) -> list[str]:
        return [*self.above, *(line for row in self.rows for line in row), *self.below]


def listing_table(
    rows: Sequence[ListingRow], sweep: SweepView | None, sort_key: str | None, shared: bool
) -> ListingTable:
    """Jobs that are sorted, or of one sweep, are there to be compared, and get a column for each of their values."""
    above = paragraph(_title(sweep)) if sweep else []
    if not rows:
        return ListingTable(above, [], [])
    sweeps = {row["job"] and row["job"]["sweep"] for row in rows}
    comparing = sort_key is not None or (len(sweeps) == 1 and None not in sweeps)
    columns = _fixed_columns(rows, comparing, sweep, shared)
    left_out: list[str] = []
    notes = _column("NOTE", [_note(row, sweep, comparing) for row in rows])
    if comparing:
        values, left_out = _value_columns(rows, sort_key, columns)
        columns += values
    else:
        _fit_notes(rows, columns, notes)
    notes[0] = "NOTE" if any(notes[1:]) else ""
    header, *cells = zip(*columns, notes, strict=True)
    title_lines, *lines = terminal.fitted(header, cells, state_column=header.index("STATE"))
    below = []
    if left_out:
        named = ", ".join(left_out[:_LEFT_OUT_NAMED]) + ", ..." * (len(left_out) > _LEFT_OUT_NAMED)
        below = paragraph(f"no room for {named}; --csv has every column")
    shown = [sweep, *(row["sweep"] for row in rows if row["group"] != "ended")]
    if hint := next((one["hint"] for one in shown if one and one.get("hint")), None):
        below += paragraph(f"hint: {hint}")
    return ListingTable(above + title_lines, lines, below)


def paragraph(text: str) -> list[str]:
    return terminal.wrapped(printable(text), terminal.screen_size().columns)


def _title(sweep: SweepView) -> str:
    name = f" ({sweep['name'][:60]})" if sweep["name"] else ""
    place = "" if place_of(sweep) == "local" else f" on {place_of(sweep)}"
    reason = f"; the next: {sweep['reason']}" if sweep["reason"] and "running" in sweep["counts"] else ""
    words = f"sweep:{sweep['id']}{name}, {counted(sweep['count'], 'job')}{place}: {sweep_note(sweep)}{reason}"
    return terminal.cut(words, 2 * _LONGEST_NOTE)


def _column(title: str, cells: Sequence[object]) -> _Column:
    return [
        printable(title),
        *("-" if cell is None else printable(str(cell)[: 2 * _LONGEST_NOTE]) for cell in cells),
    ]


def _fixed_columns(
    rows: Sequence[ListingRow], comparing: bool, sweep: SweepView | None, shared: bool
) -> list[_Column]:
    """A column that says nothing is left out."""
    views = list(map(row_view, rows))
    users, places = [view["user"] for view in views], list(map(place_of, views))
    names, gpus = [view["name"] or None for view in views], list(map(row_gpus, rows))
    wanted: dict[str, Sequence[object] | None] = {
        "ID": list(map(row_id, rows)),
        "USER": users if shared or len(set(users)) > 1 else None,
        # In a sweep, names differ only by the parameters, unless it is a file of commands.
        "NAME": None if sweep and (sweep["params"] or len(set(names)) == 1) else names,
        "STATE": list(map(row_state, rows)),
        "ON": None if set(places) == {place_of(sweep) if sweep else "local"} else places,
        "GPUS": None if comparing and len(set(gpus)) == 1 else gpus,
        "TIME": list(map(row_time, rows)),
    }
    return [_column(title, cells) for title, cells in wanted.items() if cells]


def _note(row: ListingRow, sweep: SweepView | None, comparing: bool) -> str:
    job, in_title = row["job"], (sweep and sweep["reason"]) or ""
    # The title may add when the next job starts.
    if job and job["state"] == "waiting" and f"{in_title};".startswith(f"{job['reason']};"):
        row = {**row, "job": {**job, "reason": None}}
    return terminal.cut(row_note(row, with_values=not comparing), _LONGEST_NOTE)


def _fit_notes(rows: Sequence[ListingRow], columns: list[_Column], notes: _Column) -> None:
    """Cuts names to make room for the notes, and then shortens each sweep's to one line."""
    sweeps = {place: row["sweep"] for place, row in enumerate(rows, 1) if row["sweep"]}
    usual = min(terminal.width_of(notes) - terminal.GAP, terminal.ROOM_FOR_LAST)
    _make_room(columns, max([usual, *(len(sweep_summaries(sweep)[-1]) for sweep in sweeps.values())]))
    for place, sweep in sweeps.items():
        notes[place] = _one_line(sweep, _room_beside(columns))


def _one_line(sweep: SweepView, room: int) -> str:
    """Only the reason is ever cut, so on a terminal too narrow for the counts they wrap."""
    summaries, reason = sweep_summaries(sweep), standstill(sweep)
    ending = f"; {printable(reason[:_LONGEST_NOTE])}" if reason else ""
    summary = next((one for one in summaries if len(one + ending) <= room), summaries[-1])
    return terminal.cut(summary + ending, max(room, len(summary) + bool(ending)))


def _room_beside(columns: Sequence[_Column]) -> int:
    return terminal.screen_size().columns - sum(map(terminal.width_of, columns))


def _make_room(columns: list[_Column], wanted: int) -> None:
    for title, shortest in _SHORTEST.items():
        for column in columns:
            if column[0] == title and (lacking := wanted - _room_beside(columns)) > 0:
                width = max(terminal.width_of(column) - terminal.GAP - lacking, shortest)
                column[:] = [terminal.cut(cell, width) for cell in column]


def _value_columns(
    rows: Sequence[ListingRow], sort_key: str | None, fixed: list[_Column]
) -> tuple[list[_Column], list[str]]:
    """Those that fit beside the fixed ones, and the titles of the rest."""
    values = [values_of(row["job"]) if row["job"] else {} for row in rows]
    named = titles(values)
    differing = {key for one in values for key, value in one.items() if value != values[0].get(key)}
    is_sorted_by = {
        key: sort_key in (title, f"result.{key[1]}" if key[0] else title) for key, title in named.items()
    }
    _make_room(fixed, terminal.screen_size().columns // 2)
    chosen, room = {}, _room_beside(fixed) + terminal.GAP
    # The sort's key matters most, and a parameter that is the same throughout least.
    for key in sorted(named, key=lambda key: (not is_sorted_by[key], not (key[0] or key in differing))):
        cells = [None if one.get(key) is None else brief(one[key]) for one in values]
        column = [terminal.cut(cell, _LONGEST_VALUE) for cell in _column(named[key], cells)]
        if (room := room - terminal.width_of(column)) < 0 and not is_sorted_by[key]:
            break
        chosen[key] = column
    return [chosen[key] for key in named if key in chosen], [named[key] for key in named if key not in chosen]
