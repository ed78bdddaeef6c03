"""Files for secrets, which are on no disk."""

from __future__ import annotations

import ctypes
import os
from typing import BinaryIO

_CLOSE_ON_EXEC = 1


def in_memory(content: bytes) -> BinaryIO:
    """Open at its start. It is made by the C library, since conda's Python has no `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"gpuce", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    file = open(descriptor, "w+b")  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file
