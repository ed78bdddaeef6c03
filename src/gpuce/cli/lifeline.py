"""Cancelling a job whose `run` is killed outright, so that it does not wait for cards that nobody will use."""

from __future__ import annotations

import subprocess

from gpuce.system.interpreter import python_command


class Lifeline:
    """A shell that waits for our word that all is well. It has a session of its own, since our group may be killed."""

    def __init__(self, job: int) -> None:
        cancel = [*python_command("gpuce.cli"), "cancel", str(job)]
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r word || exec "$@"', "gpuce-lifeline", *cancel],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def close(self) -> None:
        if self._shell.returncode is None:
            self._shell.communicate(b"\n")
