"""A sweep's parameters: `lr=0.1,0.01` and `seed=1..5`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping

from gpuce.formats.commas import split_values
from gpuce.model.errors import Refused

MAX_JOBS = 1_000_000

# Each column's values, from the first row to the last.
Table = dict[str, list[str]]

_NUMBER = r"-?\d{1,18}"
# Ranges as the shell, Slurm, NumPy and Python write them.
_FOREIGN_RANGES = [
    rf"\{{(?P<first>{_NUMBER})\.\.(?P<last>{_NUMBER})(?:\.\.(?P<step>\d{{1,18}}))?\}}",
    rf"\[?(?P<first>{_NUMBER})(?:[-:]|\.\.)(?P<last>{_NUMBER})(?::(?P<step>\d{{1,18}}))?\]?",
    rf"range\((?P<first>{_NUMBER}), *(?P<beyond>{_NUMBER})(?:, *(?P<step>\d{{1,18}}))?\)",
]


def by_name(given: object) -> dict[str, object]:
    """From `NAME=VALUES` texts, or from a table whose values are such texts or lists of single values."""
    if isinstance(given, str):
        given = [given]
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, list) and all(isinstance(item, str) and "=" in item for item in given):
        pairs = [tuple(item.split("=", 1)) for item in given]
    else:
        raise Refused("param: write NAME=VALUES, such as lr=0.1,0.01 or seed=1..5; a table goes to --params")
    table: dict[str, object] = {}
    for name, values in pairs:
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", name) or name in ("id", "name"):
            raise Refused(f"param: {name!r} cannot be a parameter's name; use a word other than id and name")
        if name in table:
            raise Refused(f"param: {name} is given twice; list all its values at once, as {name}=a,b")
        table[name] = values
    return table


def parse_parameters(given: object, split: Callable[[str], list[str]] = split_values) -> dict[str, list[str]]:
    """Each parameter's values, from what `by_name` takes."""
    parameters: dict[str, list[str]] = {}
    for name, values in by_name(given).items():
        parameters[name] = _values(name, values, split)
        check_size(math.prod(map(len, parameters.values())))
    return parameters


def range_warnings(given: object) -> list[str]:
    """For parameters that parse. A value in a list is meant as it stands."""
    warnings = []
    for name, text in by_name(given).items():
        for value in split_values(text) if isinstance(text, str) else ():
            if form := _meant_range(value):
                warnings.append(f"param: {name}={value} is one value; for a range, write {name}={form}")
                break
    return warnings


def combinations(parameters: Mapping[str, list[str]], table: Table | None = None) -> Iterator[dict[str, str]]:
    """Each row of the table with each combination of the parameters. The last parameter varies fastest."""
    names = [*(table or ()), *parameters]
    for row in zip(*table.values(), strict=True) if table else [()]:
        for values in itertools.product(*parameters.values()):
            yield dict(zip(names, row + values, strict=True))


def count_of(parameters: Mapping[str, list[str]], table: Table) -> int:
    """How many `combinations` there are."""
    return math.prod(map(len, parameters.values())) * max(map(len, table.values()), default=1)


def check_size(count: int) -> None:
    if count > MAX_JOBS:
        raise Refused(f"a sweep may have at most {MAX_JOBS:,} jobs, and this has {count:,} or more; split it")


def as_text(value: object) -> str:
    """A single value from a file or a program, as the job will see it."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise Refused(f"{value!r} cannot be an argument or a variable's value; give text or a number")
    return str(value)


def _meant_range(value: str) -> str | None:
    found = next(filter(None, (re.fullmatch(pattern, value) for pattern in _FOREIGN_RANGES)), None)
    if found is None:
        return None
    bounds = found.groupdict()
    first, last = bounds["first"], bounds.get("last") or str(int(bounds["beyond"]) - 1)
    numbers = range(int(first), int(last) + 1, int(bounds["step"] or 1) or 1)
    if len(numbers) < 2 or value == f"{first}..{last}":
        return None
    if numbers.step == 1:
        return f"{first}..{last}"
    listed = ",".join(map(str, numbers[:8]))
    return f"{listed} and so on" if len(numbers) > 8 else listed


def _values(name: str, given: object, split: Callable[[str], list[str]]) -> list[str]:
    if given in ("", []):
        raise Refused(f"param: {name} has no values")
    if isinstance(given, list):
        return [as_text(value) for value in given]
    values: list[str] = []
    try:
        items = split(as_text(given))
    except ValueError as error:
        raise Refused(f"param: in {name}, {error}") from None
    for item in items:
        if bounds := re.fullmatch(r"\s*(-?\d{1,18})\.\.(-?\d{1,18})\s*", item):
            first, last = int(bounds[1]), int(bounds[2])
            if last < first:
                raise Refused(f"param: {name}={item} is empty; write the smaller number first")
            check_size(len(values) + last - first + 1)
            width = len(bounds[1]) if bounds[1].startswith("0") else 0
            values += [str(number).zfill(width) for number in range(first, last + 1)]
        elif re.fullmatch(r"\s*-?\d[\d.e-]*?\.\.[\d.e-]*\d\s*", item):
            raise Refused(
                f"param: {name}={item} is no range of whole numbers; list its values, as {name}=a,b"
            )
        else:
            values.append(item.replace("\\,", ","))
    return values
