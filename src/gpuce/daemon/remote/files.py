"""Remote callers' files. The daemon opens each as its owner and hands over the descriptor. These block."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, ParamSpec, TypeVar

from gpuce.api.calls import BeginUploadParams, EndUploadParams
from gpuce.api.types import SandboxFile
from gpuce.home import Home
from gpuce.model.errors import GpuceError, NotFound, Refused, TooLarge
from gpuce.model.job import Principal
from gpuce.model.patterns import files_in
from gpuce.model.sandbox import is_plain_path
from gpuce.model.units import format_size
from gpuce.settings.remote import ServeSettings
from gpuce.system import owners

_KEPT_SECONDS = 86400
P = ParamSpec("P")
T = TypeVar("T")


async def on_disk(work: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
    """Calls one of this module's functions in a thread."""
    try:
        return await asyncio.to_thread(work, *arguments, **keywords)
    except OSError as error:
        raise GpuceError(f"cannot use the sandbox's files: {error.strerror}") from None


class Uploads:
    """One principal's files that wait for a job. A file is seen only once it is whole.

    The upload of a job that was refused stays, for the mended job to name again, until its room is needed.
    """

    def __init__(self, home: Home, owner: Principal) -> None:
        self._uid = owner.uid
        whose = hashlib.sha256(json.dumps([owner.uid, owner.subject]).encode()).hexdigest()[:24]
        self._root = f"{home.local}/uploads/{whose}"

    def for_job(self, upload: str | None) -> str:
        """The upload's folder. It is made if need be, since a job that is repeated must name the same one."""
        owners.provide_folder(self._root, self._uid)
        if not os.path.isdir(self._folder(upload)):
            self._clear_old()
        self._wanted(upload)
        os.makedirs(self._folder(upload), exist_ok=True)
        return self._folder(upload)

    def begin(self, params: BeginUploadParams, settings: ServeSettings) -> BinaryIO:
        """The file's draft. It has its full size at once, so it counts against the limit."""
        upload, name, part, size = params["upload"], params["name"], params["part"], params["size"]
        destination = f"{self._folder(upload)}/{_path(name)}"
        owners.provide_folder(self._root, self._uid)
        self._clear_old()
        self._wanted(upload)

        def fits() -> bool:
            others = [its for path, its in self._sizes().items() if path != destination]
            return size + sum(others) <= settings.max_sandbox and len(others) < settings.max_sandbox_files

        if not (fits() or (self._discard_refused() and fits())):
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
        return open(descriptor, "wb")

    def end(self, params: EndUploadParams) -> None:
        upload, name, part = params["upload"], params["name"], params["part"]
        with suppress(FileNotFoundError):  # The call is a repeat.
            if params["whole"]:
                os.chmod(self._draft(part), 0o700 if params["executable"] else 0o600)
                destination = f"{self.for_job(upload)}/{_path(name)}"
                try:
                    os.makedirs(os.path.dirname(destination), exist_ok=True)
                    os.rename(self._draft(part), destination)
                except (FileExistsError, IsADirectoryError, NotADirectoryError):
                    os.unlink(self._draft(part))
                    raise Refused(f"{name[:60]!r} would make one name both a file and a folder") from None
            else:
                os.unlink(self._draft(part))

    def discard(self, upload: str) -> None:
        shutil.rmtree(self._folder(upload), ignore_errors=True)
        self._wanted(upload)

    def note_refusal(self, upload: str) -> None:
        with suppress(OSError):  # The refusal is what the caller must hear of.
            os.mkdir(self._refusal(upload))

    def _wanted(self, upload: str | None) -> None:
        if upload:
            with suppress(FileNotFoundError):
                os.rmdir(self._refusal(upload))

    def _discard_refused(self) -> bool:
        """Whether there were any."""
        refused = [name.partition(".")[2] for name in os.listdir(self._root) if name.startswith("refused.")]
        for upload in refused:
            self.discard(upload)
        return bool(refused)

    def _refusal(self, upload: str) -> str:
        """An empty folder, which counts against no limit."""
        return f"{self._root}/refused.{_name(upload)}"

    def _folder(self, upload: str | None) -> str:
        return f"{self._root}/files.{_name(upload) if upload else ''}"

    def _draft(self, part: str) -> str:
        return f"{self._root}/draft.{_name(part)}"

    def _clear_old(self) -> None:
        """Removes each upload and draft that nothing was added to for a day."""
        for path in (f"{self._root}/{name}" for name in os.listdir(self._root)):
            with suppress(FileNotFoundError):
                if path != self._folder(None) and time.time() - os.lstat(path).st_mtime > _KEPT_SECONDS:
                    shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)

    def _sizes(self) -> dict[str, int]:
        sizes = {}
        for folder, _, names in os.walk(self._root):
            for path in (f"{folder}/{name}" for name in names):
                with suppress(FileNotFoundError):
                    sizes[path] = os.lstat(path).st_size
        return sizes


def remove_uploads(home: Home, uid: int) -> None:
    """Those of every subject that has had the account."""
    with suppress(FileNotFoundError):
        for folder in list(os.scandir(f"{home.local}/uploads")):
            if folder.stat().st_uid == uid:
                owners.remove_folder(folder.path, uid)


def open_plain(path: str, within: str | None) -> BinaryIO:
    """A plain file, to read. With `within`, no link may have led out of that folder."""
    try:
        descriptor = owners.open_to_read(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise NotFound(f"cannot open {os.path.basename(path)}: {error.strerror}") from None
    inside = within is None or os.readlink(f"/proc/self/fd/{descriptor}").startswith(
        os.path.realpath(within) + "/"
    )
    if not inside or not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise NotFound(f"{os.path.basename(path)} is not a plain file of this job's")
    return open(descriptor, "rb")


def list_plain(folder: str) -> list[SandboxFile]:
    with suppress(FileNotFoundError):
        found = [(name, os.lstat(f"{folder}/{name}")) for name in files_in(folder, follow_links=False)]
        return [
            {"name": name, "size": one.st_size, "executable": bool(one.st_mode & 0o100)}
            for name, one in found
            if stat.S_ISREG(one.st_mode)
        ]
    return []


def output_path(folder: str, name: str) -> str:
    return f"{folder}/{_path(name)}"


def _path(name: str) -> str:
    sizes = [len(part.encode(errors="replace")) for part in name.split("/")]
    if not is_plain_path(name) or max(sizes) > 255 or sum(sizes) > 2000:
        raise Refused(f"{name[:60]!r} is not a file's name, or a path below the job's folder")
    return name


def _name(name: str) -> str:
    if name in ("", ".", "..") or "/" in name or "\0" in name or len(name.encode(errors="replace")) > 200:
        raise Refused(f"{name[:60]!r} is not a file's name")
    return name
