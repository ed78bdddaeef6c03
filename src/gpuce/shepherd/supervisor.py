"""Watches over a job's processes: the time limit, stopping, suspending, and leaving none behind."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Collection
from math import inf
from typing import TYPE_CHECKING

from gpuce.model.attempt import Order
from gpuce.model.units import format_duration
from gpuce.shepherd import leftovers
from gpuce.shepherd.events import ECHOES, Event, Events
from gpuce.shepherd.recipients import to_warn
from gpuce.shepherd.sleeps import SleepWatch
from gpuce.shepherd.starters import TaskStarters
from gpuce.shepherd.stopping import Stop
from gpuce.system import tree
from gpuce.system.snapshot import list_names

if TYPE_CHECKING:
    from gpuce.shepherd.containers.keeper import Keeper
# A program's helpers, such as a `tee` on its output, get this long to finish by themselves.
_LINGER = 0.25
_STOPPING_POLL = 0.05
# A script's EXIT trap gets at least this part of the grace, even if its program does not stop.
_CLEARING_SHARE = 0.1
# A scheduler whose count of a job's time is this far behind ours has had the job suspended.
_CLOCKS_APART = 5.0


class Supervisor:
    """`tick` is called while it waits, and returns the seconds until it wants to be called again.

    Nothing here may wait for a file server, not even to import a module.
    """

    def __init__(
        self, events: Events, order: Order, tick: Callable[[], float], warn: Callable[[str], None]
    ) -> None:
        self.cause: str | None = None
        self.message: str | None = None
        # Finds a container's processes, the main one first. While it has any, our descendants are only its
        # runtime, which would pass a signal on a second time.
        self.outside: Callable[[], list[int]] = list
        # Keeps that container alive when its program has exited with 0.
        self.keeper: Keeper | None = None
        # Finds the processes on the job's cards. It is set while the job's own program runs, whose leftovers
        # may be its work, and not for the likes of a prologue.
        self.on_cards: Callable[[], Collection[int]] | None = None
        # Is asked before anything is done about the time limit, and again until it says yes. It may change it.
        self.limit_stands: Callable[[], bool] = lambda: True
        # Whether the job has had its warning signal, from us or through us. A longer limit does not undo that.
        self.ever_warned = False
        # Is told of the warning before the time limit.
        self.on_warning: Callable[[], None] = lambda: None
        # Deals with each signal from outside that is for the program.
        self.on_signal: Callable[[int], None] = self.pass_to_program
        self._has_other_nodes = "each_node" in order["spec"]
        # Whether the programs that it watches lead sessions of their own, as on a terminal of the shepherd's.
        self.in_own_session = False
        self._events = events
        self._warn = warn
        self._tick = tick
        self._grace = order["grace"]
        self._limit: float = order["spec"].get("time") or inf
        warning, before = order["spec"].get("signal") or ("", 0)
        self._warning: str = warning
        self._warned = False
        self._warning_numbers = {int(signal.Signals[warning])} if warning else set()
        if "allocation" in order and "warning" in order["allocation"]:
            self._warning_numbers.add(order["allocation"]["warning"]["signal"])
        # When it would have begun, had it never been suspended.
        self._began = time.monotonic()
        self._warn_before: float = before
        self._stop: Stop | None = None
        self._starters = TaskStarters(order)
        self._kill_at = inf
        self._killing = False
        self._suspended_at: float | None = None
        self._program = 0
        self._status: int | None = None
        self._reaped_cpu = 0.0
        self._childless = True
        self._sleeps = SleepWatch()

    def processes(self) -> list[int]:
        if self._kept:
            return self.outside()
        return self.outside() or ([] if self._childless else tree.descendants([os.getpid()]))

    def cpu_seconds(self) -> float:
        return self._reaped_cpu + tree.cpu_seconds(self.processes())

    @property
    def program_has_failed(self) -> bool:
        """Of the one that is being watched, whose other processes may still be there."""
        return bool(self._program and self._status)

    def watch(self, pid: int) -> int:
        """The wait status of a program, once it and all that it started have gone."""
        self._program, self._status, self._childless = pid, None, False
        if self.cause is not None:
            # Clearing up after a stop gets a grace of its own, and no more.
            self._kill_at = time.monotonic() + self._grace
        elif self._suspended_at is not None:
            self._freeze()
        self._sleeps = SleepWatch()
        while self._status is None:
            self.pause(self._sleeps.tick(self.processes))
            if self.keeper and self._kept:
                self._end_leftovers(True, self.keeper.session)
                self.keeper.release()
                if self.cause is not None:
                    self._kill_at = time.monotonic() + self._grace
        self._end_leftovers(self._status == 0, pid if self.in_own_session else os.getsid(0))
        self._program = 0
        return self._status

    def pause(self, seconds: float) -> None:
        """Waits for at most this long, and does what has fallen due."""
        due = self._kill_at
        if self._suspended_at is None and self.cause is None:
            due = min(due, self._next_due)
        if self._stop and not self._stop.finished:
            seconds = min(seconds, _STOPPING_POLL)
        timeout = min(seconds, self._tick(), max(due - time.monotonic(), 0.005))
        messages = self._events.wait(timeout, self.keeper.news if self.keeper else None)
        if self.keeper:
            self.keeper.listen()
        for message in messages:
            self.obey(message)
        self._reap()
        self._keep_time()

    def obey(self, message: Event) -> None:
        if message["do"] == "signal" and message["number"] in self._warning_numbers:
            self.ever_warned = True
        if message["do"] == "cancel":
            self.stop("cancelled", "cancelled on request")
        elif message["do"] == "suspend":
            self._suspend()
        elif message["do"] == "resume":
            self._resume()
        elif message["do"] == "limit":
            self.change_limit(message["seconds"] or inf)
        elif message["do"] == "signal" and message["number"] == signal.SIGTERM:
            self.stop("terminated", "stopped by SIGTERM from outside gpuce")
        elif message["do"] == "signal" and message["number"] in ECHOES.values():
            # The terminal's signal has reached the program, unless the runtime passed it on to a keeper.
            if self.keeper and self.keeper.pid:
                self._signal_program(message["number"] - signal.SIGRTMIN)
        elif message["do"] == "signal":
            self.on_signal(message["number"])

    def pass_to_program(self, number: int) -> None:
        # These two are how a scheduler, or a person, asks for a checkpoint.
        if number not in (signal.SIGUSR1, signal.SIGUSR2) or not self._signal_catchers(number):
            self._signal_program(number)

    def give_warning(self) -> None:
        self.on_warning()
        if self._signal_catchers(signal.Signals[self._warning]):
            self.ever_warned = True
        elif self._program or not self._has_other_nodes:
            self._warn(f"{self._warning} was not sent, since none of its processes had a handler for it")

    def end_orphans(self) -> None:
        """Stops what a shepherd that was our child has left running, and waits for it."""
        self._childless = False
        self._terminate()
        self._end_leftovers(False, 0)

    def stop(self, cause: str, message: str) -> None:
        """SIGTERM, the grace, then SIGKILL. The first cause is the one that is reported."""
        if self.cause is None:
            self.cause, self.message = cause, message
            self._terminate()

    def change_limit(self, limit: float, used: float | None = None) -> None:
        """`used` is how much of it a scheduler has counted. A job that was warned too early is warned again."""
        now = time.monotonic()
        if used is not None and now - self._began - used > _CLOCKS_APART:
            self._began = now - used
        self._limit = limit
        self._warned = self._warned and now >= self._deadline - self._warn_before

    @property
    def _deadline(self) -> float:
        return self._began + self._limit

    @property
    def _next_due(self) -> float:
        return self._deadline - (self._warn_before if self._warning and not self._warned else 0)

    @property
    def _kept(self) -> bool:
        """Whether the program has exited in a container whose runtime still runs."""
        return self.keeper is not None and self.keeper.waiting and self._status is None

    def _terminate(self) -> None:
        if self._kill_at == inf:
            self._kill_at = time.monotonic() + self._grace
            contained = self.outside()
            main_process = contained[0] if contained else None
            self._stop = Stop(contained or self.processes(), main_process, self._starters.terminate)
            self._suspended_at = None

    def _kill(self) -> None:
        processes = self.processes()
        if not self._killing and (names := list_names(tree.snapshot(processes))):
            self._killing = True
            self._warn(f"gpuce killed what outlasted the grace of {format_duration(self._grace)}: {names}")
        spared = self._starters.ending_their_tasks()
        tree.send([pid for pid in processes if pid not in spared], signal.SIGKILL)

    def _keep_time(self) -> None:
        now = time.monotonic()
        if now >= self._kill_at:
            self._kill()
        elif self._stop:
            if now >= self._kill_at - self._grace * _CLEARING_SHARE:
                self._stop.end_wrappers(self.processes)
            self._stop.go_on(self.processes)
        # Once the program has ended by itself, its leftovers cannot make it late.
        if self._suspended_at is not None or self._kept or (self._program and self._status is not None):
            return
        if self.cause is not None or now < self._next_due or not self.limit_stands():
            return
        if self._warning and not self._warned and now >= self._next_due:
            self._warned = True
            self.give_warning()
        if now >= self._deadline:
            self.stop("timeout", f"reached its time limit of {format_duration(self._limit)}")

    def _end_leftovers(self, succeeded: bool, session: int) -> None:
        exited, waited = tree.uptime(), 0.0
        while self.processes():
            if waited >= _LINGER and self._kill_at == inf and self._suspended_at is None:
                self._judge_leftovers(succeeded, session, exited, waited)
            before, running = time.monotonic(), self._suspended_at is None
            self.pause(min(0.01 + waited / 10, 0.25) if running else inf)
            waited += time.monotonic() - before if running else 0
        self._stop, self._kill_at, self._killing = None, inf, False

    def _judge_leftovers(self, succeeded: bool, session: int, exited: float, waited: float) -> None:
        """Begins to end them, unless it is too soon to tell whether they are the job's work."""
        left, work = tree.snapshot(self.processes()), []
        if succeeded and self.on_cards:
            young = leftovers.started_last(left, exited, self._sleeps.seen)
            if young and waited < leftovers.PATIENCE_SECONDS:
                return
            work = leftovers.abandoned_work(young, session, self.on_cards)
        if work:
            self.cause, self.message = "left_running", leftovers.failure(work)
        if helpers := list_names(process for process in left if process not in work):
            self._warn(f"gpuce ended what the program left running: {helpers}")
        self._terminate()

    def _signal_catchers(self, number: int) -> bool:
        """Whether there were any."""
        catchers = to_warn(tree.snapshot(self.processes()), number)
        tree.send([process.pid for process in catchers], number)
        return bool(catchers)

    def _signal_program(self, number: int) -> None:
        if self._program and self._status is None and not self._kept:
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
            self._began += time.monotonic() - self._suspended_at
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
