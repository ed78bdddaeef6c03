"""Running a scheduler's shell text beside a job."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Iterable, Mapping

# The name keeps the command from being taken for one of the job's processes.
_AS_A_SERVICE = "printf gpuce-asker >/proc/$$/comm\n{}\nexit"


def output_of(text: str, environ: Mapping[str, str], patience: float, words: Iterable[str] = ()) -> str:
    """Empty if it takes too long. Its exit status is of no use, since the supervisor may collect that first."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _AS_A_SERVICE.format(text), "sh", *words],
        env=environ,
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        try:
            return process.communicate(timeout=patience)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return ""
