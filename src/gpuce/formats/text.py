"""Bytes to text, for every file that people write by hand."""

from __future__ import annotations

import codecs

from gpuce.model.errors import Refused

MAX_FILE_BYTES = 4 << 20
MAX_COMMANDS_BYTES = 64 << 20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes, source: str, limit: int = MAX_FILE_BYTES) -> str:
    """Text with `\\n` line ends and no byte-order mark. Bytes that are not UTF-8 are kept as escapes."""
    if len(data) > limit:
        raise Refused(f"{source} is larger than the limit of {limit >> 20} MiB")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and len(data) >= 2 and data[:2].count(0) == 1:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding) if encoding else data.decode("utf-8-sig", "surrogateescape")
    except UnicodeDecodeError:
        raise Refused(f"{source} is damaged {encoding} text; save it as UTF-8") from None
    # Ctrl-Z ends a file that DOS tools wrote.
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    if "\0" in text:
        raise Refused(f"{source} is not a text file: it holds a NUL byte")
    return text


def content_lines(text: str) -> list[tuple[int, str]]:
    """The numbered lines that are neither blank nor comments."""
    stripped = enumerate((line.strip() for line in text.split("\n")), 1)
    return [(number, line) for number, line in stripped if line and not line.startswith("#")]
