"""Remote callers' files. The daemon opens each as its owner and hands over the descriptor. These block."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import stat
import time
from contextlib import suppress

from gpuce import owners
from gpuce.home import Home
from gpuce.model.errors import NotFound, Refused, TooLarge
from gpuce.model.job import Principal
from gpuce.model.units import format_size
from gpuce.settings.remote import ServeSettings

_KEPT_SECONDS = 86400


class Uploads:
    """One principal's files that wait for a job. A file is seen only once it is whole."""

    def __init__(self, home: Home, owner: Principal) -> None:
        self._uid = owner.uid
        whose = hashlib.sha256(json.dumps([owner.uid, owner.subject]).encode()).hexdigest()[:24]
        self._root = f"{home.local}/uploads/{whose}"

    def folder(self, upload: str | None) -> str:
        """Without an upload, an empty one."""
        owners.provide_folder(self._root, self._uid)
        path = f"{self._root}/files.{_name(upload) if upload else ''}"
        os.makedirs(path, exist_ok=True)
        return path

    def begin(self, upload: str, name: str, part: str, size: int, settings: ServeSettings) -> int:
        """A descriptor for the file's draft. The draft has its full size at once, so it counts against the limit."""
        destination = f"{self.folder(upload)}/{_name(name)}"
        sizes = self._sizes()
        sizes.pop(destination, None)
        if size + sum(sizes.values()) > settings.max_sandbox or len(sizes) >= settings.max_sandbox_files:
            limits = f"{format_size(settings.max_sandbox)} in {settings.max_sandbox_files:,} files"
            raise TooLarge(f"uploads that no job has taken yet may come to {limits}")
        descriptor = os.open(
            self._draft(part), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600
        )
        try:
            os.ftruncate(descriptor, size)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def end(self, upload: str, name: str, part: str, whole: bool, executable: bool) -> None:
        with suppress(FileNotFoundError):  # The call is a repeat.
            if whole:
                os.chmod(self._draft(part), 0o700 if executable else 0o600)
                os.rename(self._draft(part), f"{self.folder(upload)}/{_name(name)}")
            else:
                os.unlink(self._draft(part))

    def discard(self, upload: str) -> None:
        shutil.rmtree(f"{self._root}/files.{_name(upload)}", ignore_errors=True)

    def _draft(self, part: str) -> str:
        return f"{self._root}/draft.{_name(part)}"

    def _sizes(self) -> dict[str, int]:
        """Of all files. Those that no job took for a day are removed."""
        sizes = {}
        for folder, _, names in os.walk(self._root):
            for path in (f"{folder}/{name}" for name in names):
                with suppress(FileNotFoundError):
                    if time.time() - (status := os.lstat(path)).st_mtime > _KEPT_SECONDS:
                        os.unlink(path)
                    else:
                        sizes[path] = status.st_size
        return sizes


def open_plain(path: str, within: str | None) -> int:
    """A descriptor of a plain file. With `within`, no link may have led out of that folder."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise NotFound(f"cannot open {os.path.basename(path)}: {error.strerror}") from None
    inside = within is None or os.readlink(f"/proc/self/fd/{descriptor}").startswith(
        os.path.realpath(within) + "/"
    )
    if not inside or not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise NotFound(f"{os.path.basename(path)} is not a plain file of this job's")
    return descriptor


def list_plain(folder: str) -> list[dict[str, object]]:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        found = sorted(
            (entry.name, entry.stat()) for entry in entries if entry.is_file(follow_symlinks=False)
        )
        return [
            {"name": name, "size": one.st_size, "executable": bool(one.st_mode & 0o100)}
            for name, one in found
        ]
    return []


def output_path(folder: str, name: str) -> str:
    return f"{folder}/{_name(name)}"


def _name(name: str) -> str:
    if name in ("", ".", "..") or "/" in name or "\0" in name or len(name.encode(errors="replace")) > 200:
        raise Refused(f"{name[:60]!r} is not a file's name")
    return name
