"""A queue needs Linux. A client of another machine's queue must also run without it, as on a Mac."""

from __future__ import annotations

import os

from gpuce.model.errors import Refused


def is_linux() -> bool:
    return os.uname().sysname == "Linux"


def require_linux() -> None:
    """For whatever needs this machine's own queue."""
    if not is_linux():
        raise Refused(
            "a queue on this machine needs Linux. To use another machine's, write "
            "`gpuce --server ssh://DESTINATION COMMAND`, or set GPUCE_SERVER"
        )
