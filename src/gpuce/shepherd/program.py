"""Finding a program, and why it cannot be started, in words that name the remedy."""

from __future__ import annotations

import errno
import os

from gpuce.shepherd.steps import Failure

TYPE_CHECKING = False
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


def not_started(program: str, cwd: str, error: OSError) -> Failure:
    if error.filename == cwd and cwd != program:
        return Failure("not_started", f"cannot enter the folder {cwd}: {error.strerror}", 126)
    if error.errno != errno.ENOENT:
        return Failure("not_started", f"cannot run {program}: {error.strerror}", 126)
    if "/" in program and os.path.exists(os.path.join(cwd, program)):
        hint = "the interpreter on its #! line is missing, or that line has a Windows ending"
    elif os.path.exists(os.path.join(cwd, program)):
        hint = f"it is not on the job's PATH; write ./{program}"
    elif " " in program:
        hint = "no such program; give its arguments as separate words, or use sh -c"
    else:
        hint = "no such program"
    return Failure("not_started", f"cannot run {program}: {hint}", 127)
