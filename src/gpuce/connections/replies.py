"""Fetching a job's reply, through any connection."""

from __future__ import annotations

import io
import os
from typing import Any, BinaryIO, cast

from gpuce.connections.base import Connection
from gpuce.model.errors import GpuceError, NotFound, TooLarge
from gpuce.model.payloads import MOST_BYTES, PAST_THE_LIMIT, REPLY


def read_reply(connection: Connection, job: int) -> bytes:
    """It is empty if the job wrote none."""
    _copy(connection, job, reply := io.BytesIO())
    return reply.getvalue()


def keep_reply(connection: Connection, job: int, path: str) -> None:
    """Returns once it is on the disk."""
    try:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            _copy(connection, job, file)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise GpuceError(f"cannot keep its reply in {path}: {error.strerror}") from None


def _copy(connection: Connection, job: int, file: BinaryIO) -> None:
    try:
        connection.copy_output(job, REPLY, cast(BinaryIO, _Limited(file)))
    except NotFound:
        file.truncate(0)


class _Limited(io.RawIOBase):
    """A job, or its host, may send any amount."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def truncate(self, size: int | None = None) -> int:
        return self._file.truncate(size)

    def write(self, data: Any) -> int:
        if self._file.tell() + len(data) > MOST_BYTES:
            raise TooLarge(f"its reply {PAST_THE_LIMIT}")
        return self._file.write(data)
