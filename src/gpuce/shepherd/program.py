"""Why a program cannot be started, in words that name the remedy."""

from __future__ import annotations

import errno
import os

from gpuce.shepherd.steps import Failure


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
