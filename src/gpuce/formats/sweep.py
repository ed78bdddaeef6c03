"""A sweep's parameters: `lr=0.1,0.01` and `seed=1..5`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping

from gpuce.model.errors import Refused

MAX_JOBS = 1_000_000


def parse_parameters(given: object) -> dict[str, list[str]]:
    """From `NAME=VALUES` texts, or from a table whose values are such texts or lists of single values."""
    if isinstance(given, str):
        given = [given]
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, list) and all(isinstance(item, str) and "=" in item for item in given):
        pairs = [tuple(item.split("=", 1)) for item in given]
    else:
        raise Refused("param: write NAME=VALUES, such as lr=0.1,0.01 or seed=1..5")
    parameters: dict[str, list[str]] = {}
    for name, values in pairs:
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", name) or name in ("id", "name"):
            raise Refused(f"param: {name!r} cannot be a parameter's name; use a word other than id and name")
        if name in parameters:
            raise Refused(f"param: {name} is given twice; list all its values at once, as {name}=a,b")
        parameters[name] = _values(name, values)
        check_size(math.prod(map(len, parameters.values())))
    return parameters


def combinations(parameters: Mapping[str, list[str]]) -> Iterator[dict[str, str]]:
    """The last parameter varies fastest."""
    for values in itertools.product(*parameters.values()):
        yield dict(zip(parameters, values, strict=True))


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


def _values(name: str, given: object) -> list[str]:
    if given in ("", []):
        raise Refused(f"param: {name} has no values")
    if isinstance(given, list):
        return [as_text(value) for value in given]
    values: list[str] = []
    for item in re.split(r"(?<!\\),", as_text(given)):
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
