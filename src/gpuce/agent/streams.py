"""The descriptors that the laptop reads and writes as streams."""

from __future__ import annotations

import errno
import os
import select

from gpuce.agent.dispatch import Agent
from gpuce.api import streams
from gpuce.api.streams import OneStream, StreamPiece
from gpuce.connections.streams import write_all
from gpuce.model.errors import Unreachable

# Its reader or writer has gone. A terminal says so with EIO.
_ENDED = errno.EPIPE, errno.ECONNRESET, errno.EIO
_PLENTY, _MILLISECONDS_FOR_MORE = 1 << 17, 2


class AgentStreams:
    """They are closed when the agent ends, so whatever is at their other ends learns of a cut link."""

    def __init__(self, agent: Agent) -> None:
        self._descriptors: dict[str, int] = {}
        agent.bind(streams.READ_STREAM, self._read)
        agent.bind(streams.WRITE_STREAM, self._write)
        agent.bind(streams.CLOSE_STREAM, self._close)

    def add(self, descriptor: int) -> str:
        """Takes it over, and returns its name, which no later agent will have."""
        self._descriptors[name := os.urandom(8).hex()] = descriptor
        return name

    def _read(self, params: OneStream) -> bytes:
        descriptor, data, waiting = self._descriptor(params), b"", select.poll()
        waiting.register(descriptor, select.POLLIN)
        try:
            data = os.read(descriptor, streams.LARGEST_PIECE)
            # A socket holds far less than a round trip can carry, so a writer that had filled it may go on.
            while _PLENTY <= len(data) < streams.LARGEST_PIECE and waiting.poll(_MILLISECONDS_FOR_MORE):
                if not (more := os.read(descriptor, streams.LARGEST_PIECE - len(data))):
                    break
                data += more
        except OSError as error:
            if error.errno not in _ENDED:
                raise
        return data

    def _write(self, params: StreamPiece) -> bool:
        try:
            write_all(self._descriptor(params), params["data"])
        except OSError as error:
            if error.errno not in _ENDED:
                raise
            return False
        return True

    def _close(self, params: OneStream) -> None:
        descriptor = self._descriptor(params)
        del self._descriptors[params["stream"]]
        os.close(descriptor)

    def _descriptor(self, params: OneStream) -> int:
        if (descriptor := self._descriptors.get(params["stream"])) is None:
            raise Unreachable("the link was cut")
        return descriptor
