"""The variables that a job names, from its files and its `--env`, as its context keeps them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from gpuce.devices.vendor import mask_variables
from gpuce.model.context import Context
from gpuce.model.errors import Refused
from gpuce.model.variables import FileVariable, referred_to

# A few lines such as `A=$A$A` would otherwise fill the memory.
_MAX_CHARACTERS = 16 << 20


def typed(pairs: Iterable[tuple[str, str | None]]) -> list[FileVariable]:
    """Those of `--env`, in which nothing is a reference."""
    return [{"name": name, "pieces": [] if value is None else [value], "where": ""} for name, value in pairs]


def as_typed(variable: FileVariable) -> tuple[str, str | None]:
    return variable["name"], "".join(variable["pieces"]) if variable["pieces"] else None


def store(variables: list[FileVariable], context: Context) -> None:
    """Each overrides those before it. References among them are filled in, and the rest are left for the node."""
    masks = mask_variables()
    for variable in variables:
        if not re.fullmatch(r"[^\s=]+", name := variable["name"]):
            raise Refused(f"env: {name[:60]!r} is not a variable's name")
        if name in masks:
            raise Refused(
                f"env: gpuce sets {name} itself; leave it out, or export it before submitting to narrow the choice"
            )
    variables = [_with_value(variable, context["environ"]) for variable in variables]
    # A file may refer to what `--env` sets, although that comes last.
    known = {variable["name"]: variable for variable in variables if not variable["where"]}
    room = _MAX_CHARACTERS
    for variable in variables:
        parts = _parts(variable["pieces"], known)
        for part in parts:
            if (room := room - sum(map(len, part))) < 0:
                raise Refused("the job's variables come to more than Linux allows; put the data in a file")
        known[variable["name"]] = variable | {"pieces": _joined(parts)}
    final = [known[name] for name in dict.fromkeys(variable["name"] for variable in variables)]
    context["named"] = {variable["name"]: "".join(variable["pieces"]) for variable in final}
    context["referring"] = [variable for variable in final if len(variable["pieces"]) > 1]


def add(variables: list[FileVariable], context: Context) -> None:
    """Over those that the context has already."""
    new: Context = {"environ": {}}
    store(variables, new)
    context["named"] = context.get("named", {}) | new["named"]
    context["referring"] = [one for one in context.get("referring", ()) if one["name"] not in new["named"]]


def _with_value(variable: FileVariable, environ: Mapping[str, str]) -> FileVariable:
    if not variable["pieces"] and (name := variable["name"]) not in environ:
        raise Refused(f"env: {name} is not set here, so it cannot be copied; write {name}=VALUE")
    return variable if variable["pieces"] else variable | {"pieces": [environ[variable["name"]]]}


def _parts(pieces: list[str], known: Mapping[str, FileVariable]) -> list[list[str]]:
    """Each piece as pieces of its own: those of the variable that it refers to, if that is known."""
    parts = []
    for place, piece in enumerate(pieces):
        if place % 2 == 0:
            parts.append([piece])
        else:
            earlier = known.get(referred_to(piece))
            parts.append(earlier["pieces"] if earlier else ["", piece, ""])
    return parts


def _joined(parts: list[list[str]]) -> list[str]:
    """Each part starts and ends with text, which becomes one piece with its neighbour's."""
    pieces: list[str] = []
    texts: list[str] = []
    for first, *rest in parts:
        texts.append(first)
        if rest:
            pieces += ["".join(texts), *rest[:-1]]
            texts = rest[-1:]
    return [*pieces, "".join(texts)]
