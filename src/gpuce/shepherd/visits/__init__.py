"""The job's door, through which its owner runs a command beside it or reaches its port.

Each visit has a helper, which is a fork of the shepherd. So what it starts has the job's cgroup, limits and
isolation, and is ended here before the cards are let go. The helper counts as a service, which keeps a visitor's
processes out of the job's warning, grace and leftovers.
"""

from __future__ import annotations

import fcntl
import os
import signal
import socket
import time
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING

from gpuce.shepherd.steps import Step
from gpuce.system import door, tree

if TYPE_CHECKING:
    from gpuce.shepherd.attempt import Attempt

# Between SIGHUP and SIGKILL, once the job has ended. A helper that takes twice as long is not waited for.
NOTICE_SECONDS = 1.0
# A job that is over by then spares the daemon a write for its port.
_PORT_SECONDS = 0.25


class Visits(Step):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._listener: socket.socket | None = None
        # Each one's birth, by its pid.
        self._helpers: dict[int, int | None] = {}
        self._tell_port_at = time.monotonic() + _PORT_SECONDS

    def begin(self) -> None:
        try:
            self._listener = door.listen(door.name_of(self.attempt.order["token"], "visits"))
        except OSError as error:
            self.attempt.warn(f"`attach` and `forward` cannot reach it: {error.strerror}")
            return
        # A knock cuts the shepherd's wait short as a child's end does, so a job needs no thread for its door.
        fcntl.fcntl(self._listener, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._listener, fcntl.F_SETSIG, signal.SIGCHLD)
        fcntl.fcntl(self._listener, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)

    def tick(self) -> float:
        while self._listener and (visitor := door.admit(self._listener)):
            if self.attempt.container:
                self.attempt.container.has_had_visitors = True
            with visitor, suppress(OSError):  # The owner has used up their processes.
                helper = self._start_helper(visitor)
                self._helpers = {pid: self._helpers[pid] for pid in self._living()}
                self._helpers[helper] = tree.birth(helper)
        return self._tell_port()

    def end(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None
        tree.send(self._living(), signal.SIGTERM)
        give_up = time.monotonic() + 2 * NOTICE_SECONDS
        while self._living() and time.monotonic() < give_up:
            time.sleep(0.005)
        # Stopped, it starts nothing more, and what it has started stays beneath it.
        tree.send(late := self._living(), signal.SIGSTOP)
        kill_started_by(late, self.attempt)
        tree.send(late, signal.SIGKILL)
        for pid in late:
            os.waitpid(pid, 0)

    def _tell_port(self) -> float:
        """A listing reads no progress, so a local daemon is told. Returns the seconds until the next try."""
        link, port = self.attempt.shepherd.events.link, self.attempt.receipt.get("port")
        if link is None or port is None:
            return inf
        if (now := time.monotonic()) >= self._tell_port_at:
            told = link.send({"port": port, "token": self.attempt.order["token"]})
            self._tell_port_at = inf if told else now + 1
        return self._tell_port_at - now

    def _living(self) -> list[int]:
        return [pid for pid, born in self._helpers.items() if born is not None and tree.birth(pid) == born]

    def _start_helper(self, visitor: socket.socket) -> int:
        shepherd = os.getpid()
        # The helper keeps them all blocked, and waits for the two that matter to it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            if helper := os.fork():
                return helper
            try:
                tree.name_this_process(tree.VISIT)
                from gpuce.shepherd.visits.helper import VisitHelper

                VisitHelper(self.attempt, visitor, shepherd).serve()
            finally:
                os._exit(0)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def started_by(helpers: list[int], attempt: Attempt) -> list[int]:
    """Those that still live."""
    found = [pid for pid in tree.descendants(helpers) if tree.birth(pid) is not None]
    for helper in helpers if attempt.container else ():
        found += tree.Marked(tree.visitors_mark(attempt.order["token"], helper)).processes()
    return list(dict.fromkeys(found))


def kill_started_by(helpers: list[int], attempt: Attempt) -> None:
    """Returns once all have gone, since only then are their cards free."""
    while left := started_by(helpers, attempt):
        tree.send(left, signal.SIGKILL)
        time.sleep(0.005)
