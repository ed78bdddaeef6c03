"""A table's columns, beside the placeholders that a job uses.

A column need not be used, so a misspelt placeholder would otherwise pass unnoticed.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from itertools import islice

from gpuce.formats.sweep import Table
from gpuce.model.errors import Refused, suggestion

_MOST_LOOKED_AT = 20
_LIKE_A_NAME = re.compile(r"[^\W\d][\w .-]{0,60}")
# With the words that programs take in place of one.
_NUMBER = re.compile(r"[-+]?(?:\d++[.,]?\d*+|\.\d++)(?:e[-+]?\d++)?|-?inf|none|null|auto|all", re.I | re.A)
_SUMS = "total", "totals", "grand total", "sum"


def as_spelt(table: Table, used: set[str], parameters: Collection[str]) -> Table:
    """The column `Learning rate` takes the name `learning_rate`, if that is how the job writes it."""
    spellings = {_folded(name): name for name in sorted(used - {*table, *parameters})}
    return {
        name if name in used else spellings.pop(_folded(name), name): values for name, values in table.items()
    }


def check(table: Table, used: set[str], parameters: Collection[str]) -> list[str]:
    """Returns warnings. `parameters` are the sweep's others."""
    for name in table.keys() & parameters:
        raise Refused(f"params: {name} is both a column and a --param; leave one of them out")
    if "id" in table and "id" in used:
        raise Refused("params: {id} is the job's own id, so give the column id another name")
    others = used - {"id", "name", *table, *parameters}
    unknown = sorted(filter(_LIKE_A_NAME.fullmatch, others))[:_MOST_LOOKED_AT]
    if used.isdisjoint(table):
        names = ", ".join(f"{name!r:.60}" for name in list(table)[:_MOST_LOOKED_AT])
        if unknown:
            raise Refused(
                f"params: there is no column {unknown[0]!r}; the table's first row must name its columns, "
                f"and has {names}"
            )
        return [f"params: none of the columns {names} is used; write one in braces in an argument"]
    unused = [name for name in table if name not in used]
    warnings = [
        f"params: {{{name}}} is no column, and stays as it is{suggestion(name, unused)}" for name in unknown
    ]
    warnings += [
        f"params: {name} {doubt}" for name in table if name in used and (doubt := _doubt_of(table[name]))
    ]
    if (label := next(iter(table.values()))[-1]).casefold().rstrip(":") in _SUMS:
        warnings.append(f"params: the last row, {label!r}, is a job like the others")
    return warnings


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.casefold())


def _doubt_of(values: list[str]) -> str | None:
    """What is odd about a column of numbers, such as a row of units or a formula's error."""
    others = (value for value in values if not _NUMBER.fullmatch(value))
    match list(islice(others, 2)):
        case [other] if len(values) > 2:
            return f"has {other!r:.60} among its numbers, and a job gets that as it is"
        case [] if comma := next((value for value in values if "," in value), None):
            return f"has {comma!r:.60}, which the job gets with its comma; for a fraction, write a point"
    return None
