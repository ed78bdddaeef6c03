"""The audit log's files: a line of JSON for each entry. These block.

Each caller has a file for each kind of entry, and one older file beside it. So the log's size is bounded, a flood
pushes out only its sender's entries, and a flood of refusals not even the record of their jobs. The log is apart from
the store, where each refusal would cost everyone a wait for the disk.
"""

from __future__ import annotations

import heapq
import json
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import Literal

from gpuce.api.identity import AuditEntry

Kind = Literal["jobs", "site", "reads", "refusals"]
# An entry takes about 300 bytes.
FILE_BYTES: dict[Kind, int] = {"jobs": 32 << 20, "site": 2 << 20, "reads": 2 << 20, "refusals": 2 << 20}
SPARE_BYTES = 1 << 20


def append(folder: str, caller: str, kind: Kind, entry: AuditEntry) -> None:
    """For one thread at a time."""
    path = f"{folder}/{caller}.{kind}"
    try:
        if os.stat(path).st_size >= FILE_BYTES[kind]:
            os.replace(path, path + ".old")
    except FileNotFoundError:
        os.makedirs(folder, 0o700, exist_ok=True)
    with open(path, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        # A full disk may have cut the last line short.
        is_cut = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write(b"\n" * is_cut + line_of(entry))


def line_of(entry: AuditEntry) -> bytes:
    return json.dumps(entry, separators=(",", ":")).encode() + b"\n"


class Spare:
    """A file for the entries that a full disk keeps out of their own. They overwrite the zeros at its end."""

    def __init__(self, folder: str) -> None:
        self._folder, self._path = folder, f"{folder}/spare"
        self._used = 0
        # In bytes. It is not known before the first `refill`.
        self.room = 0

    def refill(self, may_grow: bool) -> None:
        """Finds how much room it has, after making that `SPARE_BYTES` if it can."""
        if may_grow and self._used >= FILE_BYTES["jobs"]:
            with suppress(OSError):
                os.replace(self._path, self._path + ".old")
        with suppress(OSError):
            os.makedirs(self._folder, 0o700, exist_ok=True)
            with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                self._used = len(file.read().rstrip(b"\0"))
                with suppress(OSError):
                    if may_grow:
                        os.posix_fallocate(file.fileno(), self._used, SPARE_BYTES)
                self.room = os.fstat(file.fileno()).st_size - self._used

    def add(self, line: bytes) -> None:
        room, self.room = self.room, 0
        with open(self._path, "r+b") as file:
            file.seek(self._used)
            file.write(line)
        self._used, self.room = self._used + len(line), max(room - len(line), 0)


def latest(
    folder: str, limit: int, since: str, mentioning: str, wanted: Callable[[AuditEntry], bool]
) -> list[AuditEntry]:
    """Oldest first. A line that lacks the text `mentioning` is passed over without being parsed."""
    found: list[tuple[str, int, AuditEntry]] = []
    order, text = count(0, -1), json.dumps(mentioning)[1:-1].encode()
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        for entry in _newest_first(f"{folder}/{name}", text):
            if entry["at"] < since or (len(found) == limit and entry["at"] < found[0][0]):
                break
            if wanted(entry):
                push = heapq.heappush if len(found) < limit else heapq.heappushpop
                push(found, (entry["at"], next(order), entry))
    return [entry for _, _, entry in sorted(found)]


def _newest_first(path: str, text: bytes) -> Iterator[AuditEntry]:
    # It may just have been renamed, and an empty file cannot be mapped.
    with (
        suppress(FileNotFoundError, ValueError),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as lines,
    ):
        end = len(lines)
        while end > 0:
            start = lines.rfind(b"\n", 0, end - 1) + 1
            line, end = lines[start:end], start
            if text in line:
                with suppress(ValueError):
                    yield json.loads(line)
