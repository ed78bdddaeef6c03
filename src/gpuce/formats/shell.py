"""Just enough of the shell's syntax to see how a line's commands start, and how it ends."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import groupby, takewhile

_TOKEN = re.compile(
    r"""\\\n | \#.*                                       # no token: a continuation, or a comment
    | (?P<token>
        &> | [<>]+[&|]? | && | \|[|&]? | [;&()\n]
      | (?: [^\s;&|()<>'"\\]++ | \\[\s\S] | '[^']*+' | "(?:[^"\\]++|\\[\s\S])*" | ['"] )+
      | \\
    )""",
    re.VERBOSE,
)
_BETWEEN_COMMANDS = frozenset([";", "&", "&&", "|", "||", "|&", "(", ")", "\n", "{", "do", "then", "else"])
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
# Programs and keywords after which a variable may still be set for the command.
_PREFIXES = frozenset(["export", "env", "nohup", "exec", "time"])
_OWN_WORDS = re.compile(
    r"[.:]|alias|builtin|case|cd|command|coproc|declare|echo|enable|eval|exec|exit|export|false|for|function|hash"
    r"|if|kill|let|mapfile|printf|pushd|pwd|read|readarray|readonly|select|set|shift|shopt|source|test|time|trap"
    r"|true|type|typeset|ulimit|umask|unalias|unset|until|wait|while"
)


def tokens(line: str) -> list[str]:
    """Words, still with their quotes, and operators."""
    return [found["token"] for found in _TOKEN.finditer(line) if found["token"]]


def commands(line: str) -> Iterator[list[str]]:
    """The words of each simple command."""
    return (
        list(words) for apart, words in groupby(tokens(line), _BETWEEN_COMMANDS.__contains__) if not apart
    )


def is_assignment(word: str) -> bool:
    return bool(_ASSIGNMENT.match(word))


def assignments(words: list[str]) -> list[str]:
    """Each `NAME=value` before a command's program."""
    leading = takewhile(lambda word: is_assignment(word) or word in _PREFIXES, words)
    return [word for word in leading if word not in _PREFIXES]


def first_program(line: str) -> str | None:
    """The program that a line starts with, unless it starts with anything that the shell sees to itself."""
    found = re.match(r"([\w./+-]+)(?:\s++(?!\()|\Z)", line)
    return found[1] if found and not _OWN_WORDS.fullmatch(found[1]) else None


def is_continued(line: str) -> bool:
    return line.endswith("\\") and tokens(line)[-1:] == ["\\"]


def ends_in_background(line: str) -> bool:
    return "&" in line and [token for token in tokens(line) if token != "\n"][-1:] == ["&"]
