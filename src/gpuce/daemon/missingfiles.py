"""Files that a command names, and that its sandbox will lack. It is asked once for a sweep, and blocks."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import dropwhile, pairwise

from gpuce.daemon.program import search_path
from gpuce.daemon.request import Request
from gpuce.formats import shell
from gpuce.model.errors import NoProgram, Refused
from gpuce.model.placeholders import expand
from gpuce.shepherd.program import on_path

# Programs whose first argument is a file that must exist, and the options that may come before it.
_READERS = re.compile(r"python[\d.]*|torchrun|sh|bash|perl|Rscript|julia|cat")
_PLAIN_OPTION = re.compile(r"-[uOB]|--(nproc[-_]per[-_]node|nnodes|project)=.*|--standalone")
# A word that the shell leaves as it is.
_PLAIN_WORD = re.compile(r"[\w./=:,+@-]+")
_WORDS_LOOKED_AT = 200
_WRITES = re.compile(r"&?>+[&|]?")


def check(request: Request) -> list[str]:
    """Refuses a job that needs such a file in order to start, and warns of one that only mentions it."""
    spec, sandbox = request.spec, request.spec.sandbox
    if sandbox is None or sandbox.prologue or sandbox.project:
        return []
    there = {name for name, _ in sandbox.inputs}
    there |= {expand(path, request.first_params) for path in (spec.stdout, spec.stderr) if path}

    def lacks(word: str) -> bool:
        path = os.path.normpath(word)
        outside = path.split("/")[0] in ("", ".", "..") or "{" in path
        return not outside and not any(f"{os.path.normpath(name)}/".startswith(f"{path}/") for name in there)

    words, plain = _words(request)
    # An image's entry point may do anything with its arguments.
    if plain and not spec.image:
        if "/" in words[0] and lacks(words[0]) and not re.search(r"[\s=]", words[0]):
            raise NoProgram(_message(words[0], there))
        for script in filter(lacks, _script(words)):
            # Some interpreters look for a script on the PATH too.
            if not _may_be_on_path(script, request):
                raise Refused(_message(script, there))
    for word in words[:_WORDS_LOOKED_AT]:
        made = any(fnmatchcase(f"{os.path.normpath(word)}/", f"{one}/*") for one, _ in sandbox.outputs)
        if not made and os.path.isfile(os.path.join(spec.cwd, word)) and lacks(word):
            return [_message(word, there)]
    return []


def _may_be_on_path(script: str, request: Request) -> bool:
    if not request.may_see_machine and "PATH" in request.context["named"]:
        return True
    return bool(on_path(script, search_path(request), "/"))


def _words(request: Request) -> tuple[list[str], bool]:
    """Those of the first job, and whether they are one program and its arguments, just as they stand."""
    command = ["sh", "-c", request.lines[0]] if request.lines else request.spec.command
    words = [expand(word, request.first_params) for word in command]
    if len(words) < 3 or os.path.basename(words[0]) not in ("sh", "bash") or words[1] != "-c":
        return words, bool(words)
    # Where its output is redirected to makes no difference.
    tokens = shell.tokens(re.sub(r"(?<!\S)\d>", ">", words[2]))
    read = [
        token for before, token in pairwise(["", *tokens]) if not any(map(_WRITES.fullmatch, (before, token)))
    ]
    return read, bool(read) and all(map(_PLAIN_WORD.fullmatch, read))


def _script(words: list[str]) -> Iterator[str]:
    first = next(dropwhile(_PLAIN_OPTION.fullmatch, words[1:]), "-")
    if _READERS.fullmatch(os.path.basename(words[0])) and not first.startswith(("-", "+")):
        yield first


def _message(word: str, there: set[str]) -> str:
    if (name := os.path.basename(word)) in there:
        return f"the command names {word}, but that input lands in the sandbox as {name}; use that name"
    return (
        f"the command names {word}, which will not be in the job's sandbox; send it with --input, or InputSandbox "
        "in JDL. If --output was meant to name a log, use --stdout instead"
    )
