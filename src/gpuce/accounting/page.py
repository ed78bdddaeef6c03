"""A report as one HTML page. It has no script and loads nothing, so it can be mailed."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from html import escape
from importlib.resources import files
from math import floor, log10
from string import Template
from typing import Any

from gpuce.accounting.periods import ALWAYS, Period, parse_period, split
from gpuce.accounting.report import Report
from gpuce.accounting.tables import figure_cells, titles_for

Row = Mapping[str, Any]
_PARTS = {"used": "used_gpu_hours", "wasted": "wasted_gpu_hours", "unmeasured": "unmeasured_gpu_hours"}
_SECTIONS = {"user": "User", "vo": "VO", "model": "Model", "target": "Target"}
_ROWS_IN_VIEW = 12
_LABELS = 13


def render_page(report: Report, title: str, notes: Sequence[str]) -> str:
    """The report needs a unit."""
    assert report.unit
    total, timeline = report.total(), report.rows([report.unit])
    if timeline:
        tables = {name: report.rows([name]) for name in _SECTIONS}
        sections = [
            _section(_SECTIONS[name], name, rows, total)
            for name, rows in tables.items()
            if any(row[name] for row in rows)
        ]
        body = _cards(total) + _chart(report, timeline, total) + "".join(sections)
    else:
        body = "<section><p>No job ran in this period.</p></section>"
    made = datetime.fromtimestamp(time.time(), report.zone).astimezone(report.zone)
    return Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8")).substitute(
        title=escape(title),
        subtitle=escape(" · ".join([_dates(report, timeline), *notes])),
        body=body,
        made=f"{made:%Y-%m-%d %H:%M %Z}",
    )


def _dates(report: Report, timeline: Sequence[Row]) -> str:
    def day(at: float) -> str:
        return f"{datetime.fromtimestamp(at, report.zone):%Y-%m-%d}"

    since, until = report.period
    names = [row[str(report.unit)] for row in timeline] or ["the start", "now"]
    first = names[0] if since == ALWAYS.since else day(since)
    last = names[-1] if until == ALWAYS.until else day(until - 0.001)
    return first if first == last else f"{first} to {last}"


def _cards(total: Row) -> str:
    cells = dict(zip(titles_for(total), figure_cells(total, total), strict=True))
    cards = [
        ("", "GPU-hours held", cells["gpu_hours"], f"by {cells['jobs']} job{'s' * (total['jobs'] != 1)}")
    ]
    for part, key in _PARTS.items():
        share = (
            "not measured"
            if total[key] is None
            else f"{total[key] / (total['gpu_hours'] or 1):.0%} of those held"
        )
        cards.append((part, part.capitalize(), cells[key], share))
    cards.append(("", "Energy", cells["energy_kwh"], "kWh, where measured"))
    drawn = (
        f"<div><dt>{_key(part)}{name}</dt><dd><b>{value}</b>{note}</dd></div>"
        for part, name, value, note in cards
    )
    return f'<dl class="cards">{"".join(drawn)}</dl>'


def _chart(report: Report, timeline: Sequence[Row], total: Row) -> str:
    assert report.unit
    unit, rows = report.unit, {row[report.unit]: row for row in timeline}
    span: Period = parse_period(min(rows), max(rows), None, report.zone)
    names = [name for name, _ in split(span, unit, report.zone)]
    step = _round_step(max(row["gpu_hours"] for row in timeline) / 4)
    lines = floor(max(row["gpu_hours"] for row in timeline) / step) + 1
    grid = "".join(f"<div><span>{step * n:,.10g}</span></div>" for n in range(lines, -1, -1))
    every = -(-len(names) // _LABELS)
    columns = ""
    for n, name in enumerate(names):
        row = rows.get(name)
        tip = _tip(name, row, total) if row else f"{name}: nothing"
        label = "" if n % every else f"<span>{name[5:] if unit == 'day' else name}</span>"
        columns += f'<div title="{tip}">{_stack(row, step * lines, "height") if row else ""}{label}</div>'
    legend = "".join(f"<span>{_key(part)}{part}</span>" for part in _PARTS)
    return (
        f'<section><h2>GPU-hours by {unit}<span class="legend">{legend}</span></h2>'
        f'<div class="chart" role="img" aria-label="The figures are in the table below">'
        f'<div class="grid">{grid}</div><div class="columns">{columns}</div></div>'
        f"<details><summary>The figures</summary>{_table(unit.capitalize(), unit, timeline, timeline, total)}</details>"
        "</section>"
    )


def _section(title: str, name: str, rows: Sequence[Row], total: Row) -> str:
    tables = _table(title, name, rows[:_ROWS_IN_VIEW], rows, total)
    if rest := rows[_ROWS_IN_VIEW:]:
        tables += f"<details><summary>{len(rest):,} more</summary>{_table(title, name, rest, rows, total)}</details>"
    return f"<section><h2>By {title if title.isupper() else name}</h2>{tables}</section>"


def _table(title: str, name: str, shown: Sequence[Row], rows: Sequence[Row], total: Row) -> str:
    largest = max(row["gpu_hours"] for row in rows)
    head = f"<th>{title}</th><th></th>" + "".join(f"<th>{text}</th>" for text in titles_for(total).values())
    body = "".join(
        f'<tr><th scope="row">{escape(row[name]) if row[name] else "<em>not given</em>"}</th>'
        f'<td><div class="bar">{_stack(row, largest, "width")}</div></td>'
        + "".join(
            f'<td data-label="{label}">{cell}</td>'
            for label, cell in zip(titles_for(total).values(), figure_cells(row, total), strict=True)
        )
        + "</tr>\n"
        for row in shown
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _stack(row: Row, full: float, side: str) -> str:
    return "".join(
        f'<i class="{part}" style="{side}:{100 * row[key] / full:.2f}%"></i>'
        for part, key in _PARTS.items()
        if row[key] and full
    )


def _tip(name: str, row: Row, total: Row) -> str:
    cells = dict(zip(titles_for(total), figure_cells(row, total), strict=True))
    return f"{name}: " + ", ".join(f"{cells[key]} {part}" for part, key in _PARTS.items())


def _key(part: str) -> str:
    return part and f'<i class="key {part}"></i>'


def _round_step(least: float) -> float:
    """1, 2 or 5 times a power of ten."""
    power: float = 10.0 ** floor(log10(max(least, 1e-4)))
    return next(power * times for times in (1, 2, 5, 10) if power * times >= least)
