"""A job that `gpuce run` waits for: saying why it waits, passing on signals, and ending as it does."""

from __future__ import annotations

import os
import signal
import sys
import time
from typing import TYPE_CHECKING

from gpuce.api import calls
from gpuce.api.calls import job_filter
from gpuce.api.types import JobView
from gpuce.cli.following import Tail
from gpuce.cli.jobtext import state_in_words
from gpuce.cli.output import note, printable, warn
from gpuce.cli.owninput import has_data
from gpuce.cli.receipts import closing_line
from gpuce.connections.base import Connection
from gpuce.connections.delays import SILENT_SECONDS
from gpuce.connections.local import SocketConnection
from gpuce.model.device import DEAD_END
from gpuce.model.errors import GpuceError
from gpuce.model.runinput import no_input_on
from gpuce.model.states import FINAL
from gpuce.model.units import format_duration
from gpuce.system.signals import HeldSignals

if TYPE_CHECKING:
    from gpuce.cli.jobinput import JobInput

_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
RELAYED = _ENDING | {signal.SIGUSR1, signal.SIGUSR2}
_WAKING = {signal.SIGCHLD, signal.SIGALRM}
# The `si_code` of a signal that the terminal sent to the whole process group.
_FROM_KERNEL = 0x80
_NOT_STARTED = ("waiting", "held")


class ForegroundJob:
    """`known_as` is its id for the user, if another queue has handed it over. It has `waited` so long already."""

    def __init__(
        self,
        connection: Connection,
        job: int,
        wait_limit: float,
        signals: HeldSignals,
        known_as: int | None = None,
        waited: float = 0,
    ) -> None:
        self._connection = connection
        self._id, self._known_as = str(job), known_as or job
        self.wait_limit = wait_limit
        self.signals = signals
        self._began = time.monotonic() - waited
        self._said: object = None
        self._started = False
        self._stopped_by: int | None = None

    @property
    def waited(self) -> float:
        return time.monotonic() - self._began

    def run_here(self, leader: int | None = None) -> None:
        """Its shepherd is our child, so the program has our terminal, and yet keeps its shepherd if we are killed.

        The process `leader` sends a terminal's signals as a terminal does, to the whole group.
        """
        from gpuce.shepherd.local import serve_foreground

        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # Only a signal that is waited for tells who sent it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self.signals.numbers | _WAKING)
        while number := self.signals.take():
            os.kill(os.getpid(), number)
        self._connection.close()
        group = os.getpgrp()
        if not (shepherd := os.fork()):
            stayed = False
            try:
                stayed = serve_foreground(int(self._id), group, mask)
            finally:
                os._exit(not stayed)
        try:
            self._stay_beside(shepherd, leader)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals.numbers - mask)
        self.follow(logs=False)

    def handed_over(self) -> int | None:
        """Waits for its id in a host's queue. None if it is not going to run."""
        while self._stopped_by is None:
            job = self._connection.show(self._id)
            if job["state"] in FINAL:
                break
            if (job["native_id"] or "").isdecimal():
                return int(job["native_id"] or "")
            self._connection.wait([self._id], timeout=min(self._interval(), 1))
            self._check_start(self.signals.take())
        return None

    def follow(self, logs: bool, given: JobInput | None = None, drops_input: bool = False) -> None:
        """Until it has ended. A signal cancels it. With `drops_input`, input may yet come, which it cannot be given."""
        tail = Tail(self._connection, self._connection.show(self._id)) if logs else None
        done, next_look = False, 0.0
        while not done:
            done = self._connection.wait([self._id], timeout=0.3)["done"]
            caught = None if done else self.signals.take()
            self._started |= given is not None and given.has_joined
            if drops_input and has_data():
                drops_input = False
                self._own_up_to_lost_input()
            if not self._started and not done and time.monotonic() >= next_look:
                self._check_start(None)
                next_look = time.monotonic() + self._interval()
            if caught in _ENDING:
                if self._stopped_by is not None:
                    break  # Asked twice: the daemon sees the cancel through without us.
                self._stopped_by = caught
                self.cancel()
            if tail is not None:
                given.copy_logs(tail) if given else tail.copy()
        if given and tail:
            given.close()
            given.copy_logs(tail)

    def exit_status(self, warned: list[str]) -> int:
        """Also says how it has ended, unless the status says it all."""
        job = self._as_known(self._connection.show(self._id))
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

    def cancel(self, states: tuple[str, ...] = ()) -> None:
        self._connection.control("cancel", job_filter([self._id], states=states))

    def _own_up_to_lost_input(self) -> None:
        job = self._connection.show(self._id)
        if job["state"] in _NOT_STARTED:
            self.cancel()
            raise no_input_on(f"the target {job['target']}")
        warn([f"input has come for job {self._known_as}, but {job['target']} cannot give it to a job"])

    def _stay_beside(self, shepherd: int, leader: int | None) -> None:
        from gpuce.shepherd.events import ECHOES

        while not (ended := os.waitpid(shepherd, os.WNOHANG))[0]:
            # Not `sigtimedwait`: after Ctrl-Z has outlasted its timeout, CPython returns a made-up signal.
            signal.setitimer(signal.ITIMER_REAL, SILENT_SECONDS if self._started else self._interval())
            caught = signal.sigwaitinfo(self.signals.numbers | _WAKING)
            if caught.si_signo == signal.SIGCHLD:
                continue
            if not self._started:
                self._check_start(caught.si_signo)
            elif caught.si_signo == signal.SIGALRM and isinstance(self._connection, SocketConnection):
                # The shepherd stays until the daemon has heard of the job's end.
                self._connection.mention_stopped_daemon()
            to_group = caught.si_code == _FROM_KERNEL or (
                caught.si_pid == leader and caught.si_signo in ECHOES
            )
            if self._started and caught.si_signo in RELAYED and not to_group:
                os.kill(shepherd, caught.si_signo)
            elif self._started and caught.si_signo in ECHOES:
                os.kill(shepherd, ECHOES[caught.si_signo])
        if ended[1]:
            # Without its shepherd the job cannot start. If it has, the daemon ends what is left of it.
            self.cancel(_NOT_STARTED)

    def _interval(self) -> float:
        """Each look reads the devices, so they grow rarer."""
        return min(0.3 + self.waited / 10, 5, max(self.wait_limit - self.waited, 0.3))

    def _check_start(self, number: int | None) -> None:
        """While the job has not started: says why, and gives up when told to or when it is time."""
        job = self._connection.call(calls.WHY, {"job": self._id})
        self._started = job["state"] not in _NOT_STARTED
        if self._started:
            if self._said and job["state"] not in FINAL and sys.stderr.isatty():
                note(f"job {self._known_as} has started")
            self._said = None
        elif number in _ENDING:
            self._stopped_by = number
            self.cancel()
        elif job["reason_code"] != "starting" and self.waited > self.wait_limit:
            self.cancel()
            raise GpuceError(f"gave up after {format_duration(self.wait_limit)}: {job['reason']}")
        elif (
            job["reason_code"] != "starting"
            and (reason := (job["reason_code"], DEAD_END in (job["reason"] or ""))) != self._said
        ):
            self._said = reason
            note(state_in_words(self._as_known(job)))
            for line in job["details"]:
                print(f"  {printable(line)}", file=sys.stderr, flush=True)

    def _as_known(self, job: JobView) -> JobView:
        return {**job, "id": self._known_as}
