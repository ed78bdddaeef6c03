"""Telling a command that spreads its own tasks over the nodes, as `srun` does, and so must start only once.

A text can mislead. So the first node says when it has gone by one, and warns if several nodes turn out to spread.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile

from gpuce.model.launchers import layers, shell_line

SPREADERS = frozenset({"srun", "mpirun", "mpiexec", "mpiexec.hydra", "orterun", "prterun"})
_MOST_CHARACTERS = 1 << 16
_SHELL_HEADER = r"#!.*\b(ba|da|k|z)?sh\b"

_SINGLE, _DOUBLE = r"'[^']*'", r'"(?:[^"\\]|\\[\s\S])*"'
_WORD = rf"""(?:[^\s;&|()<>`'"\\]|\\.|{_SINGLE}|{_DOUBLE})+"""
# A comment or a line's continuation, a redirection, a word, or what ends a command.
_TOKEN = rf"#.*|\\\n|\d*[<>]{{1,3}}&?[ \t]*{_WORD}|({_WORD})|([;&|()`\n])"
_HERE_DOCUMENT = r"""(?<!<)<<-?[ \t]*['"\\]?(\w+)['"]?(.*\n)(?:.*\n)*?\t*\1$"""
_BEFORE_THE_PROGRAM = r"(if|then|elif|else|while|until|do|\{|!|\.|source)$|[A-Za-z_]\w*="


def spreader_in(command: Sequence[str], folder: str | None) -> str | None:
    """Its name. A shell script that the command names is read too, if there is a `folder` to find it from."""
    for words in layers(command):
        if (name := os.path.basename(words[0])) in SPREADERS:
            return name
        if (line := shell_line(words)) is not None:
            return spreader_in_text(line, folder)
    return spreader_in_text(_shell_script(os.path.join(folder, words[0])), None) if folder else None


def spreader_in_text(text: str, folder: str | None) -> str | None:
    """The same for shell text. One that reads its node's rank knows that it runs on every node."""
    found, others = None, []
    for words in _commands(text[:_MOST_CHARACTERS]):
        command = [_unquoted(word) for word in dropwhile(re.compile(_BEFORE_THE_PROGRAM).match, words)]
        spreader = spreader_in(command, folder) if command else None
        found = found or spreader
        # A rank among a spreader's arguments is meant to be each task's.
        others += [] if spreader else words
    sets_rank = any(word.startswith("NODE_RANK=") and not _reads_rank(word) for word in others)
    return None if any(map(_reads_rank, others)) and not sets_rank else found


def _reads_rank(word: str) -> bool:
    """In single quotes or after a backslash, it is left for another shell."""
    expanded = re.sub(rf"\\.|{_SINGLE}|({_DOUBLE})", r"\1", word)
    return bool(re.search(r"(?<!\\)\$\{?(PET_)?NODE_RANK\b", expanded))


def _commands(text: str) -> Iterator[list[str]]:
    words: list[str] = []
    for word, end in re.findall(_TOKEN, re.sub(_HERE_DOCUMENT, r"\2", text, flags=re.MULTILINE) + "\n\n"):
        if word:
            words.append(word)
        elif end and words:
            yield words
            words = []


def _unquoted(word: str) -> str:
    return word[1:-1] if word[0] == word[-1] and word[0] in "'\"" else word


def _shell_script(path: str) -> str:
    """Its text, or nothing if it is anything else."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, errors="replace") as file:
                text = file.read(_MOST_CHARACTERS)
            if path.endswith(".sh") or re.match(_SHELL_HEADER, text):
                return text
    return ""
