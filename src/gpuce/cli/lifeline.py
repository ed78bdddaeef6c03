"""Cancelling a job whose `run` is killed outright, so that it does not wait for cards that nobody will use."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuce.system.interpreter import python_command


@contextmanager
def lifeline(job: int) -> Iterator[None]:
    """A shell waits for our word that all is well. It is in a session of its own, since our group may be killed."""
    cancel = [*python_command("gpuce.cli"), "cancel", str(job)]
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read -r word || exec "$@"', "gpuce-lifeline", *cancel],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as shell:
        try:
            yield
        finally:
            with suppress(OSError):
                shell.communicate(b"\n")
