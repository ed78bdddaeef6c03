"""The framing of the BLAH protocol, which is HTCondor's GAHP: lines of words, with backslash escapes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import IO

MAX_LINE_BYTES = 1 << 20


def read_lines(stream: IO[bytes]) -> Iterator[list[str] | None]:
    """The words of each line, or None for a line past the limit, which is skipped without being kept."""
    line, escaped = bytearray(), False
    while piece := stream.readline(1 << 16):
        if len(line) <= MAX_LINE_BYTES:
            line += piece
        body = b"\\" * escaped + piece.removesuffix(b"\n")
        escaped = (len(body) - len(body.rstrip(b"\\"))) % 2 == 1
        if piece.endswith(b"\n"):
            if not escaped:
                yield _words(line)
                line.clear()
            escaped = False
    if line:
        yield _words(line)


def _words(line: bytearray) -> list[str] | None:
    if len(line) > MAX_LINE_BYTES:
        return None
    words = re.findall(r"(?:\\.?|[^\\ \r\n])++", os.fsdecode(bytes(line)), re.DOTALL)
    return [re.sub(r"\\([\\ \t\r\n])", r"\1", word) for word in words]


def format_line(fields: Iterable[object]) -> bytes:
    """Whatever they hold, the client sees exactly this many fields, on one line."""
    texts = [str(field).encode("utf-8", "replace").decode() for field in fields]
    flat = [re.sub(r"[\0-\x1f]+", " ", text) or "N/A" for text in texts]
    line = " ".join(re.sub(r"[\\ ]", r"\\\g<0>", field) for field in flat)
    return line.encode() + b"\r\n"
