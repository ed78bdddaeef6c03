"""Numbered messages in both directions, over a pair of descriptors. Both ends of an SSH channel use this.

A message travels as frames: a header, and at most `_PIECE` bytes. Frames of different messages may alternate.
A frame of an unknown kind only shows that the other end is alive, so a later release can add kinds.
"""

from __future__ import annotations

import heapq
import os
import selectors
import struct
import threading
import time
import zlib
from contextlib import suppress
from itertools import count

from gpuce.model.errors import TooLarge

# What the agent writes first. Whatever comes before it is from the host's shell.
MARKER = b"\n\0gpuce agent 7c1e5a94\0\n"
MOST_BYTES = 64 << 20
HEARTBEATS_IN_A_TIMEOUT = 4
_PIECE = 64 << 10
# Its kind, whether it is compressed, its message's number, and its size.
_HEADER = struct.Struct("!B?II")
_HEARTBEAT, _PART, _LAST_PART = range(3)
# A piece that does not shrink is likely to be followed by more of its kind.
_UNTRIED_PIECES = 7
# Unlike epoll and kqueue, these take any descriptor.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class WireBroken(Exception):
    """Nothing more can be sent or received."""


class WireSilent(WireBroken):
    """Not even a heartbeat has come."""


class WireGarbled(WireBroken):
    """What has come is not what gpuce sends."""


class Wire:
    """Any thread may `send`. One thread keeps calling `receive`, which does all the reading and writing."""

    def __init__(
        self, reader: int, writer: int, patience: float, heartbeat: float, read: bytes = b""
    ) -> None:
        """It bears `patience` seconds of silence, and is never silent for more than `heartbeat` itself."""
        self.patience, self.heartbeat = patience, heartbeat
        self._reader, self._writer = reader, writer
        self._woken, self._waker = os.pipe()
        for descriptor in reader, writer, self._woken, self._waker:
            os.set_blocking(descriptor, False)
        self._heard = self._spoke = time.monotonic()
        self._incoming = bytearray(read)
        self._unfinished: dict[int, bytearray] = {}
        self._frame = b""
        self._untried = 0
        self._lock = threading.Lock()
        self._is_open = True
        # The message with the least left goes first, so that no call waits for a file.
        self._outgoing: list[tuple[int, int, int, memoryview]] = []
        self._turns = count()

    def send(self, number: int, message: bytes) -> None:
        """Never waits. If the wire has broken, the message is dropped."""
        if len(message) > MOST_BYTES:
            raise TooLarge(f"at most {MOST_BYTES >> 20} MiB can cross an SSH connection at once")
        with self._lock:
            if self._is_open:
                heapq.heappush(self._outgoing, (len(message), next(self._turns), number, memoryview(message)))
                with suppress(BlockingIOError):
                    os.write(self._waker, b".")

    def receive(self) -> tuple[int, bytes]:
        """The next whole message, after its number."""
        while (message := self._take_message()) is None:
            try:
                self._exchange()
            except OSError as error:
                raise WireBroken(error.strerror) from None
        return message

    def close(self) -> None:
        """For the thread that receives. The reader and the writer stay open."""
        with self._lock:
            self._is_open = False
            os.close(self._woken)
            os.close(self._waker)

    def interrupt(self) -> None:
        """Makes `receive` give up, from any thread."""
        with self._lock:
            if self._is_open:
                self._is_open = False
                with suppress(BlockingIOError):
                    os.write(self._waker, b".")

    def _exchange(self) -> None:
        self._frame = self._frame or self._next_frame()
        until = self._heard + self.patience
        with Selector() as selector:
            selector.register(self._reader, selectors.EVENT_READ)
            selector.register(self._woken, selectors.EVENT_READ)
            if self._frame:
                selector.register(self._writer, selectors.EVENT_WRITE)
            else:
                until = min(until, self._spoke + self.heartbeat)
            # Before the wait, so that a process which was stopped looks for what has come meanwhile.
            now = time.monotonic()
            ready = {key.fd for key, _ in selector.select(until - now)}
        if self._woken in ready:
            os.read(self._woken, _PIECE)
        if not self._is_open:
            raise WireBroken("it was closed")
        if self._reader in ready:
            if not (data := os.read(self._reader, 4 * _PIECE)):
                raise WireBroken("the other end has gone")
            self._incoming += data
            self._heard = time.monotonic()
        elif now >= self._heard + self.patience:
            raise WireSilent
        if self._writer in ready:
            with suppress(BlockingIOError):
                self._frame = self._frame[os.write(self._writer, self._frame) :]
                self._spoke = time.monotonic()

    def _next_frame(self) -> bytes:
        with self._lock:
            if not self._outgoing:
                is_due = time.monotonic() >= self._spoke + self.heartbeat
                return _HEADER.pack(_HEARTBEAT, False, 0, 0) if is_due else b""
            _, turn, number, message = heapq.heappop(self._outgoing)
            piece, rest = bytes(message[:_PIECE]), message[_PIECE:]
            if rest:
                heapq.heappush(self._outgoing, (len(rest), turn, number, rest))
        body = self._shrunk(piece)
        return _HEADER.pack(_PART if rest else _LAST_PART, body is not piece, number, len(body)) + body

    def _shrunk(self, piece: bytes) -> bytes:
        if len(piece) == _PIECE and self._untried:
            self._untried -= 1
            return piece
        if len(packed := zlib.compress(piece, 1)) < 0.9 * len(piece):
            return packed
        self._untried = _UNTRIED_PIECES * (len(piece) == _PIECE)
        return piece

    def _take_message(self) -> tuple[int, bytes] | None:
        while len(self._incoming) >= _HEADER.size:
            kind, is_compressed, number, size = _HEADER.unpack_from(self._incoming)
            if size > _PIECE:
                raise WireGarbled
            if len(self._incoming) < (end := _HEADER.size + size):
                break
            body = bytes(self._incoming[_HEADER.size : end])
            del self._incoming[:end]
            if kind in (_PART, _LAST_PART):
                self._unfinished.setdefault(number, bytearray()).extend(
                    _expanded(body) if is_compressed else body
                )
                # Only a shorter message overtakes another, so together they are no more than the longest.
                held = sum(max(len(begun), _PIECE) for begun in self._unfinished.values())
                if held > MOST_BYTES + _PIECE:
                    raise WireGarbled
                if kind == _LAST_PART:
                    return number, bytes(self._unfinished.pop(number))
        return None


def _expanded(body: bytes) -> bytes:
    expander = zlib.decompressobj()
    with suppress(zlib.error):
        piece = expander.decompress(body, _PIECE + 1)
        if expander.eof and len(piece) <= _PIECE:
            return piece
    raise WireGarbled
