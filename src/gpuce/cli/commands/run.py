"""`gpuce run`.

Locally, the job's shepherd is a child of this command, so that the program has the terminal and yet
keeps its shepherd if this command is killed. On a batch system or a server, the job's logs are followed.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from math import inf

from gpuce.api import calls
from gpuce.api.calls import job_filter
from gpuce.cli.following import Tail
from gpuce.cli.jobflags import parse_job
from gpuce.cli.jobtext import state_in_words
from gpuce.cli.output import note, printable, warn
from gpuce.cli.parsing import Parser, command, duration
from gpuce.cli.receipts import closing_line
from gpuce.connections.base import Connection
from gpuce.connections.delays import SILENT_SECONDS
from gpuce.connections.local import SocketConnection
from gpuce.connections.opening import open_connection
from gpuce.model.device import DEAD_END
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.states import FINAL
from gpuce.model.units import format_duration
from gpuce.shepherd.events import ECHOES
from gpuce.shepherd.local import serve_foreground
from gpuce.submitting import submission
from gpuce.system.interpreter import python_command

_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_RELAYED = _ENDING | {signal.SIGUSR1, signal.SIGUSR2}
_WAKING = {signal.SIGCHLD, signal.SIGALRM}
# The `si_code` of a signal that the terminal sent to the whole process group.
_FROM_KERNEL = 0x80
_NOT_STARTED = ("waiting", "held")


@command("jobs", "wait for idle GPUs and run a command on this terminal", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    if arguments and sys.getfilesystemencoding() != "utf-8":
        # Our shepherd is a fork of us, and an order's text stands for its bytes only in UTF-8.
        os.execv(sys.executable, [*python_command("gpuce.cli"), "run", *arguments])
    parser.usage = "%(prog)s [options] ([--] COMMAND... | SCRIPT [ARG...])"
    parser.description = (
        "Wait for idle GPUs, and run a command on this terminal. Exits with the command's status, 128 plus\n"
        "a signal's number, 126 or 127 if it cannot be started, and 125 if gpuce itself fails."
    )
    parser.examples("gpuce run -g 2 python train.py", "gpuce run --gpu-mem 24G --wait-limit 30m -- bash")
    parser.add_argument("--wait-limit", metavar="TIME", help="give up if it has not started by then")
    parsed, program, options = parse_job(parser, arguments)
    if parsed.file:
        raise Refused(f"`run` takes no job file; use `gpuce submit --wait {parsed.file}`")
    limit = inf if parsed.wait_limit is None else duration("--wait-limit", parsed.wait_limit)

    connection = open_connection()
    request = submission(
        connection.environ,
        command=program,
        options=options,
        foreground=True,
        script="copy" if parsed.script else "program",
    )
    connection.send_inputs(request)
    # From here on a signal must not leave a job behind, so each is taken at a time of our choosing.
    awaited = {number for number in _RELAYED if signal.getsignal(number) != signal.SIG_IGN} | _WAKING
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    accepted = connection.call(calls.SUBMIT, request)
    warn(accepted["warnings"])
    job = _ForegroundJob(connection, str(accepted["id"]), limit, awaited)
    if accepted["target"] == "local" and not connection.url:
        connection.close()
        job.shepherd = _fork_shepherd(accepted["id"], mask)
    return job.until_the_end(accepted["warnings"])


def _fork_shepherd(job: int, mask: set[int | signal.Signals]) -> int:
    group = os.getpgrp()
    if pid := os.fork():
        return pid
    stayed = False
    try:
        stayed = serve_foreground(job, group, mask)
    finally:
        os._exit(not stayed)


class _ForegroundJob:
    def __init__(
        self, connection: Connection, job: str, wait_limit: float, signals: set[signal.Signals]
    ) -> None:
        self.shepherd: int | None = None
        self._connection = connection
        self._id = job
        self._wait_limit = wait_limit
        self._signals = signals
        self._began = time.monotonic()
        self._said: object = None
        self._started = False
        self._stopped_by: int | None = None

    def until_the_end(self, warned: list[str]) -> int:
        if self.shepherd:
            self._stay_beside(self.shepherd)
        self._follow(None if self.shepherd else Tail(self._connection, self._connection.show(self._id)))
        job = self._connection.show(self._id)
        warn([warning for warning in job["warnings"] if warning not in warned])
        if self._stopped_by is not None:
            return 128 + self._stopped_by
        if job["reason_code"] not in (None, "exit_code", "signal"):
            note(state_in_words(job))
        if sys.stderr.isatty() and (line := closing_line(job)):
            note(line)
        if job["signal"] is not None:
            return 128 + job["signal"]
        return job["exit_code"] or (0 if job["state"] == "succeeded" else 125)

    def _stay_beside(self, shepherd: int) -> None:
        while not (ended := os.waitpid(shepherd, os.WNOHANG))[0]:
            # Not `sigtimedwait`: after Ctrl-Z has outlasted its timeout, CPython returns a made-up signal.
            signal.setitimer(signal.ITIMER_REAL, SILENT_SECONDS if self._started else self._interval())
            caught = signal.sigwaitinfo(self._signals)
            if caught.si_signo == signal.SIGCHLD:
                continue
            if not self._started:
                self._check_start(caught.si_signo)
            elif caught.si_signo == signal.SIGALRM and isinstance(self._connection, SocketConnection):
                # The shepherd stays until the daemon has heard of the job's end.
                self._connection.mention_stopped_daemon()
            if self._started and caught.si_signo in _RELAYED and caught.si_code != _FROM_KERNEL:
                os.kill(shepherd, caught.si_signo)
            elif self._started and caught.si_signo in ECHOES:
                os.kill(shepherd, ECHOES[caught.si_signo])
        if ended[1]:
            # Without its shepherd the job cannot start. If it has, the daemon ends what is left of it.
            self._cancel(_NOT_STARTED)

    def _follow(self, tail: Tail | None) -> None:
        done, next_look = False, 0.0
        while not done:
            done = self._connection.wait([self._id], timeout=0.3)["done"]
            caught = None if done else signal.sigtimedwait(self._signals, 0)
            if not self._started and not done and time.monotonic() >= next_look:
                self._check_start(None)
                next_look = time.monotonic() + self._interval()
            if caught is not None and caught.si_signo in _ENDING:
                if self._stopped_by is not None:
                    return  # Asked twice: the daemon sees the cancel through without us.
                self._stopped_by = caught.si_signo
                self._cancel()
            if tail is not None:
                tail.copy()

    def _interval(self) -> float:
        """Each look reads the devices, so they grow rarer."""
        waited = time.monotonic() - self._began
        return min(0.3 + waited / 10, 5, max(self._wait_limit - waited, 0.3))

    def _check_start(self, number: int | None) -> None:
        """While the job has not started: says why, and gives up when told to or when it is time."""
        job = self._connection.call(calls.WHY, {"job": self._id})
        self._started = job["state"] not in _NOT_STARTED
        if self._started:
            if self._said and job["state"] not in FINAL and sys.stderr.isatty():
                note(f"job {self._id} has started")
            self._said = None
        elif number in _ENDING:
            self._stopped_by = number
            self._cancel()
        elif job["reason_code"] != "starting" and time.monotonic() - self._began > self._wait_limit:
            self._cancel()
            raise GpuceError(f"gave up after {format_duration(self._wait_limit)}: {job['reason']}")
        elif (
            job["reason_code"] != "starting"
            and (reason := (job["reason_code"], DEAD_END in (job["reason"] or ""))) != self._said
        ):
            self._said = reason
            note(state_in_words(job))
            for line in job["details"]:
                print(f"  {printable(line)}", file=sys.stderr, flush=True)

    def _cancel(self, states: tuple[str, ...] = ()) -> None:
        self._connection.control("cancel", job_filter([self._id], states=states))
