"""Files by their content. A manifest names no machine, so two of them tell which contents differ."""

from __future__ import annotations

import errno
import hashlib
import os
import stat
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuce.system import disk

_PIECE_BYTES = 1 << 20
_HOLE = bytes(_PIECE_BYTES)
# Some file systems keep times no finer than this, so a second write so soon may leave them as they were.
COARSEST_SECONDS = 2


class Version(NamedTuple):
    """What a path held at one time."""

    mode: int
    size: int = 0
    # A file's SHA-256, or a link's text.
    content: str = ""
    # While a file has this stamp, it need not be read again.
    stamp: str = ""
    # A file's modification time, in nanoseconds.
    written: int = 0

    def is_current(self, status: os.stat_result) -> bool:
        """Whether the file that it was taken from is known to be the same without reading it."""
        return self.size == status.st_size and self.stamp == _stamp(status)

    def is_at(self, path: str, status: os.stat_result) -> bool:
        """Permissions aside."""
        if stat.S_IFMT(self.mode) != stat.S_IFMT(status.st_mode):
            return False
        if stat.S_ISLNK(self.mode):
            return self.content == os.readlink(path)
        if stat.S_ISDIR(self.mode):
            return True
        if self.size != status.st_size:
            return False
        return self.is_current(status) or self.content == digest_of(path)


Manifest = dict[str, Version]


def as_manifest(document: Mapping[str, list[object]]) -> Manifest:
    return {path: Version._make(fields) for path, fields in document.items()}


def read_note(path: str) -> dict[str, Any]:
    """Empty if it has not been written, or was cut short."""
    note = disk.read_json(path, 1 << 30)
    return note if isinstance(note, dict) else {}


def write_note(path: str, note: object) -> None:
    """Where there are no locks, several jobs may write one at once."""
    disk.write_json(own := f"{path}.{os.urandom(6).hex()}", note)
    os.rename(own, path)


def trusted_stamp(status: os.stat_result) -> str:
    """To be taken before the file is read."""
    return _stamp(status) if time.time() - status.st_mtime > COARSEST_SECONDS else ""


def is_unchanged(before: os.stat_result, after: os.stat_result) -> bool:
    return (before.st_size, _stamp(before)) == (after.st_size, _stamp(after))


def open_plain(path: str) -> int:
    """It follows no link and waits for no pipe, which may have taken a file's place."""
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def digest_of(path: str) -> str:
    digest = hashlib.sha256()
    with open(open_plain(path), "rb", buffering=0) as file:
        while piece := file.read(_PIECE_BYTES):
            digest.update(piece)
    return digest.hexdigest()


def version_of(path: str) -> Version:
    """Of a plain file. What it grows by while it is read is left out."""
    with open(open_plain(path), "rb", buffering=0) as file:
        if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
            raise OSError(errno.EINVAL, "it is not a plain file", path)
        stamp = trusted_stamp(status)
        size, content = copy_bytes(file.fileno(), status.st_size, None)
    return Version(stat.S_IFREG | status.st_mode & 0o777, size, content, stamp, status.st_mtime_ns)


def copy_bytes(source: int, most: int, destination: int | None) -> tuple[int, str]:
    """Returns how many there were, and their hash."""
    digest, size = hashlib.sha256(), 0
    while size < most and (piece := os.read(source, min(most - size, _PIECE_BYTES))):
        digest.update(piece)
        size += len(piece)
        if destination is None:
            continue
        # A file with holes, such as an array that is mapped and half filled, must not grow to its full size.
        if piece == _HOLE and size < most:
            os.lseek(destination, len(piece), os.SEEK_CUR)
            continue
        while piece:
            piece = piece[os.write(destination, piece) :]
    return size, digest.hexdigest()


def copy_content(source: int, status: os.stat_result, destination: int) -> Version:
    """With its permissions and times. What the file has grown by since `status` is left out."""
    size, content = copy_bytes(source, status.st_size, destination)
    try:
        os.fchmod(destination, status.st_mode & 0o777)
        os.utime(destination, ns=(status.st_atime_ns, status.st_mtime_ns))
    except PermissionError:
        pass  # A Windows share or a USB disk has the same for all its files.
    return Version(stat.S_IFREG | status.st_mode & 0o777, size, content, "", status.st_mtime_ns)


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}"
