"""Pseudo-terminals that stand for one on another machine. A size is rows and columns."""

from __future__ import annotations

import fcntl
import os
import struct
import termios
from collections.abc import Sequence

_INPUT_MODES = 0
# Backspace then takes a whole character. Python has no name for it before 3.13.
_IUTF8 = 0o40000


def open_terminal(size: Sequence[int]) -> tuple[int, int]:
    """Our end, and the program's."""
    ours, theirs = os.openpty()
    modes = termios.tcgetattr(theirs)
    modes[_INPUT_MODES] |= _IUTF8
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    resize(ours, size)
    return ours, theirs


def resize(terminal: int, size: Sequence[int]) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHxxxx", *size))
