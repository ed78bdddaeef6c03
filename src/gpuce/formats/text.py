"""Bytes to text, and text to lines, for every file that people write or import."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial

import webencodings

from gpuce.model.errors import Refused

MAX_FILE_BYTES = 4 << 20
MAX_COMMANDS_BYTES = 64 << 20
BLOCK_BYTES = 256 << 10

# How .xlsx and .ods files start, and how .xls files do.
_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_NOT_TEXT = re.compile("[\0\udc00-\udcff]")
# A file that was converted twice has two CRs on each line. The look behind keeps a long run of them quick.
_DOS_LINE_END = re.compile(r"\r(?<!\r\r)\r*\n")


def _escape(error: UnicodeError) -> tuple[str, int]:
    """As `surrogateescape`, which gives up on most faults in UTF-16."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("gpuce.escape", _escape)


def text_blocks(file: io.BufferedIOBase) -> Iterator[str]:
    """UTF-8, or UTF-16 with its mark, in blocks of whole lines. Only a line longer than a block is cut.

    Bytes that make no character are kept as escapes. Lines end in `\\n`. A lone CR is part of its line, unless
    the file starts with lines that end in nothing else.
    """
    pieces, _ = webencodings.iter_decode(iter(partial(file.read, BLOCK_BYTES), b""), "utf-8", "gpuce.escape")
    line_end = rest = ""
    for piece in pieces:
        text = rest + piece
        line_end = line_end or ("\n" if "\n" in text else "\r" if "\r" in text[:-1] else "")
        if line_end == "\r":
            # The last may yet be the first half of a CRLF.
            text = text[:-1].replace("\r\n", "\n").replace("\r", "\n") + text[-1]
        whole = text.rfind("\n") + 1 or len(text) - 1
        block, rest = text[:whole], text[whole:]
        if block:
            yield _DOS_LINE_END.sub("\n", block) if "\r" in block else block
    if rest:
        yield re.sub(r"\r\Z", "\n", rest)


def decode(data: bytes, source: str, limit: int = MAX_FILE_BYTES) -> str:
    """A file that a person wrote, all of which must be text."""
    if len(data) > limit:
        raise Refused(f"{source} is larger than the limit of {limit >> 20} MiB")
    if data.startswith(_WORKBOOKS):
        raise Refused(f"{source} is an Excel workbook or another archive; save it as CSV, or as plain text")
    blocks: list[str] = []
    for block in text_blocks(io.BytesIO(data)):
        if found := _NOT_TEXT.search(block):
            line = sum(before.count("\n") for before in (*blocks, block[: found.start()])) + 1
            fault = (
                "it holds a NUL byte, so it is not a text file, or is UTF-16 without a byte-order mark"
                if found[0] == "\0"
                else "it is in another encoding, or is damaged"
            )
            raise Refused(f"{source}, line {line}: {fault}; save the file as UTF-8")
        blocks.append(block)
    # Ctrl-Z ends a file that DOS tools wrote.
    return "".join(blocks).removesuffix("\x1a")


def split_lines(text: str) -> list[str]:
    """Of decoded text. `str.splitlines` would also split at a lone CR, a form feed, U+2028 and others."""
    return text.removesuffix("\n").split("\n") if text else []
