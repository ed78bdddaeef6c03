"""A job's processes at one moment, as plain values from which decisions can be made."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_SHELLS = "sh", "ash", "bash", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh"
_INTERPRETER = re.compile("|".join([r"python[\d.]*t?", "julia", "node", "perl", "Rscript", *_SHELLS]))
_OPTIONS_WITH_VALUES = "-W", "-X", "-o", "-O"
# What follows such an option is a program's text, and no file's name.
_INLINE_PROGRAM = re.compile(r"-[a-zA-Z]*c|--eval")


class Process(NamedTuple):
    pid: int
    parent: int
    words: tuple[str, ...]
    # The signals that it has a handler for, and those that it holds back.
    caught: frozenset[int] = frozenset()
    blocked: frozenset[int] = frozenset()
    session: int = 0
    # In seconds since the machine started.
    born: float = 0.0

    @property
    def program(self) -> str:
        # A login shell's name begins with a dash, and a process may have given itself a title with spaces.
        return os.path.basename(self.words[0]).lstrip("-").partition(" ")[0]

    @property
    def is_shell(self) -> bool:
        return self.program in _SHELLS

    @property
    def script(self) -> str | None:
        """The name of the file or module that an interpreter runs."""
        words = iter(self.words[1:] if _INTERPRETER.fullmatch(self.program) else ())
        for word in words:
            if _INLINE_PROGRAM.fullmatch(word) or (word == "-e" and not self.is_shell):
                break
            if word in _OPTIONS_WITH_VALUES or (self.is_shell and re.fullmatch(r"-[a-z]+o", word)):
                next(words, None)
            elif not word.startswith("-"):
                return os.path.basename(word)
        return None

    @property
    def name(self) -> str:
        """Without its arguments, which may hold secrets."""
        return " ".join(filter(None, [self.program, self.script]))[:80]


class Snapshot:
    def __init__(self, processes: Iterable[Process]) -> None:
        self._by_pid = {process.pid: process for process in processes}

    def __iter__(self) -> Iterator[Process]:
        return iter(self._by_pid.values())

    def above(self, process: Process) -> list[Process]:
        """Its parent, that one's parent, and so on, as far as they are the job's."""
        found: list[Process] = []
        # A pid that was reused while the processes were read could close a loop.
        while (parent := self._by_pid.get(process.parent)) and parent not in found:
            found.append(process := parent)
        return found

    def topmost(self, chosen: list[Process]) -> list[Process]:
        """Those that are beneath none of the others."""
        pids = {process.pid for process in chosen}
        return [one for one in chosen if pids.isdisjoint(parent.pid for parent in self.above(one))]

    def wrappers(self, chosen: list[Process]) -> list[Process]:
        """All that are above any of them."""
        pids = {parent.pid for process in chosen for parent in self.above(process)}
        return [process for process in self if process.pid in pids]


def list_names(processes: Iterable[Process]) -> str:
    """Such as `python train.py (3 processes), tee`."""
    counts = Counter(process.name for process in processes)
    return ", ".join(name if count == 1 else f"{name} ({count} processes)" for name, count in counts.items())
