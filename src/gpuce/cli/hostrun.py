"""The laptop's side of `run` on a host: it joins our streams, terminal and signals to `hostsession` there."""

from __future__ import annotations

import json
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from gpuce.api.streams import LARGEST_PIECE, RUN_FOREGROUND, ForegroundControl, ForegroundRequest
from gpuce.cli.ownstreams import GLANCE_SECONDS, raw, read_input, screen_size
from gpuce.connections.base import Connection
from gpuce.connections.streams import FarStream
from gpuce.model.errors import GpuceError
from gpuce.system.signals import HeldSignals


class HostRun:
    def __init__(self, connection: Connection, request: ForegroundRequest) -> None:
        self._has_keys, self._size = 0 in request["on_terminal"], request["size"]
        names = connection.call(RUN_FOREGROUND, request)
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
        with raw(0, self._has_keys):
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
            if (size := screen_size()) != self._size:
                self._size = size
                self._tell({"size": size})
            with suppress(Empty):
                if error := self._ended.get(timeout=GLANCE_SECONDS):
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
        with suppress(GpuceError):  # The other streams say so too.
            while data := read_input(LARGEST_PIECE):
                if not self._input.write(data):
                    break
            if not self._has_keys:
                self._input.close()
