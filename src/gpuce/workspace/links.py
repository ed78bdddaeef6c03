"""Completing the copy when a job starts: whatever else the project has by then is a link to the live one."""

from __future__ import annotations

import os
from collections.abc import Container
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from gpuce.workspace.layout import BESIDE, Workspace, folders_above, is_scratch, is_within
from gpuce.workspace.manifest import COARSEST_SECONDS, read_note, write_note

# A project may lie in a folder that has everyone else's too.
_MOST_BESIDE = 1000
_SECOND = 10**9


class LiveLink(NamedTuple):
    """When a link was made, and what it led to then. The times are in nanoseconds."""

    made_at: int
    inode: int
    changed_at: int

    def shows_unedited(self, target: str, file: os.stat_result) -> bool:
        """Whether a file, which is the link's target or lies beneath it, is as it was when the link was made."""
        if os.lstat(target).st_ino != self.inode:
            return False
        # This much holds even if the project's file server has a clock that is behind the state folder's.
        if file.st_ino == self.inode and file.st_ctime_ns != self.changed_at:
            return False
        doubt = 0 if file.st_ctime_ns % _SECOND else COARSEST_SECONDS * _SECOND
        return file.st_ctime_ns + doubt < self.made_at


def made(workspace: Workspace) -> dict[str, LiveLink]:
    """By their paths, with those that a job has since removed or replaced."""
    return {path: LiveLink(*fields) for path, fields in read_note(workspace.note("links.json")).items()}


def enter(workspace: Workspace, job: int, cwd: str) -> None:
    """For a job that is about to run in `cwd`, which is in the copy. `leave` follows."""
    own = {*read_note(workspace.note("manifest.json"))}
    own.update(read_note(workspace.note("returned.json")).get("seen", ()))
    with workspace.locked("links"):
        os.close(os.open(workspace.note(f"running/{job}"), os.O_WRONLY | os.O_CREAT, 0o600))
        # What a job wrote to `../../results` would go with the workspace, so it is better refused.
        with suppress(PermissionError):
            os.chmod(workspace.folder, 0o500)
        known = made(workspace)
        links = dict(known)
        _make_real(workspace, os.path.relpath(cwd, workspace.copy), links)
        todo = ["", BESIDE]
        while todo:
            # Another job may be removing the folder.
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                todo += _complete(workspace, todo.pop(), own, links)
        if links != known:
            write_note(workspace.note("links.json"), links)


def leave(workspace: Workspace, job: int) -> None:
    with suppress(OSError), workspace.locked("links"):
        os.unlink(workspace.note(f"running/{job}"))
        if not is_in_use(workspace):
            os.chmod(workspace.folder, 0o700)


def is_in_use(workspace: Workspace) -> bool:
    return bool(os.listdir(workspace.note("running")))


def is_live_link(workspace: Workspace, path: str) -> bool:
    try:
        return os.readlink(workspace.own(path)) == workspace.live(path)
    except OSError:
        return False


def _make_real(workspace: Workspace, folder: str, links: dict[str, LiveLink]) -> None:
    """From an ignored folder that was a link, `../train.py` would be the live one."""
    for path in reversed([folder, *folders_above(folder)]):
        if os.path.islink(workspace.live(path)) or not os.path.isdir(workspace.live(path)):
            return
        with suppress(FileExistsError, FileNotFoundError, IsADirectoryError):
            if is_live_link(workspace, path):
                os.unlink(workspace.own(path))
                links.pop(path, None)
            os.mkdir(workspace.own(path))


def _complete(
    workspace: Workspace, folder: str, own: Container[str], links: dict[str, LiveLink]
) -> list[str]:
    """Returns the folders in it that are to be completed too. `own` is what the copy has ever had of its own."""
    live = _live_entries(workspace, folder)
    inner = []
    for path, entry in workspace.entries(folder):
        if live.pop(entry.name, None) is not None:
            # A job that has made a folder in place of a link wanted it empty.
            if entry.is_dir(follow_symlinks=False) and path not in links:
                inner.append(path)
        elif is_live_link(workspace, path) and not os.path.lexists(workspace.live(path)):
            os.unlink(entry.path)
            links.pop(path, None)
    for name, entry in live.items():
        # What a job has deleted or renamed stays away, although the project still has it.
        if (path := os.path.join(folder, name)) not in own and path not in links:
            with suppress(FileExistsError, FileNotFoundError):
                target = os.lstat(entry)
                os.symlink(workspace.live(path), workspace.own(path))
                links[path] = LiveLink(
                    os.lstat(workspace.own(path)).st_ctime_ns, target.st_ino, target.st_ctime_ns
                )
    return inner


def _live_entries(workspace: Workspace, folder: str) -> dict[str, os.DirEntry[str]]:
    with os.scandir(workspace.live(folder)) as found:
        entries = list(islice(found, _MOST_BESIDE + 1 if folder == BESIDE else None))
    if folder == BESIDE:
        if len(entries) > _MOST_BESIDE:
            return {}
        # These would make loops, for whatever follows links.
        parent = os.path.realpath(workspace.live(BESIDE))
        inside = os.path.realpath(workspace.folder), os.path.realpath(workspace.project)
        entries = [
            one for one in entries if not any(is_within(path, f"{parent}/{one.name}") for path in inside)
        ]
    return {entry.name: entry for entry in entries if not is_scratch(entry.name)}
