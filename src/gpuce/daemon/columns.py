"""A table's columns, beside the placeholders that a job uses.

A column need not be used, so a misspelt placeholder would otherwise pass unnoticed.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from gpuce.formats.sweep import Table
from gpuce.model.errors import Refused, suggestion

_MOST_LOOKED_AT = 20
_LIKE_A_NAME = re.compile(r"[^\W\d][\w .-]{0,60}")
_NUMBER = re.compile(r"([-+]?\d++(,\d++)?([eE][-+]?\d++)?)?")


def as_spelt(table: Table, used: set[str]) -> Table:
    """The column `Learning rate` takes the name `learning_rate`, if that is how the job writes it."""
    spellings = {_folded(name): name for name in sorted(used - table.keys())}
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
        f"params: {{{name}}} is no column, and stays as it is{meant}"
        for name in unknown
        if (meant := suggestion(name, unused))
    ]
    return warnings + [
        f"params: {name} has {value!r:.60}, which the job gets with its comma; for a fraction, write a point"
        for name, values in table.items()
        if name in used and (value := _with_decimal_comma(values))
    ]


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.casefold())


def _with_decimal_comma(values: list[str]) -> str | None:
    """One such value, if the column holds nothing but numbers."""
    found = next((value for value in values if "," in value), None)
    return found if found and all(_NUMBER.fullmatch(value) for value in values) else None
