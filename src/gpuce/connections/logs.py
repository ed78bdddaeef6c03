"""Which file holds a stream of a job's, for the client that reads it and the daemon that opens it."""

from __future__ import annotations

import os

from gpuce.api.calls import Stream
from gpuce.system.paths import same_file


def log_file(stream: Stream, stdout: str, stderr: str) -> str | None:
    """None if there is no file yet, or if standard error shares the file of standard output. It blocks."""
    path = stdout if stream == "stdout" else stderr
    return path if os.path.isfile(path) and not (stream == "stderr" and same_file(stderr, stdout)) else None
