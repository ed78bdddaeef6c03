"""Finding a program, and why it cannot be started, in words that name the remedy."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gpuce.shepherd.steps import Failure

if TYPE_CHECKING:
    from gpuce.shepherd.attempt import Attempt


def on_path(name: str, search_path: str, cwd: str) -> list[str]:
    """The files that a bare name could stand for."""
    paths = (os.path.join(cwd, folder, name) for folder in search_path.split(":"))
    return [path for path in paths if os.path.isfile(path)]


def straight_to_bash(attempt: Attempt) -> list[str] | None:
    """The command for a shell line where bash is at hand. Going through dash would lose exported functions."""
    if "line" not in attempt.order or "image" in attempt.order["spec"]:
        return None
    found = on_path("bash", attempt.environment().get("PATH", os.defpath), attempt.cwd)
    # Under `ssh host gpuce submit`, bash would otherwise read ~/.bashrc over the job's variables.
    return ["bash", "--norc", "-c", attempt.order["line"]] if found else None


def absent(path: str) -> bool:
    """Only if that is certain. What cannot be looked at may be there."""
    try:
        os.stat(path)
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)
    return False


def missing_hint(program: str, in_folder: bool) -> str:
    """`in_folder` says that the job's folder has a file of that name."""
    if in_folder:
        return f"it is not on the job's PATH; write ./{program}"
    name, equals, _ = program.partition("=")
    if equals and name.isidentifier():
        return f"no such program; to set a variable, put --env {name}=... before the --"
    if " " in program:
        return "no such program; give its arguments as separate words, or use sh -c"
    return "no such program"


def script_hint(first_line: bytes) -> str | None:
    """Why a file that starts like this cannot be run here."""
    line = os.fsdecode(first_line)
    if not line.startswith("#!") or not line.endswith("\n"):
        return None
    # As the kernel reads it, where a CR is part of a word.
    interpreter, _, argument = line[2:-1].replace("\t", " ").strip(" ").partition(" ")
    by_env = interpreter.endswith("/env") and not argument.lstrip().startswith("-")
    if interpreter.endswith("\r") or (by_env and argument.endswith("\r")):
        return "its #! line has a Windows line end (CRLF); convert the file with dos2unix"
    if interpreter.startswith("/") and "\0" not in interpreter and absent(interpreter):
        return f"the interpreter on its #! line, {interpreter}, is missing; correct that line"
    return None


def not_started(program: str, cwd: str, environ: Mapping[str, str], error: OSError) -> Failure:
    if error.filename == cwd and cwd != program:
        return Failure("not_started", f"cannot enter the folder {cwd}: {error.strerror}", 126)
    # A search also fails with "Permission denied" if a folder on the PATH is closed, as after `su`.
    places = [os.path.join(cwd, folder, program) for folder in os.get_exec_path(environ)]
    nowhere = error.errno == errno.EACCES and "/" not in program and not any(map(os.path.exists, places))
    if error.errno != errno.ENOENT and not nowhere:
        return Failure("not_started", f"cannot run {program}: {error.strerror}", 126)
    if "/" in program and os.path.exists(os.path.join(cwd, program)):
        hint = "the interpreter on its #! line is missing, or that line has a Windows ending"
    else:
        hint = missing_hint(program, os.path.exists(os.path.join(cwd, program)))
    return Failure("not_started", f"cannot run {program}: {hint}", 127)
