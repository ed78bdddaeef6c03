"""Options as they were typed, checked and turned into the values of the job model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gpuce.api.options import ALIASES, OPTIONS, Options
from gpuce.formats.sweep import as_text
from gpuce.model.errors import Refused, suggestion


def canonical(given: Mapping[Any, object], source: str) -> Options:
    """The same options under their own names, with a list for each that may be repeated."""
    return split_options(given, source, also=())[0]


def split_options(
    given: Mapping[str, object], source: str, also: tuple[str, ...]
) -> tuple[Options, dict[str, object]]:
    """The canonical options of a table that may `also` have some other keys, and those keys."""
    named: dict[str, object] = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        name = ALIASES.get(name, name)
        if name not in OPTIONS and name not in also:
            raise Refused(f"{source}: unknown key {key!r}{suggestion(name, [*OPTIONS, *ALIASES, *also])}")
        if name in named:
            raise Refused(f"{source}: {key} is given twice, under two spellings")
        if name == "env" and isinstance(value, Mapping):
            value = [f"{variable}={as_text(content)}" for variable, content in value.items()]
        elif name in OPTIONS and OPTIONS[name].many and value is not None:
            value = list(value) if isinstance(value, list | tuple) else [value]
        if value is not None:
            named[name] = value
    others = {name: named.pop(name) for name in also if name in named}
    return {OPTIONS[name].name: value for name, value in named.items()}, others


def parse_options(options: Options, where: str = "") -> Options:
    """Checks canonical options. `where` starts each message."""
    values: Options = {}
    for name, value in options.items():
        option = OPTIONS[name]
        try:
            values[name] = tuple(map(option.parse, value)) if option.many else option.parse(value)
        except ValueError as error:
            hint = _as_slurm_reads(value) if name == "time" and "unit" in str(error) else ""
            raise Refused(f"{where}{name}: {error}{hint}") from None
    return values


def _as_slurm_reads(time: object) -> str:
    """Slurm takes `30` and `10:00` for minutes, which is not what everyone means by them."""
    from gpuce.formats.sbatch.values import seconds

    try:
        limit = seconds(str(time).strip())
    except ValueError:
        return ""
    if limit is None:
        return ". For no limit, leave the option out"
    unit, size = next(pair for pair in (("h", 3600), ("m", 60), ("s", 1)) if limit % pair[1] == 0)
    return f". For what Slurm means by it, write {limit // size}{unit}"
