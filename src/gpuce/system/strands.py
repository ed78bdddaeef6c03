"""Several streams of bytes, and messages beside them, within one stream.

Each strand has a window, so one whose reader is slow holds up no other, and no message. Frames that gather while
a write is under way leave together, since a write may cost a round trip.
"""

from __future__ import annotations

import json
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from gpuce.system import frames

PIECE = 1 << 17
# How much of a strand may be on its way, or wait to be delivered.
_WINDOW = 1 << 20
_LARGEST_WRITE = 1 << 20
# Of frames. The last three say that so much has been delivered, that no more is coming, and that no more is wanted.
_MESSAGE, _DATA, _TAKEN, _ENDED, _UNWANTED = range(5)


class Braid:
    """`read` gives nothing at its end, and `write` says whether anything still reads. Both may block."""

    def __init__(self, read: Callable[[], bytes], write: Callable[[bytes], bool]) -> None:
        self._read, self._write = read, write
        self._strands: dict[int, Strand] = {}
        self._outbox = bytearray()
        self._writing = self._ended = self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_writing, daemon=True).start()

    def say(self, message: object) -> None:
        self.post(_MESSAGE, 0, json.dumps(message).encode())

    def messages(self) -> Iterator[Any]:
        """Until the stream ends, or makes no sense. Strands get their bytes only while this is being read."""
        try:
            for kind, number, body in self._frames():
                if kind == _MESSAGE:
                    yield json.loads(body)
                elif strand := self._strands.get(number):
                    strand.hear(kind, body)
        except (ValueError, RecursionError):
            pass
        finally:
            with self._changed:
                self._ended, strands = True, list(self._strands.values())
            for strand in strands:
                strand.cut()

    def strand(self, number: int) -> Strand:
        """Each end must have it before the other sends anything on it."""
        with self._changed:
            strand = self._strands[number] = Strand(self, number)
            if self._ended:
                strand.cut()
        return strand

    def drop(self, number: int) -> None:
        with self._changed:
            del self._strands[number]

    def post(self, kind: int, number: int, body: bytes = b"") -> None:
        """It never blocks. The windows bound what can gather."""
        with self._changed:
            self._outbox += frames.pack(kind, number, body)
            self._changed.notify_all()

    def flush(self, patience: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._outbox or self._writing), patience)

    def close(self) -> None:
        """Ends its thread. The stream is its owner's to close."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _frames(self) -> Iterator[tuple[int, int, bytes]]:
        unpacker = frames.Unpacker()
        while data := self._read():
            yield from unpacker.feed(data)

    def _keep_writing(self) -> None:
        is_open = True
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._outbox or self._closed)
                if self._closed:
                    return
                self._writing, data = True, bytes(self._outbox[:_LARGEST_WRITE])
                del self._outbox[:_LARGEST_WRITE]
            is_open = is_open and self._write(data)


class Strand:
    """It carries bytes both ways. One thread may send while another delivers."""

    def __init__(self, braid: Braid, number: int) -> None:
        self._braid, self._number = braid, number
        self._changed = threading.Condition()
        self._room, self._wanted = _WINDOW, True
        self._arrived: deque[bytes] = deque()
        self._waiting_bytes, self._complete = 0, False

    def send_from(self, read: Callable[[], bytes]) -> None:
        """Until `read`, which gives at most a `PIECE`, gives nothing, or the other end wants no more."""
        while self._has_room() and (data := read()):
            with self._changed:
                self._room -= len(data)
            self._braid.post(_DATA, self._number, data)
        self._braid.post(_ENDED, self._number)

    def deliver_to(self, write: Callable[[bytes], bool]) -> bool:
        """Until the other end has sent all, or `write` fails. Returns whether all was written."""
        untold = 0
        while data := self._next():
            if not write(data):
                self._braid.post(_UNWANTED, self._number)
                return False
            # Not for each piece, or every key that is echoed would cost another round trip.
            if (untold := untold + len(data)) >= PIECE:
                self._braid.post(_TAKEN, self._number, b"%d" % untold)
                untold = 0
        return True

    def hear(self, kind: int, body: bytes) -> None:
        with self._changed:
            if kind == _DATA and body:
                self._arrived.append(body)
                self._waiting_bytes += len(body)
                if self._waiting_bytes > _WINDOW + PIECE:
                    raise ValueError("the other end has overrun its window")
            elif kind == _TAKEN:
                self._room += int(body)
            elif kind == _ENDED:
                self._complete = True
            elif kind == _UNWANTED:
                self._wanted = False
            self._changed.notify_all()

    def cut(self) -> None:
        """What has arrived is still delivered."""
        self.hear(_ENDED, b"")
        self.hear(_UNWANTED, b"")

    def _has_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._room > 0 or not self._wanted)
            return self._wanted

    def _next(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._arrived or self._complete)
            data = self._arrived.popleft() if self._arrived else b""
            self._waiting_bytes -= len(data)
            return data
