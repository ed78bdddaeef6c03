"""Whether a file can be a job's input."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable

from gpuce.model.errors import Refused


class MissingInput(Refused):
    def __init__(self, path: str, why: str | None) -> None:
        super().__init__(f"cannot read the input file {path}: {why}")
        self.name = os.path.basename(path)


def check_input(path: str, opener: Callable[[str, int], int] = os.open) -> None:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise Refused(f"the input {path} is not a plain file; leave it out, or pack it with tar")
        os.close(opener(path, os.O_RDONLY))
    except FileNotFoundError as error:
        raise MissingInput(path, error.strerror) from None
    except OSError as error:
        raise Refused(f"cannot read the input file {path}: {error.strerror}") from None
