"""The variables that a host's `setup` lines add to those of the login."""

from __future__ import annotations

import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpuce.agent.login import DUMP, variables_after
from gpuce.model.errors import Refused

SETUP_SECONDS = 120
# These two are functions, which the user's own shell may have and cannot pass on.
_PRELUDE = """
if ! command -v module >/dev/null && [ -r "${MODULESHOME-}/init/sh" ]; then . "$MODULESHOME/init/sh"; fi
conda() { unset -f conda; eval "$("${CONDA_EXE:-conda}" shell.posix hook)" && conda "$@"; }
"""


def after_setup(
    lines: Sequence[str], environ: Mapping[str, str], seconds: float = SETUP_SECONDS
) -> dict[str, str]:
    """One bash runs them all, in the home folder and with no input."""
    if not lines:
        return dict(environ)
    shell = shutil.which("bash", path=environ.get("PATH")) or "/bin/sh"
    # In a file, since others can see a command's words.
    with tempfile.TemporaryDirectory(prefix="gpuce-") as folder:
        steps = (
            f"echo {number} >| {shlex.quote(folder)}/step\neval {shlex.quote(line)} || exit\n"
            for number, line in enumerate(lines)
        )
        with open(f"{folder}/setup", "wb") as script:
            script.write(os.fsencode(f"{_PRELUDE}cd\n{''.join(steps)}{DUMP}\n"))
        variables, status, output = variables_after([shell, f"{folder}/setup"], environ, seconds)
        if variables is not None:
            return variables
        line = lines[0]
        with suppress(OSError, ValueError), open(f"{folder}/step") as step:
            line = lines[int(step.read())]
    if status is None:
        fault = f"had not ended after {seconds:g} s"
    else:
        fault = f"failed with status {status}" if status else "ended the shell"
    said = " ".join(output.replace(f"{folder}/", "").split())[-1000:]
    raise Refused(f"the host's setup line `{line}` {fault}" + f": {said}" * bool(said))
