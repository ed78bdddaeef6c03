"""The host's side of `run` from a laptop. The agent starts it, with the streams that the laptop is joined to.

It stands where a shell would: it leads the session, and its child goes on just as a local `gpuce run` does.
"""

from __future__ import annotations

import fcntl
import json
import os
import signal
import sys
import termios
import threading
from contextlib import suppress
from math import inf

from gpuce.api.streams import ForegroundControl, ForegroundRequest
from gpuce.cli.foreground import RELAYED, ForegroundJob
from gpuce.cli.output import note
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import GpuceError
from gpuce.shepherd.events import ECHOES
from gpuce.system.signals import HeldSignals


def main() -> None:
    control = int(sys.argv[1])
    request: ForegroundRequest = json.loads(sys.argv[2])
    terminal = next(iter(request["on_terminal"]), None)
    for number in RELAYED:
        signal.signal(number, signal.SIG_DFL)
    if terminal is not None:
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    # One that comes before the child is ready for it must still cancel the job.
    signal.pthread_sigmask(signal.SIG_SETMASK, RELAYED | {signal.SIGTTOU})
    if not (child := os.fork()):
        os.close(control)
        os.setpgid(0, 0)
        if terminal is not None:
            os.tcsetpgrp(terminal, os.getpid())
        sys.exit(_run(request))
    with suppress(OSError):  # Whichever of us comes first.
        os.setpgid(child, child)
    threading.Thread(target=_obey, args=[control, child, terminal], daemon=True).start()
    while os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
        os.killpg(child, signal.SIGCONT)  # After Ctrl-Z, there would be no prompt at which to type `fg`.
    code = os.waitstatus_to_exitcode(status)
    with suppress(OSError):
        os.write(control, b"%d" % (code if code >= 0 else 125))
    os._exit(0)


def _run(request: ForegroundRequest) -> int:
    limit = inf if request["wait_limit"] is None else request["wait_limit"]
    with HeldSignals(RELAYED) as signals:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        try:
            job = ForegroundJob(
                SocketConnection(), request["job"], limit, signals, request["known_as"], request["waited"]
            )
            job.run_here(leader=os.getsid(0))
            return job.exit_status(request["warned"])
        except (GpuceError, OSError) as error:
            with suppress(OSError):
                note(str(error))
            return 125


def _obey(control: int, child: int, terminal: int | None) -> None:
    with suppress(OSError), open(control, "rb", closefd=False) as lines:
        for line in lines:
            told: ForegroundControl = json.loads(line)
            if "signal" in told:
                number = signal.Signals[told["signal"]]
                (os.killpg if number in ECHOES else os.kill)(child, number)
            if "size" in told and terminal is not None:
                with suppress(termios.error):
                    termios.tcsetwinsize(terminal, told["size"])
    # The link has gone. With a terminal, the kernel hangs up on its programs once the session has no leader.
    if terminal is None:
        os.killpg(child, signal.SIGHUP)
    os._exit(0)
