"""Messages in a stream of bytes."""

from __future__ import annotations

import struct
from collections.abc import Iterator

_LONGEST_BODY = 8 << 20
# A frame's kind, a number whose meaning depends on that, and the length of its body.
_HEADER = struct.Struct("!BQI")


def pack(kind: int, number: int = 0, body: bytes = b"") -> bytes:
    return _HEADER.pack(kind, number, len(body)) + body


class Unpacker:
    def __init__(self) -> None:
        self._heard = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        """The frames that are now whole. Raises ValueError if one is too long."""
        heard = self._heard
        heard += data
        while len(heard) >= _HEADER.size:
            kind, number, length = _HEADER.unpack_from(heard)
            if length > _LONGEST_BODY:
                raise ValueError("a frame is too long")
            if len(heard) < (end := _HEADER.size + length):
                return
            body = bytes(heard[_HEADER.size : end])
            del heard[:end]
            yield kind, number, body
