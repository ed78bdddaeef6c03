"""Our own standard streams, as they are lent to a program that runs elsewhere."""

from __future__ import annotations

import errno
import os
import select
import signal
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuce.api.streams import Wiring

# How soon a signal or a new size is passed on.
GLANCE_SECONDS = 0.05


def has_keys() -> bool:
    """Our terminal is the program's alone only if it has both. In a pipeline, the others need it as it is."""
    return os.isatty(0) and os.isatty(1) and in_foreground(0)


def own_wiring() -> Wiring:
    return {
        "on_terminal": [0] * has_keys() + [descriptor for descriptor in (1, 2) if os.isatty(descriptor)],
        "size": screen_size(),
        "joined": os.path.sameopenfile(1, 2),
    }


def screen_size() -> tuple[int, int]:
    for descriptor in 1, 2:
        with suppress(termios.error):
            return termios.tcgetwinsize(descriptor)
    return 0, 0


def read_input(most: int) -> bytes:
    """Nothing at its end. It is for a thread of its own."""
    # In the background, reading the terminal then fails instead of stopping us. The program may never want any.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTIN})
    while True:
        try:
            return os.read(0, most)
        except OSError as error:
            if error.errno != errno.EAGAIN and not (error.errno == errno.EIO and os.isatty(0)):
                return b""
        time.sleep(GLANCE_SECONDS)


def await_own_line() -> None:
    """If our input is a terminal. A pager further down the pipeline takes single keys, and those are not for us."""
    with suppress(termios.error):
        while (
            os.isatty(0)
            and select.select([0], [], [])[0]
            and not termios.tcgetattr(0)[tty.LFLAG] & termios.ICANON
        ):
            time.sleep(GLANCE_SECONDS)


def in_foreground(terminal: int) -> bool:
    try:
        return os.tcgetpgrp(terminal) == os.getpgrp()
    except OSError:
        return True  # It is not our controlling terminal, so there is no background.


@contextmanager
def raw(terminal: int, wanted: bool) -> Iterator[None]:
    """Echo, editing and Ctrl-C are then left to the terminal there. What has been typed ahead is kept."""
    if not wanted:
        yield
        return
    before = termios.tcgetattr(terminal)
    tty.setraw(terminal, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # It has been closed.
            termios.tcsetattr(terminal, termios.TCSADRAIN, before)
