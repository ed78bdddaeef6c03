"""What `run`'s standard input holds for its job, found out without reading any of it."""

from __future__ import annotations

import fcntl
import os
import select
import stat
import sys
import termios
from collections.abc import Sequence
from contextlib import suppress

from gpuce.cli.ownstreams import in_foreground
from gpuce.model.context import RunInput
from gpuce.model.prompts import is_prompt


def run_input(command: Sequence[str]) -> RunInput | None:
    """A terminal is there whether or not the program wants it, and so is a silent pipe, as under ssh."""
    if is_prompt(command) or (has_some := has_data()):
        return "needed"
    return "offered" if has_some is None and (not os.isatty(0) or in_foreground(0)) else None


def has_data() -> bool | None:
    """None for a terminal, and for a pipe that is open and empty."""
    if sys.stdin is None:
        return False
    if os.isatty(0):
        return None
    with suppress(OSError):
        status = os.fstat(0)
        if stat.S_ISREG(status.st_mode):
            # One that has been read from is another's, such as the list of a `while read` loop.
            return status.st_size > 0 and os.lseek(0, 0, os.SEEK_CUR) == 0
        if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
            return status.st_rdev != os.stat(os.devnull).st_rdev
        if not select.select([0], [], [], 0)[0]:
            return None
        return any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False
