"""A sweep's table, which has a job for each row: from a spreadsheet's text, or from a program's rows."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from gpuce.formats.sweep import MAX_JOBS, Table, as_text
from gpuce.model.errors import Refused, TooLarge
from gpuce.model.units import counted

MAX_TABLE_BYTES = 32 << 20
MAX_CELLS = 2_000_000

# The rarer a sign is within a column's name, the sooner it is tried.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas"}
# Stands for the separator in a table of one column, where a comma is part of a value.
_NO_SEPARATOR = "\x1f"
# Excel's way of naming the separator.
_DECLARATION = re.compile(r'"?sep=([^\s"]|\t)"?[,;\t ]*\n', re.IGNORECASE)
_HEADER = re.compile(r'[\s,;]*+(?:"[^"]*+"|[^\r\n])*+')


def parse_table(text: str, source: str) -> Table:
    """The first row that is not empty names the columns. Those without a name are left out."""
    if declared := _DECLARATION.match(text):
        # An empty line stays in its place, so that the others keep their numbers.
        text, separators = text[declared.end() - 1 :], [declared[1]]
    else:
        separators = _separators_in_header(text) or [_NO_SEPARATOR]
    refusals = []
    for separator in separators:
        try:
            return _read(text, separator, source)
        except TooLarge:
            raise
        except Refused as refusal:
            refusals.append(refusal)
    raise refusals[0]


def as_table(given: object) -> Table:
    """From a list of rows, each with its values by name, or from a list of values for each name."""
    columns = _columns_of(given) if isinstance(given, list) else given
    if not isinstance(columns, Mapping) or not all(isinstance(one, list) for one in columns.values()):
        raise Refused('params: give a file\'s name, or rows such as [{"lr": 0.1, "seed": 1}]')
    table: Table = {}
    for name, values in columns.items():
        if not isinstance(name, str) or not name.strip() or "\0" in name:
            raise Refused(f"params: {name!r:.60} cannot be a column's name")
        _check_size(len(values), len(columns))
        try:
            table[name] = [as_text(value) for value in values]
        except Refused as error:
            raise Refused(f"params: in the column {name!r:.60}, {error}") from None
    if len(heights := {len(values) for values in table.values()}) != 1 or 0 in heights:
        raise Refused("params: the columns must all have the same number of values, and at least one")
    return table


def _columns_of(rows: list[object]) -> dict[object, list[object]]:
    columns: dict[object, list[object]] = {}
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping) or not row:
            raise Refused(f'params: row {number} does not give values by name, as {{"lr": 0.1}} does')
        columns = columns or {name: [] for name in row}
        for name in row.keys() ^ columns.keys():
            raise Refused(f"params: only one of the rows 1 and {number} has {name!r:.60}; give it in all")
        for name, value in row.items():
            columns[name].append(value)
    if not columns:
        raise Refused("params: there are no rows")
    return columns


def _separators_in_header(text: str) -> list[str]:
    header = _HEADER.match(text)
    assert header is not None
    unquoted = re.sub(r'"[^"]*"', "", header[0].lstrip())
    return [separator for separator in _SEPARATORS if separator in unquoted]


def _read(text: str, separator: str, source: str) -> Table:
    rows = _rows(text, separator, source)
    line, header = next(rows, (1, []))
    places = _named_columns(header, f"{source}, line {line}")
    least = max(places.values(), default=0) + 1
    table: Table = {name: [] for name in places}
    columns = [(table[name], place) for name, place in places.items()]
    count = 0
    for count, (line, row) in enumerate(rows, 1):
        if len(row) != len(header) and (len(row) < least or any(row[len(header) :])):
            raise Refused(f"{source}, line {line}: {_misfit(len(row), len(header), separator)}")
        if row == header and len(places) > 1:
            raise Refused(f"{source}, line {line}: this is the header again; remove it")
        _check_size(count, len(places))
        for values, place in columns:
            values.append(row[place])
    if not count or not places:
        raise Refused(f"{source} has no jobs; it needs a row of names, and under that a row for each job")
    return table


def _rows(text: str, separator: str, source: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each with the line on which it starts."""
    lines = io.StringIO(_without_trailing_spaces(text, separator), newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        fault = (
            "a value is longer than the limit of 128 KiB, or its quote is never closed"
            if "limit" in str(error)
            else 'a quote that opens a value does not end it; within quotes, write "" for a quote'
        )
        raise Refused(f"{source}, line {line}: {fault}") from None


def _without_trailing_spaces(text: str, separator: str) -> str:
    """Of each cell, outside its quotes. The csv module skips only those before a cell."""
    ends = re.escape(separator) + r"\r\n"
    if not re.search(rf" (?![^{ends}])", text):
        return text
    quoted = rf'(?<![^{ends}]) *+"(?:[^"]++|"")*+"'
    return re.sub(rf"({quoted})|(?<! ) ++(?![^{ends}])", r"\1", text)


def _named_columns(header: list[str], where: str) -> dict[str, int]:
    """The place of each. A name that was wrapped in its cell is put on one line."""
    names = {place: " ".join(cell.split()) for place, cell in enumerate(header) if cell.strip()}
    for name, count in Counter(names.values()).items():
        if count > 1:
            raise Refused(
                f"{where}: the header has the column {name!r:.60} twice; give each a name of its own"
            )
    return {name: place for place, name in names.items()}


def _misfit(values: int, columns: int, separator: str) -> str:
    separators = _SEPARATORS.get(separator, repr(separator))
    remedy = (
        f"put a value in double quotes if it holds {separators}"
        if values > columns
        else f"give a value for each, with {separators} between them"
    )
    return (
        f"this row has {counted(values, 'value')}, and the header has {counted(columns, 'column')}; {remedy}"
    )


def _check_size(rows: int, columns: int) -> None:
    if rows > MAX_JOBS:
        raise TooLarge(f"a sweep may have at most {MAX_JOBS:,} jobs, and this table has more rows; split it")
    if rows * columns > MAX_CELLS:
        raise TooLarge(f"a table may have at most {MAX_CELLS:,} values; split it, or delete unused columns")
