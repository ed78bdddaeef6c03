"""Jobs' parameters and results as columns, and a listing as CSV."""

from __future__ import annotations

import csv
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gpuce.api.listing import ListingRow
from gpuce.api.types import JobView
from gpuce.cli.rowtext import row_gpus
from gpuce.formats.spreadsheet import inert
from gpuce.model.errors import Refused
from gpuce.model.ordering import RESULT_PREFIX, as_text, flattened, is_number

_FIRST = "id", "name", "state"
_LAST = "exit_code", "seconds", "gpus", "sweep", "user", "target"
# As many as a spreadsheet takes.
_MOST_COLUMNS = 16_384

# Whether it is of the result, and not a parameter; and its name.
ValueKey = tuple[bool, str]


class _CsvRecord(NamedTuple):
    first: Sequence[object]
    values: Mapping[ValueKey, Any]
    last: Sequence[object]


def values_of(job: JobView) -> dict[ValueKey, Any]:
    params = {(False, name): value for name, value in job["params"].items()}
    return params | {(True, name): value for name, value in flattened(job["result"]).items()}


def titles(jobs: Iterable[Mapping[ValueKey, Any]], taken: Collection[str] = ()) -> dict[ValueKey, str]:
    """Parameters come first. No two columns get the same title, nor one of those that are taken."""
    named: dict[ValueKey, str] = {}
    used = set(taken)
    for key in sorted({key: None for values in jobs for key in values}, key=lambda key: key[0]):
        is_result, title = key
        while title in used:
            title = (RESULT_PREFIX if is_result else "param.") + title
        named[key] = title
        used.add(title)
    return named


def print_csv(rows: Iterable[ListingRow]) -> None:
    records = [_record(row, job) for row in rows if (job := row["job"])]
    columns = titles((record.values for record in records), _FIRST + _LAST)
    if len(columns) + len(_FIRST + _LAST) > _MOST_COLUMNS:
        raise Refused(
            f"these jobs have {len(columns):,} different parameters and keys of results, "
            "which is more than a spreadsheet takes; choose fewer jobs, or use --json"
        )
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*_FIRST, *map(inert, columns.values()), *_LAST])
    for first, values, last in records:
        writer.writerow(map(_cell, [*first, *map(values.get, columns), *last]))


def _record(row: ListingRow, job: JobView) -> _CsvRecord:
    seconds = None if row["seconds"] is None else round(row["seconds"], 3)
    last = job["exit_code"], seconds, row_gpus(row), job["sweep"], job["user"], job["target"]
    return _CsvRecord((job["id"], job["name"], job["state"]), values_of(job), last)


def _cell(value: object) -> str:
    text = "" if value is None else as_text(value)
    return text if is_number(text) else inert(text)
