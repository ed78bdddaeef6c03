"""Reading the files that people write by hand."""

from __future__ import annotations

import sys
from collections.abc import Callable

from gpuce.formats.envfile import parse_env_file
from gpuce.formats.text import MAX_FILE_BYTES, decode
from gpuce.model.errors import Refused
from gpuce.model.variables import FileVariable

_MAX_ENV_FILES_BYTES = 8 << 20


def read_text(path: str, limit: int = MAX_FILE_BYTES, opener: Callable[[str, int], int] | None = None) -> str:
    """`-` is standard input, unless there is an `opener`: the daemon's input is not for its users to read."""
    try:
        if path == "-" and opener is None:
            return decode(sys.stdin.buffer.read(limit + 1), "standard input", limit)
        with open(path, "rb", opener=opener) as file:
            return decode(file.read(limit + 1), path, limit)
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from None


def read_env_files(paths: list[str], opener: Callable[[str, int], int] | None = None) -> list[FileVariable]:
    variables, room = [], _MAX_ENV_FILES_BYTES
    for path in paths:
        text = read_text(path, opener=opener)
        if (room := room - len(text)) < 0:
            raise Refused(
                f"with {path}, the files of variables are past the limit of {_MAX_ENV_FILES_BYTES >> 20} MiB"
            )
        variables += parse_env_file(text, path)
    return variables
