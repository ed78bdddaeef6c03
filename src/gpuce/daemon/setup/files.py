"""The files and links that `site init` looks after. One that somebody has edited is never replaced.

Each file carries a checksum of the rest of itself, so any release can tell that it is still as it was written.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from hashlib import sha256
from typing import Literal, NamedTuple

Condition = Literal["missing", "outdated", "edited", "current"]

_STAMP = b"# `gpuce site init` keeps this file up to date until you edit it. Checksum: %s\n"
_ANY_STAMP = re.compile(rb"^# .*gpuce site init.* Checksum: (\w+)\n", re.MULTILINE)
# The two units of 0.1, which were copied from a checkout and have no stamp.
_SHIPPED = "51020d891e4dee25", "f17d7b9fd721840e"


class SiteFile(NamedTuple):
    path: str
    text: str
    mode: int = 0o644

    def condition(self) -> Condition:
        if os.path.islink(self.path):
            return "edited"  # As a masked unit is.
        try:
            with open(self.path, "rb") as file:
                found = file.read()
        except FileNotFoundError:
            return "missing"
        if found == self._stamped():
            return "current"
        stamp = _ANY_STAMP.search(found)
        untouched = [stamp[1].decode()] if stamp else _SHIPPED
        return "outdated" if _checksum(_ANY_STAMP.sub(b"", found, count=1)) in untouched else "edited"

    def write(self) -> None:
        replace_file(self.path, self._stamped(), self.mode)

    def _stamped(self) -> bytes:
        data = self.text.encode()
        start = data.index(b"\n") + 1 if data.startswith(b"#!") else 0
        return data[:start] + _STAMP % _checksum(data).encode() + data[start:]


class SiteLink(NamedTuple):
    path: str
    target: str
    # Where an earlier run pointed it.
    former: str | None = None

    def condition(self) -> Condition:
        if not os.path.lexists(self.path):
            return "missing"
        if os.path.realpath(self.path) == os.path.realpath(self.target):
            return "current"
        is_ours = os.path.islink(self.path) and os.readlink(self.path) == self.former
        return "outdated" if is_ours or not os.path.exists(self.path) else "edited"

    def write(self) -> None:
        os.symlink(self.target, draft := _draft(self.path))
        os.replace(draft, self.path)


def replace_file(path: str, data: bytes, mode: int = 0o644) -> None:
    """A crash must not leave half a file, which would pass for an edited one."""
    with open(draft := _draft(path), "xb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)


def _draft(path: str) -> str:
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    with suppress(FileNotFoundError):
        os.unlink(f"{folder}/.{name}.new")
    return f"{folder}/.{name}.new"


def _checksum(data: bytes) -> str:
    return sha256(data).hexdigest()[:16]
