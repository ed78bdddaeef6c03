"""A sandbox that holds a project, as another queue sends one. Whatever the job writes there is an output."""

from __future__ import annotations

import gzip
import os
import shutil
import stat
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, TYPE_CHECKING, cast

from gpuce.model.attempt import PACKED_PROJECT
from gpuce.model.placeholders import expand_folder
from gpuce.shepherd.sandbox import OUTPUT, keep_output
from gpuce.shepherd.steps import Failure, Step
from gpuce.system import disk
from gpuce.workspace.layout import is_environment, is_scratch, is_within, some_of

if TYPE_CHECKING:
    from gpuce.shepherd.attempt import Attempt

# Room for the largest project, with its folders and all that a host's `send` may add.
_MOST_BYTES, _MOST_MEMBERS = 3 << 30, 250_000
_MOST_HEADER_BYTES = 64 << 10
_DAMAGE = OSError, EOFError, ValueError, OverflowError, RecursionError, tarfile.TarError, zlib.error


class Unpacking(Step):
    """Only the first attempt unpacks it, so that later ones find their checkpoints."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._top, self._job_folder = attempt.cwd, os.path.dirname(attempt.cwd)
        self._real_top = f"{os.path.realpath(self._job_folder)}/{os.path.basename(self._top)}"
        # Each file's size and time as it was unpacked.
        self._stamps: dict[str, list[int]] | None = None

    def begin(self) -> None:
        attempt, archive = self.attempt, f"{self._top}/{PACKED_PROJECT}"
        if not isinstance(
            stamps := disk.read_json(note := f"{self._job_folder}/unpacked.json", 1 << 30), dict
        ):
            try:
                stamps = self._unpack(archive) if os.path.exists(archive) else {}
            except _DAMAGE as error:
                why = getattr(error, "strerror", None) or error
                raise Failure("transfer", f"cannot unpack its project: {why}") from None
            disk.write_json(note, stamps)
        with suppress(FileNotFoundError):
            os.unlink(archive)
        self._stamps = stamps
        folder = os.path.join(self._top, attempt.order["spec"]["sandbox"]["project"])
        attempt.cwd = self._inside(os.path.normpath(expand_folder(folder, attempt.order["params"])))
        os.makedirs(attempt.cwd, exist_ok=True)
        attempt.folders.append(self._top)
        attempt.inherited["PWD"] = attempt.cwd
        if "script" in attempt.order:
            attempt.variables["SLURM_SUBMIT_DIR"] = attempt.cwd

    def end(self) -> None:
        if self._stamps is None:
            return
        self._inside(self._top)
        failed = []
        for path, status in self._plain_files():
            if self._stamps.get(path) != _stamp(status):
                try:
                    keep_output(f"{self._top}/{path}", f"{self._job_folder}/{OUTPUT}/{path}")
                except OSError:
                    failed.append(path)
        if failed:
            self.attempt.warn(f"cannot keep what it wrote as {some_of(failed)}")

    def _unpack(self, archive: str) -> dict[str, list[int]]:
        """The sender chooses the names, and this runs outside any container."""
        stamps = {}
        with gzip.open(archive) as expanded:
            for member, source in _members(expanded):
                path = self._inside(os.path.normpath(os.path.join(self._top, member.name)), last=False)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                if os.path.islink(path):
                    os.unlink(path)
                if member.isdir():
                    os.makedirs(path, exist_ok=True)
                elif member.issym():
                    os.symlink(member.linkname, path)
                elif source:
                    with open(path, "wb") as file:
                        shutil.copyfileobj(source, file)
                    os.chmod(path, member.mode & 0o777 | 0o600)
                    # In the past, so that any write shows, however coarse the file system's clock is.
                    written = min(member.mtime, os.stat(path).st_mtime - 2)
                    os.utime(path, (written, written))
                    stamps[os.path.relpath(path, self._top)] = _stamp(os.stat(path))
        return stamps

    def _inside(self, path: str, last: bool = True) -> str:
        """Without `last`, a link at the path itself is not followed."""
        if not is_within(os.path.realpath(path if last else os.path.dirname(path)), self._real_top):
            raise Failure(
                "transfer", f"{os.path.relpath(path, self._top)[:200]} leads out of the job's folder"
            )
        return path

    def _plain_files(self) -> Iterator[tuple[str, os.stat_result]]:
        """An environment, as `uv run` makes one, is of no use on another machine."""
        folders = [""]
        while folders:
            with suppress(OSError), os.scandir(f"{self._top}/{(folder := folders.pop())}") as entries:
                for entry in entries:
                    if entry.name == ".git" or is_scratch(entry.name):
                        continue
                    path, status = os.path.join(folder, entry.name), entry.stat(follow_symlinks=False)
                    if stat.S_ISREG(status.st_mode):
                        yield path, status
                    elif stat.S_ISDIR(status.st_mode) and not is_environment(entry.path):
                        folders.append(path)


class _Rationed:
    """tarfile holds a header in memory, however long that says it is."""

    def __init__(self, file: gzip.GzipFile) -> None:
        self._file, self.left = file, _MOST_HEADER_BYTES

    def read(self, size: int) -> bytes:
        self.left -= size
        if self.left < 0:
            raise ValueError("a header in it is too long")
        return self._file.read(size)


def _members(expanded: gzip.GzipFile) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    """A plain file comes with its content. A small upload may expand to any size, and nothing else limits this step."""
    rationed, size = _Rationed(expanded), 0
    with tarfile.open(fileobj=cast("IO[bytes]", rationed), mode="r|") as members:
        for number, member in enumerate(members):
            size += max(member.size, 0) + member.offset_data - member.offset
            if number >= _MOST_MEMBERS or size > _MOST_BYTES:
                raise ValueError(f"it holds over {_MOST_BYTES >> 30} GiB or {_MOST_MEMBERS:,} files")
            rationed.left = member.size + _MOST_HEADER_BYTES
            yield member, members.extractfile(member) if member.isreg() else None
            rationed.left = _MOST_HEADER_BYTES


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]
