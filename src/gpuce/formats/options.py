"""Options as they were typed, checked and turned into the values of the job model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gpuce.formats.sweep import as_text
from gpuce.model.errors import Refused, suggestion
from gpuce.model.options import ALIASES, OPTIONS


def canonical(given: Mapping[str, Any], source: str, also: tuple[str, ...] = ()) -> dict[str, Any]:
    """The same options under their own names, with a list for each that may be repeated."""
    options = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        name = ALIASES.get(name, name)
        if name not in OPTIONS and name not in also:
            raise Refused(f"{source}: unknown key {key!r}{suggestion(name, [*OPTIONS, *ALIASES, *also])}")
        if name in options:
            raise Refused(f"{source}: {key} is given twice, under two spellings")
        if name == "env" and isinstance(value, Mapping):
            value = [f"{variable}={as_text(content)}" for variable, content in value.items()]
        elif name in OPTIONS and OPTIONS[name].many and value is not None:
            value = list(value) if isinstance(value, list | tuple) else [value]
        if value is not None:
            options[name] = value
    return options


def parse_options(options: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """Checks canonical options. `where` starts each message."""
    values = {}
    for name, value in options.items():
        option = OPTIONS[name]
        try:
            values[name] = tuple(map(option.parse, value)) if option.many else option.parse(value)
        except ValueError as error:
            raise Refused(f"{where}{name}: {error}") from None
    return values
