"""The laptop's side of `run` on a host: it joins our streams, terminal and signals to those of `hostsession` there."""

from __future__ import annotations

import errno
import json
import os
import signal
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from queue import Empty, SimpleQueue

from gpuce.api import streams
from gpuce.api.streams import ForegroundControl
from gpuce.api.types import Accepted
from gpuce.connections.base import Connection
from gpuce.connections.streams import FarStream
from gpuce.model.errors import GpuceError
from gpuce.system.signals import HeldSignals

# How soon a signal or a new size is passed on.
_GLANCE_SECONDS = 0.05


class HostRun:
    """`job` is the id in the host's queue."""

    def __init__(
        self, connection: Connection, job: int, accepted: Accepted, wait_limit: float, waited: float
    ) -> None:
        # Our terminal is the job's alone only if it has both. In a pipeline, the other programs need it as it is.
        self._has_keys = os.isatty(0) and os.isatty(1) and _in_foreground(0)
        self._screens = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]
        self._size = self._measure()
        names = connection.call(
            streams.RUN_FOREGROUND,
            {
                "job": job,
                "known_as": accepted["id"],
                "warned": accepted["warnings"],
                "wait_limit": None if wait_limit == inf else wait_limit,
                "waited": waited,
                "on_terminal": [0] * self._has_keys + self._screens,
                "size": self._size,
                "joined": os.path.sameopenfile(1, 2),
            },
        )
        self._control, self._input = (
            FarStream(connection, names["control"]),
            FarStream(connection, names["stdin"]),
        )
        self._outputs = {
            name: descriptor for descriptor, name in ((2, names["stderr"]), (1, names["stdout"]))
        }
        self._connection = connection
        self._status = b""
        self._ended: SimpleQueue[Exception | None] = SimpleQueue()

    def until_the_end(self, signals: HeldSignals) -> int:
        """Returns the exit status, once all the output has come."""
        copies = [
            partial(FarStream(self._connection, name).copy_to, ours) for name, ours in self._outputs.items()
        ]
        with _raw(0, self._has_keys):
            threading.Thread(target=self._copy_input, daemon=True).start()
            for work in (tasks := [self._read_status, *copies]):
                threading.Thread(target=self._do, args=[work], daemon=True).start()
            for _ in tasks:
                self._await_one(signals)
        if not self._status.isdigit() or int(self._status) > 255:
            raise GpuceError("the process that ran it there has gone")
        return int(self._status)

    def _await_one(self, signals: HeldSignals) -> None:
        while True:
            while number := signals.take():
                self._tell({"signal": signal.Signals(number).name})
            if (size := self._measure()) != self._size:
                self._size = size
                self._tell({"size": size})
            with suppress(Empty):
                if error := self._ended.get(timeout=_GLANCE_SECONDS):
                    raise error
                return

    def _do(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # The main thread raises it.
            self._ended.put(error)
        else:
            self._ended.put(None)

    def _read_status(self) -> None:
        self._status = self._control.read()[:8]

    def _tell(self, control: ForegroundControl) -> None:
        self._control.write(json.dumps(control).encode() + b"\n")

    def _copy_input(self) -> None:
        # In the background, reading the terminal then fails instead of stopping us. The job may never want any.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTIN})
        with suppress(GpuceError):  # The other streams say so too.
            while data := _read_input():
                if not self._input.write(data):
                    break
            if not self._has_keys:
                self._input.close()

    def _measure(self) -> tuple[int, int]:
        with suppress(termios.error, IndexError):
            return termios.tcgetwinsize(self._screens[0])
        return 0, 0


def _read_input() -> bytes:
    while True:
        try:
            return os.read(0, streams.LARGEST_PIECE)
        except OSError as error:
            if error.errno != errno.EAGAIN and not (error.errno == errno.EIO and os.isatty(0)):
                return b""
        time.sleep(_GLANCE_SECONDS)


def _in_foreground(terminal: int) -> bool:
    try:
        return os.tcgetpgrp(terminal) == os.getpgrp()
    except OSError:
        return True  # It is not our controlling terminal, so there is no background.


@contextmanager
def _raw(terminal: int, wanted: bool) -> Iterator[None]:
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
