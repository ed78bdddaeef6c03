"""A `--commands` file: a job for each line."""

from __future__ import annotations

import re

from gpuce.formats.shell import is_continued
from gpuce.formats.sweep import check_size

# A line that is neither blank nor a comment.
_CONTENT = re.compile(r"^[^\S\n]*([^\s#].*)", re.MULTILINE)
# What continues a line. Continued lines that are commented out are passed over.
_CONTINUATION = re.compile(r"(?:\n[ \t]*+#.*\\[ \t]*+(?=\n))*\n([ \t]*+[^\s#].*)")


def parse_commands(text: str) -> list[str]:
    """A continued line keeps its breaks, for the shell to join."""
    commands: list[str] = []
    position = 0
    while found := _CONTENT.search(text, position):
        # Counted as we go, since a list of all the lines may not fit in memory.
        check_size(len(commands) + 1)
        lines, position = [found[1].rstrip()], found.end()
        while is_continued(lines[-1]):
            if not (found := _CONTINUATION.match(text, position)):
                lines[-1] = lines[-1][:-1]
                break
            lines.append(found[1].rstrip())
            position = found.end()
        commands.append("\n".join(lines).rstrip(" "))
    return commands
