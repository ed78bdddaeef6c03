"""The daemon needs an open file for every client that waits, which the usual soft limit does not allow for."""

from __future__ import annotations

import resource
from contextlib import suppress

_USUAL = resource.getrlimit(resource.RLIMIT_NOFILE)
_MOST_WANTED = 65536


def raise_file_limit() -> int:
    """Returns the new limit."""
    soft, hard = _USUAL
    wanted = max(soft, min(hard, _MOST_WANTED))
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted


def give_usual_file_limit(pid: int) -> None:
    """A shepherd starts a job fastest when it has the same limits as the job's submitter."""
    with suppress(OSError):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, _USUAL)
