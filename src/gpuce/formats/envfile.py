"""Files of `NAME=value` lines, as `--env-file` takes them. References are found here, and filled in later."""

from __future__ import annotations

import re

from gpuce.model.errors import Refused
from gpuce.model.variables import FileVariable

_SKIPPED = re.compile(r"(?:\s+|#.*)*")
_NAME = r"(?P<name>[A-Za-z_][\w.-]*)"
_QUOTED = r"""(?:"(?P<double>[^"\\]*(?:\\[\s\S][^"\\]*)*)"|'(?P<single>[^']*)')"""
_END = r"[ \t]*(?:\#.*)?(?:\n|\Z)"
_ASSIGNMENT = re.compile(
    rf"""(?:export[ \t]+)?{_NAME}(?:[ \t]*=(?:[ \t]*{_QUOTED}|(?![ \t]*["'])(?P<bare>.*)))?{_END}"""
)
_EXPORT, _LINE_END = re.compile(r"export(?=[ \t])"), re.compile(_END)
# One of several on a line, where a space ends a value that has no quotes.
_WORD = re.compile(rf"""[ \t]+{_NAME}=(?:{_QUOTED}|(?P<bare>[^\s"']*))(?!\S)""")
_REFERENCE = r"(?P<reference>\A~(?=/|\Z)|\$[A-Za-z_][A-Za-z0-9_]*|\$\{[A-Za-z_][A-Za-z0-9_]*\})"
_IN_DOUBLE = re.compile(rf"""\\(?P<escaped>["\\$`])|\$\$|{_REFERENCE}""")
_IN_BARE = re.compile(rf"\\(?P<escaped>\$)|\$\$|{_REFERENCE}")


def parse_env_file(text: str, source: str) -> list[FileVariable]:
    variables: list[FileVariable] = []
    position, line, counted = 0, 1, 0
    while (skipped := _SKIPPED.match(text, position)) and (position := skipped.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        where = f"{source}, line {line}"
        if several := _several(text, position):
            found, position = several
        elif match := _ASSIGNMENT.match(text, position):
            found, position = [match], match.end()
        else:
            raise Refused(f"{where}: expected NAME=value, with any quotes closed")
        variables += [{"name": one["name"], "pieces": _pieces(one), "where": where} for one in found]
    return variables


def _several(text: str, position: int) -> tuple[list[re.Match[str]], int] | None:
    """The assignments of a line such as `export A=1 B=2`, and where it ends."""
    if not (last := _EXPORT.match(text, position)):
        return None
    found = []
    while word := _WORD.match(text, last.end()):
        found.append(last := word)
    end = _LINE_END.match(text, last.end())
    return (found, end.end()) if end and len(found) > 1 else None


def _pieces(assignment: re.Match[str]) -> list[str]:
    if assignment["double"] is not None:
        return _split(assignment["double"], _IN_DOUBLE)
    if assignment["bare"] is not None:
        return _split(re.split(r"[ \t]#", assignment["bare"])[0].strip(" \t"), _IN_BARE)
    return [] if assignment["single"] is None else [assignment["single"]]


def _split(value: str, special: re.Pattern[str]) -> list[str]:
    pieces, text, position = [], [], 0
    for found in special.finditer(value):
        text.append(value[position : found.start()])
        position = found.end()
        if found["reference"]:
            pieces += ["".join(text), found[0]]
            text = []
        else:
            text.append(found["escaped"] or found[0])
    return [*pieces, "".join(text) + value[position:]]
