"""Which commands are of no use without a person at the keyboard. Pure.

A wrong yes refuses a job that would have worked, so only certain cases count.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

# With nothing to run, these read their commands from standard input.
_INTERPRETER = re.compile(
    r"(ba|da|a|z|k|mk|c|tc|fi)?sh|i?python[\d.]*t?|[bp]t?python|pypy[\d.]*|julia|node|R|irb|lua|perl|ruby"
)
# Options that give an interpreter nothing to run. Those with a value are not known, and so count as work.
_NO_WORK = re.compile(r"-[ilqsuBEIO]*|--(login|norc|noprofile|no-banner|no-save|vanilla|quiet|interactive)")
_FULL_SCREEN = {"vi", "vim", "nvim", "nano", "emacs", "top", "htop", "nvtop", "nvitop", "tmux", "screen"}
_DEBUGGERS = {"gdb", "cuda-gdb", "rocgdb", "pdb", "ipdb", "pudb"}
# With these, a debugger is told what to do.
_SCRIPTED = re.compile(r"--?(batch.*|ex|x|c|command.*|eval-command.*|version|help|h)")
# Those that run the rest of their words after `run`, and their options that take a value.
_RUNNERS = {"uv", "conda", "mamba", "micromamba", "pixi", "poetry", "pipenv", "pdm", "hatch"}
_WITH_VALUES = {
    "-n",
    "--name",
    "-p",
    "--prefix",
    "-e",
    "--environment",
    "--with",
    "--python",
    "--project",
    "-u",
}


def is_prompt(command: Sequence[str]) -> bool:
    if not (words := _unwrapped(command)):
        return False
    program, arguments = os.path.basename(words[0]), words[1:]
    if "python" in program and arguments[:1] == ["-m"] and arguments[1:]:
        if arguments[1] not in ("IPython", *_DEBUGGERS):
            return False
        program, arguments = arguments[1].lower(), arguments[2:]
    if program in _DEBUGGERS:
        return not any(map(_SCRIPTED.fullmatch, arguments))
    if program in _FULL_SCREEN:
        return not any(word.startswith(("-", "+")) for word in arguments)
    if "python" in program and arguments[:1] == ["-i"]:
        return True
    return bool(_INTERPRETER.fullmatch(program)) and all(map(_NO_WORK.fullmatch, arguments))


def _unwrapped(command: Sequence[str]) -> list[str]:
    """Without the likes of `env A=1` and `uv run`."""
    words = list(command)
    while words:
        program = os.path.basename(words[0])
        if program not in ("env", "nice") and not (program in _RUNNERS and words[1:2] == ["run"]):
            break
        del words[: 2 if program in _RUNNERS else 1]
        while words and (words[0].startswith("-") or "=" in words[0]):
            del words[: 2 if words[0] in _WITH_VALUES else 1]
    return words
