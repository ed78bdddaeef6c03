"""Watches over a job's processes: the time limit, stopping, suspending, and leaving none behind."""

from __future__ import annotations

import os
import signal
import time
from math import inf

from gpuce.model.units import format_duration
from gpuce.shepherd import tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from gpuce.model.attempt import Order
    from gpuce.shepherd.events import Events

# A program's helpers, such as a `tee` on its output, get this long to finish by themselves.
_LINGER = 0.25


class Supervisor:
    """`tick` is called while it waits, and returns the seconds until it wants to be called again."""

    def __init__(self, events: Events, order: Order, tick: Callable[[], float]) -> None:
        self.cause: str | None = None
        self.message: str | None = None
        # Finds a container's processes, the main one first. While it has any, our descendants are only its
        # runtime, which would pass a signal on a second time.
        self.outside: Callable[[], list[int]] = list
        self._events = events
        self._tick = tick
        self._grace = order["grace"]
        self._limit: float = order["spec"].get("time") or inf
        warning, before = order["spec"].get("signal") or ("", 0)
        self._warning: str | None = warning
        self._deadline = time.monotonic() + self._limit
        self._warn_before: float = before
        self._kill_at = inf
        self._suspended_at: float | None = None
        self._program = 0
        self._status: int | None = None
        self._reaped_cpu = 0.0
        self._childless = True

    def processes(self) -> list[int]:
        return self.outside() or ([] if self._childless else tree.descendants([os.getpid()]))

    def cpu_seconds(self) -> float:
        return self._reaped_cpu + tree.cpu_seconds(self.processes())

    def watch(self, pid: int) -> int:
        """The wait status of a program, once it and all that it started have gone."""
        self._program, self._status, self._childless = pid, None, False
        if self.cause is not None:
            # Clearing up after a stop gets a grace of its own, and no more.
            self._kill_at = time.monotonic() + self._grace
        elif self._suspended_at is not None:
            self._freeze()
        while self._status is None:
            self.pause(inf)
        self._end_leftovers()
        return self._status

    def pause(self, seconds: float) -> None:
        """Waits for at most this long, and does what has fallen due."""
        due = self._kill_at
        if self._suspended_at is None and self.cause is None:
            due = min(due, self._deadline - (self._warn_before if self._warning else 0))
        timeout = min(seconds, self._tick(), max(due - time.monotonic(), 0.005))
        for message in self._events.wait(timeout):
            self.obey(message)
        self._reap()
        self._keep_time()

    def obey(self, message: dict[str, Any]) -> None:
        if message["do"] == "cancel":
            self.stop("cancelled", "cancelled on request")
        elif message["do"] == "suspend":
            self._suspend()
        elif message["do"] == "resume":
            self._resume()
        elif message["do"] == "signal" and message["number"] == signal.SIGTERM:
            self.stop("terminated", "stopped by SIGTERM from outside gpuce")
        elif message["do"] == "signal":
            self._signal_program(message["number"])

    def stop(self, cause: str, message: str) -> None:
        """SIGTERM, the grace, then SIGKILL. The first cause is the one that is reported."""
        if self.cause is None:
            self.cause, self.message = cause, message
            self._terminate()

    def _terminate(self) -> None:
        if self._kill_at == inf:
            self._kill_at = time.monotonic() + self._grace
            processes = self.processes()
            tree.send(processes, signal.SIGTERM)
            tree.send(processes, signal.SIGCONT)
            self._suspended_at = None

    def _keep_time(self) -> None:
        now = time.monotonic()
        if now >= self._kill_at:
            tree.send(self.processes(), signal.SIGKILL)
        # Once the program has ended by itself, its leftovers cannot make it late.
        if self._suspended_at is not None or (self._program and self._status is not None):
            return
        if self._warning and now >= self._deadline - self._warn_before:
            self._signal_program(signal.Signals[self._warning])
            self._warning = None
        if now >= self._deadline:
            self.stop("timeout", f"reached its time limit of {format_duration(self._limit)}")

    def _end_leftovers(self) -> None:
        ended = time.monotonic()
        while self.processes():
            waited = time.monotonic() - ended
            if waited >= _LINGER:
                self._terminate()
            self.pause(min(0.01 + waited / 10, 0.25))
        self._program, self._kill_at = 0, inf

    def _signal_program(self, number: int) -> None:
        if self._program and self._status is None:
            tree.send(self.outside()[:1] or [self._program], number)

    def _suspend(self) -> None:
        if self._suspended_at is None and self.cause is None:
            self._suspended_at = time.monotonic()
            self._freeze()

    def _freeze(self) -> None:
        stopped: set[int] = set()
        # A process may fork between being listed and being stopped.
        while running := [pid for pid in self.processes() if pid not in stopped]:
            tree.send(running, signal.SIGSTOP)
            stopped.update(running)

    def _resume(self) -> None:
        if self._suspended_at is not None:
            self._deadline += time.monotonic() - self._suspended_at
            self._suspended_at = None
            # A runtime that was stopped while it started its container must go on too.
            tree.send(reversed(tree.descendants([os.getpid()]) + self.outside()), signal.SIGCONT)

    def _reap(self) -> None:
        try:
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                ours = ended.si_pid == self._program or not tree.is_service(ended.si_pid)
                pid, status, usage = os.wait4(ended.si_pid, 0)
                if ours:
                    self._reaped_cpu += usage.ru_utime + usage.ru_stime
                if pid == self._program:
                    self._status = status
        except ChildProcessError:
            self._childless = True
