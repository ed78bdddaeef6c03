"""Keeps the end of a `run`'s program from hanging up on its caller's other processes.

The program is in the caller's process group, and its parent is in another group of the same session. So to the
kernel the group has a shell that controls it, even under cron. When the last such member exits, the kernel sends
SIGHUP to the whole group if any member is stopped. The anchor is a further such member, which outlasts the job's
processes and then leaves the group without exiting, to which the kernel does not react.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuce.system import tree
from gpuce.system.descriptors import close_all_but


@contextmanager
def anchored(group: int) -> Iterator[None]:
    shepherd, (ready, its_end) = os.getpid(), os.pipe()
    if not (anchor := os.fork()):
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            tree.name_this_process("gpuce-anchor")
            tree.die_with_parent()
            os.setpgid(0, group)
            close_all_but(())
            while os.getppid() == shepherd:
                signal.pause()
        finally:
            os._exit(0)
    os.close(its_end)
    # Until it has its name, it would be taken for one of the job's processes.
    os.read(ready, 1)
    os.close(ready)
    try:
        yield
    finally:
        with suppress(OSError):  # It was killed with the group.
            os.setpgid(anchor, anchor)
            os.kill(anchor, signal.SIGKILL)
            os.waitpid(anchor, 0)
