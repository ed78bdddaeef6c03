"""Gives a program the terminal on its standard input, beneath a process that stands where a shell would.

If the program led the session itself, its exit would hang up on its helpers, such as a `tee` with output to write.
"""

from __future__ import annotations

import fcntl
import os
import resource
import signal
import termios
from contextlib import suppress

from gpuce.system import tree
from gpuce.system.descriptors import close_all_but

# A stop sends SIGTERM to the program itself.
_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU}
# A script that was started in the background, or under `nohup`, has us ignore some of these.
_OF_A_TERMINAL = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTSTP,
    signal.SIGTTIN,
    signal.SIGTTOU,
}


def lead_session() -> None:
    """Between fork and exec. It returns only in a further child, and this process ends as that one does."""
    tree.name_this_process(tree.LEADER)
    tree.die_with_parent()
    os.setsid()
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    for number in signal.valid_signals():
        # With the shepherd's handlers, it would be taken for a program that saves its work.
        if callable(signal.getsignal(number)) or number in _OF_A_TERMINAL:
            signal.signal(number, signal.SIG_DFL)
    if not (program := os.fork()):
        os.setpgid(0, 0)
        os.tcsetpgrp(0, os.getpid())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    close_all_but((0, 1, 2))
    status = _wait_for(program)
    with suppress(OSError):
        os.tcsetpgrp(0, os.getpid())
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    os._exit(status)


def _wait_for(program: int) -> int:
    while True:
        if (number := signal.sigwait(_PASSED_ON | {signal.SIGCHLD})) != signal.SIGCHLD:
            tree.send([program], number)
            continue
        changed, status = os.waitpid(program, os.WNOHANG | os.WUNTRACED)
        if changed and not os.WIFSTOPPED(status):
            return os.waitstatus_to_exitcode(status)
        if changed and os.WSTOPSIG(status) != signal.SIGSTOP:
            # After Ctrl-Z, there would be no prompt at which to type `fg`.
            tree.send([-program], signal.SIGCONT)
