"""The host's store of contents, from which copies are made. It only saves sending them again.

Nothing in it is locked, synced or believed. Each content's hash is checked whenever it is used, and one that is
missing or spoilt is asked for anew. So any number of agents, on any number of nodes, may share it.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress

from gpuce.api.copies import FileParcel
from gpuce.connections.travel import parcels
from gpuce.model.errors import Refused
from gpuce.workspace.manifest import copy_bytes, open_plain

DAY = 86400
_DAYS_KEPT = 14
_PARTIAL = ".part"
_HASH = re.compile("[0-9a-f]{64}")


class ContentLost(Exception):
    """It was cleared away or spoilt."""


class ContentStore:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def add(self, parcel: FileParcel) -> None:
        if parcel["pieces"]:
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
        for (content, offset, length, size), data in parcels.unpack(parcel["pieces"], parcel["data"]):
            if os.path.exists(path := self._path(content)):
                continue
            # Two agents that bring it at once write the same bytes to the same places.
            with open(os.open(path + _PARTIAL, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                if os.fstat(file.fileno()).st_size < offset:
                    continue
                file.seek(offset)
                file.write(data)
            if offset + length == size:
                with suppress(FileNotFoundError):
                    os.rename(path + _PARTIAL, path)
                    os.chmod(path, 0o400)

    def missing(self, contents: Iterable[str]) -> dict[str, int]:
        """With how much has arrived of each. The others count as used."""
        missing, now = {}, time.time()
        for content in dict.fromkeys(contents):
            try:
                if now - os.stat(path := self._path(content)).st_mtime > DAY:
                    os.utime(path)
            except FileNotFoundError:
                missing[content] = 0
                with suppress(FileNotFoundError):
                    missing[content] = os.stat(path + _PARTIAL).st_size
        return missing

    def read(self, content: str) -> bytes:
        self.copy(content, None)
        with suppress(FileNotFoundError), open(self._path(content), "rb") as file:
            return file.read()
        raise ContentLost

    def copy(self, content: str, destination: int | None) -> None:
        with suppress(FileNotFoundError):
            source = open_plain(self._path(content))
            try:
                if copy_bytes(source, os.fstat(source).st_size, destination)[1] == content:
                    return
            finally:
                os.close(source)
            os.unlink(self._path(content))
        raise ContentLost

    def drop(self, content: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path(content))

    def drop_spoilt(self, contents: Iterable[str]) -> None:
        for content in contents:
            with suppress(ContentLost):
                self.copy(content, None)

    def clear_unused(self, days: float = _DAYS_KEPT) -> None:
        oldest = time.time() - days * DAY
        with suppress(OSError), os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(OSError):
                    # A `workdir` may be a folder in which its owner has a `contents` already.
                    if _HASH.fullmatch(entry.name.removesuffix(_PARTIAL)) and entry.stat().st_mtime < oldest:
                        os.unlink(entry)

    def _path(self, content: str) -> str:
        if not _HASH.fullmatch(content):
            raise Refused(f"{content[:70]!r} is not the hash of a content")
        return f"{self._folder}/{content}"
