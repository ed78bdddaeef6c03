"""What a command shows on a terminal of 80 columns."""

import contextlib
import os
import pty


def lines_on_terminal(driver, *words):
    ours, theirs = pty.openpty()
    shown = b""
    with driver.start(*words, stdout=theirs, env={"COLUMNS": "80", "LINES": "24", "TERM": "dumb"}):
        os.close(theirs)
        # Reading fails once the command has closed it.
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while piece := terminal.read(4096):
                shown += piece
    return shown.decode().splitlines()
