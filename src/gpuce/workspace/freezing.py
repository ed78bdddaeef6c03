"""Making a submission's copy of its project.

Each file is a copy of its own. Jobs may write to any of them, so none can be shared with another submission.
"""

from __future__ import annotations

import ctypes
import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from gpuce.system import disk
from gpuce.workspace.layout import Workspace, is_within, some_of
from gpuce.workspace.listing import ProjectFiles
from gpuce.workspace.manifest import Manifest, Version, copy_content, is_unchanged, open_plain, trusted_stamp

_READINGS = 3
# Up to here, waiting for all that the machine has yet to write is quicker than waiting for each file.
_LITTLE_UNWRITTEN = 256 << 20
_SYNCING_THREADS = 16


def freeze(files: ProjectFiles, workspace: Workspace) -> list[str]:
    """Returns warnings, once the copy is on the disk."""
    os.makedirs(workspace.copy)
    os.makedirs(workspace.note("running"))
    manifest: Manifest = {}
    reaimed: Manifest = {}
    restless, unreadable = [], []
    for folder, mode in files.folders.items():
        os.mkdir(workspace.own(folder))
        os.chmod(workspace.own(folder), mode & 0o777 | 0o700)
        manifest[folder] = Version(stat.S_IFDIR)
    for path in files.sizes:
        try:
            if os.path.islink(workspace.live(path)):
                text = os.readlink(workspace.live(path))
                os.symlink(own := aimed(text, path, workspace.project), workspace.own(path))
                manifest[path] = Version(stat.S_IFLNK, 0, text)
                if own != text:
                    reaimed[path] = Version(stat.S_IFLNK, 0, own)
            else:
                manifest[path], is_steady = _copy_steadily(workspace.live(path), workspace.own(path))
                restless += [path] * (not is_steady)
        except FileNotFoundError:
            pass  # It has been deleted since it was listed.
        except PermissionError:
            unreadable.append(path)
    disk.write_json(workspace.note("manifest.json"), manifest)
    disk.write_json(workspace.note("returned.json"), {"seen": reaimed})
    for name in "links", "returned":
        # Made now, since the disk may be full when they are needed.
        os.close(os.open(workspace.note(f"{name}.lock"), os.O_WRONLY | os.O_CREAT, 0o600))
    sync_copy(workspace.folder)
    faults = {"kept changing while it was copied": restless, "cannot be read, and is left out": unreadable}
    return [f"{files.purpose}: {some_of(paths)} {fault}" for fault, paths in faults.items() if paths]


def _copy_steadily(source: str, destination: str) -> tuple[Version, bool]:
    """Also says whether the file stayed the same while it was read. A running job's log may never do so."""
    for reading in range(_READINGS):
        if reading:
            os.unlink(destination)
        original = open_plain(source)
        try:
            before = os.fstat(original)
            copy = os.open(destination, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                version = copy_content(original, before, copy)
                version = version._replace(stamp=trusted_stamp(os.fstat(copy)))
            finally:
                os.close(copy)
            if is_unchanged(before, os.fstat(original)):
                return version, True
        finally:
            os.close(original)
    return version, False


def aimed(text: str, path: str, project: str) -> str:
    """A link's text in the copy. It leads into the copy if it led into the project, and otherwise where it did."""
    folder = os.path.dirname(path)
    if not os.path.isabs(text):
        leaves = os.path.normpath(os.path.join(folder, text)).partition("/")[0] == ".."
        return os.path.join(project, folder, text) if leaves else text
    for root in project, os.path.realpath(project):
        if is_within(os.path.normpath(text), root):
            return os.path.relpath(text, os.path.join(root, folder))
    return text


def sync_copy(folder: str) -> None:
    """After a power failure, files that were left empty would run, and be brought back as the job's work."""
    sync_files(folder, (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in (*names, ".")))


def sync_files(folder: str, paths: Iterable[str]) -> None:
    """Waits until these files and folders, which lie in `folder`, are on the disk."""
    if not disk.on_network(folder) and _unwritten_bytes() < _LITTLE_UNWRITTEN:
        descriptor = os.open(folder, os.O_RDONLY)
        failed = ctypes.CDLL(None).syncfs(descriptor)
        os.close(descriptor)
        if not failed:
            return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_SYNCING_THREADS) as threads:
        list(threads.map(_sync_one, paths))


def _sync_one(path: str) -> None:
    if not os.path.islink(path):
        with suppress(PermissionError, FileNotFoundError):
            descriptor = open_plain(path)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno != errno.EINVAL:  # Some file systems cannot sync a folder.
                    raise
            finally:
                os.close(descriptor)


def _unwritten_bytes() -> float:
    with suppress(OSError), open("/proc/meminfo") as lines:
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("Dirty:", "Writeback:")))
    return float("inf")
