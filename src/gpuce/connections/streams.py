"""The laptop's end of a stream that a host's agent holds. Each method blocks, and raises `Unreachable` after a cut."""

from __future__ import annotations

import os
import select

from gpuce.api import streams
from gpuce.connections.base import Connection


class FarStream:
    """One thread may read while another writes."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection, self._name = connection, name

    def read(self) -> bytes:
        """Nothing at its end."""
        return self._connection.call(streams.READ_STREAM, {"stream": self._name})

    def write(self, data: bytes) -> bool:
        """False if nothing reads it any more."""
        return self._connection.call(streams.WRITE_STREAM, {"stream": self._name, "data": data})

    def close(self) -> None:
        self._connection.call(streams.CLOSE_STREAM, {"stream": self._name})

    def copy_to(self, descriptor: int) -> None:
        """Until either side has had enough. A writer there then meets a broken pipe, as it would here."""
        try:
            while data := self.read():
                write_all(descriptor, data)
        except BrokenPipeError:
            self.close()


def write_all(descriptor: int, data: bytes) -> None:
    """Another program may have made it non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
