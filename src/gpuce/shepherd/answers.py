"""What a program tells gpuce, in the files `$GPUCE_RESULT` and `$GPUCE_DONE`. Neither exists unless it makes it."""

from __future__ import annotations

import errno
import json
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpuce.model.attempt import Receipt
from gpuce.model.results import MOST_BYTES, UnusableResult, parse_result
from gpuce.shepherd import files

_NOT_PLAIN = "is not a plain file"
_BYTES_TO_SPARE = 1000


def paths(stem: str) -> dict[str, str]:
    """By their variables."""
    return {"GPUCE_RESULT": stem + files.RESULT, "GPUCE_DONE": stem + files.DONE}


class Answers:
    """They are among the attempt's own files, unless a step that hides those from the program changes `stem`."""

    def __init__(self, own: str) -> None:
        self.own = self.stem = os.path.abspath(own)
        # A node with no shared folder has them in one that goes with the job.
        self._lasting = os.path.isabs(own)
        self._so_far: Receipt = {}
        self._spent: set[str] = set()

    def so_far(self) -> Receipt:
        """For the progress, which is all that is left if the node fails. The program may be writing just now."""
        with suppress(UnusableResult):
            if (result := _read(self.stem + files.RESULT)) is not None:
                self._so_far = {"result": result}
        return self._so_far

    def collect(self, receipt: Receipt, warn: Callable[[str], None]) -> None:
        """Once the program has ended. The files are the attempt's own again from then on."""
        stem, self.stem = self.stem, self.own
        if os.path.lexists(stem + files.DONE):
            receipt["done"] = True
            self._spent.add(files.DONE)
        try:
            if (result := _read(stem + files.RESULT)) is not None:
                receipt["result"] = result
                self._spent.add(files.RESULT)
        except UnusableResult as fault:
            kept = self._keep(stem + files.RESULT) and self._lasting
            warn(f"{fault}; the file is {self.own}{files.RESULT}" if kept else str(fault))

    def shorten(self, receipt: Receipt) -> None:
        """For a full disk. A long result stays in its file."""
        if len(json.dumps(receipt.get("result"))) > _BYTES_TO_SPARE:
            del receipt["result"]
            receipt["warnings"].append("it has no result, since the disk or its quota was full")
            self._spent.discard(files.RESULT)

    def tidy(self) -> None:
        """Once the receipt has all that they held."""
        files.tidy(self.own, self._spent)

    def _keep(self, path: str) -> bool:
        """A file that is no result may still be all that the job has made."""
        with suppress(OSError):
            if stat.S_ISREG(os.lstat(path).st_mode):
                from shutil import move  # It loads three compressors, which few shepherds need.

                move(path, self.own + files.RESULT)
                return True
            os.unlink(path)
        return False


def _read(path: str) -> dict[str, Any] | None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise UnusableResult(_NOT_PLAIN)
            return parse_result(os.read(descriptor, MOST_BYTES + 1))
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        return None
    except OSError as error:
        special = error.errno in (errno.ELOOP, errno.ENXIO)
        raise UnusableResult(_NOT_PLAIN if special else f"cannot be read ({error.strerror})") from None
