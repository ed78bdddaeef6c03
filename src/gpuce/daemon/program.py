"""Whether a job's program can start, as far as that can be seen at submission. It is asked once for a sweep.

These block.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from difflib import get_close_matches
from typing import NamedTuple

from gpuce.daemon.request import Request
from gpuce.formats import shell
from gpuce.model.errors import NoProgram, NotRunnable, Refused
from gpuce.model.placeholders import expand, names_in
from gpuce.model.sandbox import scheme_of
from gpuce.shepherd.environment import inherited_variables, named_variables
from gpuce.shepherd.program import absent, missing_hint, script_hint
from gpuce.system import owners

_SHELLS = "sh", "bash", "dash", "zsh"


class Fault(NamedTuple):
    error: Refused
    # Whether it depends on the machine, and so on the node or on jobs that run first.
    of_the_machine: bool = True
    # Whether it is the kind of thing that a job makes or installs.
    may_be_made: bool = False


def search_path(request: Request) -> str:
    spec, context = request.spec, request.context
    inherited = inherited_variables(context, spec.clean_env, spec.sandbox is not None)
    named = named_variables({"params": request.first_params}, context, inherited)
    return (inherited | named).get("PATH", os.defpath)


def fault_of(request: Request) -> Fault | None:
    """Why the first job's program would not start on this machine now."""
    spec, sandbox = request.spec, request.spec.sandbox
    word = shell.first_program(request.lines[0]) if request.lines else next(iter(spec.command), None)
    if not word or spec.image or "id" in names_in(word):
        return None
    if request.lines and f"BASH_FUNC_{word}%%" in request.context["environ"]:
        return None
    if sandbox and (sandbox.prologue or sandbox.project or "PATH" in sandbox.evaluated):
        return None
    program = expand(word, request.first_params)
    if not request.may_see_machine:
        return _malformed(program)
    path = search_path(request)
    # These lead elsewhere for the job than for the daemon.
    if any(one.startswith(("/proc/", "/dev/")) for one in (program, *path.split(":"))):
        return None
    names = [program] if "/" in program else [os.path.join(folder, program) for folder in path.split(":")]
    found = {name: source for name in names if (source := _source(request, name))}
    if not found:
        return _missing(request, program, path)
    faults = [_fault_in(request, program, name, source) for name, source in found.items()]
    return faults[0] if all(faults) else None


def is_same_for_all(request: Request) -> bool:
    """Whether every job's fate hangs on the first one's program. A shell line may go on without it."""
    used = names_in("".join(request.spec.command[:1]) + request.context["named"].get("PATH", ""))
    if "/" in "".join(request.spec.command[:1]):
        used |= names_in(request.spec.cwd)
    return not request.lines and used.isdisjoint(request.values)


def script_warnings(request: Request) -> list[str]:
    """A shell starts a script with Windows line ends, and then misreads it."""
    command = request.spec.command
    by_shell = len(command) > 1 and os.path.basename(command[0]) in _SHELLS
    script = command[1] if by_shell else command[0] if command and "/" in command[0] else None
    line = _first_line(source) if script and (source := _source(request, script)) else b""
    if line.endswith(b"\r\n") and b"\0" not in line and (by_shell or not line.startswith(b"#!")):
        return [f"{script} has Windows line ends, which a shell misreads; convert it with dos2unix"]
    return []


def _source(request: Request, path: str) -> str | None:
    """The file or URI that the job will see at this path, if there may be one."""
    sandbox = request.spec.sandbox
    if sandbox is not None and not os.path.isabs(path):
        return dict(sandbox.inputs).get(os.path.normpath(path))
    path = os.path.join(request.first_folder, path)
    return path if request.may_see_machine and not absent(path) else None


def _missing(request: Request, program: str, path: str) -> Fault | None:
    if request.spec.sandbox is not None and "/" in program and not os.path.isabs(program):
        return None  # That is for the check of the sandbox to say.
    beside = "/" not in program and _source(request, program) is not None
    message = f"cannot run {program}: {missing_hint(program, beside)}"
    if beside:
        return Fault(NoProgram(message))
    if fault := _malformed(program):
        return fault
    if "/" not in program and (meant := get_close_matches(program, _programs(path), n=1, cutoff=0.76)):
        return Fault(NoProgram(f"{message}; did you mean {meant[0]}?"), may_be_made=True)
    remedy = "check its name, or if a job makes it, give that job to --after"
    return Fault(NoProgram(f"{message}; {remedy}"), may_be_made=True)


def _malformed(program: str) -> Fault | None:
    """A variable or a whole command line, in the place of a program."""
    if shell.is_assignment(program) or re.match(r"[^/\s]+\s", program):
        return Fault(NoProgram(f"cannot run {program}: {missing_hint(program, False)}"), of_the_machine=False)
    return None


def _fault_in(request: Request, program: str, name: str, source: str) -> Fault | None:
    if scheme_of(source):
        return None
    try:
        mode = os.stat(source).st_mode
    except OSError:
        return None
    if os.path.isdir(source):
        return Fault(NotRunnable(f"cannot run {program}: it is a folder; name the program in it"))
    made_runnable = request.spec.sandbox.programs if request.spec.sandbox else ()
    if not mode & 0o111 and os.path.normpath(name) not in made_runnable:
        remedy = f"run `chmod +x {name}`, or put its interpreter before it"
        return Fault(NotRunnable(f"cannot run {program}: Permission denied; {remedy}"))
    if hint := script_hint(line := _first_line(source)):
        return Fault(NoProgram(f"cannot run {program}: {hint}"), may_be_made=b"\r" not in line)
    return None


def _first_line(path: str) -> bytes:
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb", opener=owners.open_to_read) as file:
                return file.readline(256)
    return b""


def _programs(path: str) -> list[str]:
    names: list[str] = []
    for folder in filter(os.path.isabs, path.split(":")):
        with suppress(OSError):
            names += os.listdir(folder)
    return names
