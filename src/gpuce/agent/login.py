"""The variables that the user has after logging in.

sshd runs a command without a login shell, so what /etc/profile.d adds, such as a scheduler's commands, is missing.
A profile may print, read input, hang or become another shell, so it runs apart from the agent and its channel.
"""

from __future__ import annotations

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from gpuce.connections import delays

# It means the same in sh, csh and fish.
DUMP = 'exec /usr/bin/env -0 > "$GPUCE_DUMP"'
LOGIN_SECONDS = 20
# Those of one shell or of one connection, which are wrong in a job, and one that would send our calls elsewhere.
_PASSING = "_", "SHLVL", "PWD", "OLDPWD", "GPUCE_DUMP", "GPUCE_SERVER"
# tcsh is no login shell once it has a command.
_CSH_LOGIN = "if (-r /etc/csh.login) source /etc/csh.login\nif (-r ~/.login) source ~/.login\n"
# The folder of each shell that is being waited for, by its process group.
_running: dict[int, str] = {}


class ShellOutcome(NamedTuple):
    # None if the shell never came to `DUMP`.
    variables: dict[str, str] | None
    # None if it ran out of time.
    status: int | None
    # The end of what it printed.
    output: str


def login_environ(environ: Mapping[str, str] = os.environ, seconds: float = LOGIN_SECONDS) -> dict[str, str]:
    """If the profile fails, it says so and makes do with `environ`."""
    shell = environ.get("SHELL") or pwd.getpwuid(os.getuid()).pw_shell or "/bin/sh"
    command = [shell, "-c", _CSH_LOGIN + DUMP] if shell.endswith("csh") else [shell, "-l", "-c", DUMP]
    with suppress(OSError):
        outcome = variables_after(command, environ, seconds)
        if outcome.variables is None and outcome.status == 0:
            # The profile may have become another shell, which then takes its commands from its input.
            outcome = variables_after(command, environ, seconds, DUMP + "\n")
        if outcome.variables is not None:
            return outcome.variables
    delays.say(f"your login shell failed or took over {seconds:g} s, so jobs lack what its profile sets")
    return lasting(environ)


def variables_after(
    command: list[str], environ: Mapping[str, str], seconds: float, input: str = "", cwd: str | None = None
) -> ShellOutcome:
    """Runs a shell whose commands end with `DUMP`. Files serve for pipes, which its background jobs would hold."""
    with tempfile.TemporaryDirectory(prefix="gpuce-") as folder:
        with open(f"{folder}/input", "w+") as stdin, open(f"{folder}/output", "wb+") as output:
            stdin.write(input)
            stdin.seek(0)
            shell = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=output,
                stderr=output,
                cwd=cwd,
                env={**environ, "GPUCE_DUMP": f"{folder}/variables"},
                start_new_session=True,
            )
            _running[shell.pid] = folder
            try:
                status = shell.wait(seconds)
            except subprocess.TimeoutExpired:
                os.killpg(shell.pid, signal.SIGKILL)
                status = None
            del _running[shell.pid]
            output.seek(max(os.fstat(output.fileno()).st_size - 2000, 0))
            printed = output.read(2000).decode(errors="replace")
        variables = _dumped(f"{folder}/variables") if status == 0 else None
    return ShellOutcome(variables, status, printed)


def end_shells() -> None:
    """For an agent that is about to exit, after which nothing would enforce their time limits."""
    for group, folder in _running.copy().items():
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
        shutil.rmtree(folder, ignore_errors=True)


def lasting(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name not in _PASSING and name[:4] != "SSH_"}


def _dumped(path: str) -> dict[str, str] | None:
    try:
        with open(path, "rb") as file:
            pairs = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    except FileNotFoundError:
        return None
    return lasting({name: value for name, _, value in pairs if name})
