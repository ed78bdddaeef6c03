"""Starting a program. Each function takes the options of `subprocess.Popen`, and returns a pid to wait for."""

from __future__ import annotations

import os
import signal
import subprocess
from typing import Any

# An old C library's posix_spawn does not say when the program could not be run.
_REPORTS_FAILURES = getattr(subprocess, "_USE_POSIX_SPAWN", False)
# Python ignores these, and the program must not inherit that.
_IGNORED = signal.SIGPIPE, signal.SIGXFSZ


def spawn(command: list[str], options: dict[str, Any]) -> int:
    process = subprocess.Popen(command, **options)
    process.returncode = 0  # The supervisor waits for it, so `subprocess` must not.
    return process.pid


def spawn_quickly(command: list[str], options: dict[str, Any]) -> int:
    """For a shepherd whose own folder is /. Popen's work in Python would be half of a trivial job's cost.

    It takes only the plain case. Any other, and any failure, is left to `spawn`.
    """
    streams = {number: options[name] for number, name in enumerate(("stdin", "stdout", "stderr"))}
    if (
        _REPORTS_FAILURES
        and not (options["preexec_fn"] or options["close_fds"])
        and all(stream is None or (isinstance(stream, int) and stream > 2) for stream in streams.values())
    ):
        umask = os.umask(options["umask"]) if options["umask"] >= 0 else None
        try:
            os.chdir(options["cwd"])
            return os.posix_spawn(
                _locate(command[0], options["env"].get("PATH", os.defpath)),
                command,
                options["env"],
                file_actions=[(os.POSIX_SPAWN_DUP2, fd, to) for to, fd in streams.items() if fd is not None],
                setpgroup=options["process_group"],
                setsigdef=_IGNORED,
            )
        except (OSError, ValueError):
            pass
        finally:
            os.chdir("/")
            if umask is not None:
                os.umask(umask)
    return spawn(command, options)


def _locate(program: str, search_path: str) -> str:
    if "/" in program:
        return program
    for folder in search_path.split(":"):
        if os.access(path := f"{folder or '.'}/{program}", os.X_OK):
            return path
    raise FileNotFoundError(program)
