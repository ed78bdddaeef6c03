"""A report's rows for people and for spreadsheets."""

from __future__ import annotations

import csv
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from gpuce.formats.spreadsheet import inert

TITLES = {
    "jobs": "Jobs",
    "gpu_hours": "GPU-hours",
    "used_gpu_hours": "Used",
    "wasted_gpu_hours": "Wasted",
    "unmeasured_gpu_hours": "Unmeasured",
    "mean_utilization": "Busy",
    "energy_kwh": "kWh",
}


def titles_for(total: Mapping[str, Any]) -> dict[str, str]:
    """Only a report with allocations in it has their idle time."""
    return TITLES | ({"idle_gpu_hours": "Idle"} if total["idle_gpu_hours"] else {})


def figure_cells(row: Mapping[str, Any], total: Mapping[str, Any]) -> list[str]:
    """As `titles_for` names them. The total sets the decimals, so that a column has the same throughout."""
    formats = dict.fromkeys(titles_for(total), _format_for(total["gpu_hours"]))
    formats |= {"jobs": ",", "mean_utilization": ".0%", "energy_kwh": _format_for(total["energy_kwh"] or 0)}
    return ["-" if row[key] is None else format(row[key], formats[key]) for key in formats]


def write_csv(by: Sequence[str], rows: Sequence[Mapping[str, Any]], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([*by, *TITLES])
    for row in rows:
        figures = [f"{value:.6f}" if isinstance(value, float) else value for value in map(row.get, TITLES)]
        writer.writerow([*(inert(row[name] or "") for name in by), *figures])


def _format_for(total: float) -> str:
    return f",.{0 if total >= 10_000 else 1 if total >= 100 else 2 if total >= 1 else 4}f"
