"""A log as text, however it was compressed or saved."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from gpuce.formats.text import text_blocks

_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
_HEAD_BYTES = max(map(len, _DECOMPRESSORS))


class LogFile:
    """Never seeks, so it may be a pipe."""

    def __init__(self, file: Any) -> None:
        self._stored = self._plain = _Previewed(file)
        for magic, decompress in _DECOMPRESSORS.items():
            if self._stored.head.startswith(magic):
                self._plain = _Previewed(decompress(io.BufferedReader(self._stored)))
        blocks = text_blocks(io.BufferedReader(self._plain))
        # The second may be the last line, if that has no end.
        self.head = "".join(islice(blocks, 2))
        self.blocks: Iterator[str] = chain([self.head], blocks)

    @property
    def fault(self) -> str | None:
        """Why the text ended before the file did."""
        return self._stored.fault or self._plain.fault


class _Previewed(io.RawIOBase):
    """A stream whose start is known beforehand. A fault ends it quietly, so that all before it is read."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.fault: str | None = None
        self.head = b""
        while len(self.head) < _HEAD_BYTES and (more := self._read(io.DEFAULT_BUFFER_SIZE)):
            self.head += more
        self._unread = io.BytesIO(self.head)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread.read(len(buffer)) or self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _read(self, size: int) -> bytes:
        try:
            return b"" if self.fault else self._stream.read1(size)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            self.fault = str(error)
            return b""
