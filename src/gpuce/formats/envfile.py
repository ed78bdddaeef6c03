"""Files of `NAME=value` lines, as `--env-file` takes them. Nothing is expanded."""

from __future__ import annotations

import re

from gpuce.model.errors import Refused

_SKIPPED = re.compile(r"(?:\s+|#.*)*")
_ASSIGNMENT = re.compile(
    r"""(?:export[ \t]+)?(?P<name>[A-Za-z_][\w.-]*)
    (?:[ \t]*=(?:
        [ \t]*"(?P<double>[^"\\]*(?:\\[\s\S][^"\\]*)*)"
      | [ \t]*'(?P<single>[^']*)'
      | (?![ \t]*["'])(?P<bare>.*)
    ))?[ \t]*(?:\#.*)?(?:\n|\Z)""",
    re.VERBOSE,
)


def parse_env_file(text: str, source: str) -> list[str]:
    """Each variable as `--env` takes it: `NAME=value`, or a bare `NAME` to copy."""
    variables = []
    position = 0
    while (skipped := _SKIPPED.match(text, position)) and (position := skipped.end()) < len(text):
        match = _ASSIGNMENT.match(text, position)
        if match is None:
            line = text.count("\n", 0, position) + 1
            # The line itself may hold a secret, so it is not shown.
            raise Refused(f"{source}, line {line}: expected NAME=value, with any quotes closed")
        if match["double"] is not None:
            value = re.sub(r'\\(["\\$`])', r"\1", match["double"])
        elif match["bare"] is not None:
            value = re.split(r"[ \t]#", match["bare"])[0].strip(" \t")
        else:
            value = match["single"]
        variables.append(match["name"] if value is None else f"{match['name']}={value}")
        position = match.end()
    return variables
