"""Reading the files that people write by hand."""

from __future__ import annotations

import sys
from collections.abc import Callable

from gpuce.formats.envfile import parse_env_file
from gpuce.formats.text import MAX_FILE_BYTES, decode
from gpuce.model.errors import Refused
from gpuce.model.variables import FileVariable


def read_text(path: str, limit: int = MAX_FILE_BYTES, opener: Callable[[str, int], int] | None = None) -> str:
    """`-` is standard input."""
    try:
        if path == "-":
            return decode(sys.stdin.buffer.read(limit + 1), "standard input", limit)
        with open(path, "rb", opener=opener) as file:
            return decode(file.read(limit + 1), path, limit)
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from None


def read_env_files(paths: list[str], opener: Callable[[str, int], int] | None = None) -> list[FileVariable]:
    return [variable for path in paths for variable in parse_env_file(read_text(path, opener=opener), path)]
