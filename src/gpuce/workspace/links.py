"""Completing the copy when a job starts: whatever else the project has by then is a link to the live one."""

from __future__ import annotations

import os
from collections.abc import Container
from contextlib import suppress
from itertools import islice

from gpuce.workspace.layout import BESIDE, Workspace, folders_above, is_scratch, is_within
from gpuce.workspace.manifest import read_note, write_note

# A project may lie in a folder that has everyone else's too.
_MOST_BESIDE = 1000


def enter(workspace: Workspace, job: int, cwd: str) -> None:
    """For a job that is about to run in `cwd`, which is in the copy. `leave` follows."""
    frozen = read_note(workspace.note("manifest.json"))
    with workspace.locked("links"):
        os.close(os.open(workspace.note(f"running/{job}"), os.O_WRONLY | os.O_CREAT, 0o600))
        # What a job wrote to `../../results` would go with the workspace, so it is better refused.
        with suppress(PermissionError):
            os.chmod(workspace.folder, 0o500)
        _make_real(workspace, os.path.relpath(cwd, workspace.copy))
        known = read_note(workspace.note("links.json"))
        links = dict(known)
        todo = ["", BESIDE]
        while todo:
            # Another job may be removing the folder.
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                todo += _complete(workspace, todo.pop(), frozen, links)
        if links != known:
            write_note(workspace.note("links.json"), links)


def leave(workspace: Workspace, job: int) -> None:
    with suppress(OSError):
        os.unlink(workspace.note(f"running/{job}"))


def is_in_use(workspace: Workspace) -> bool:
    return bool(os.listdir(workspace.note("running")))


def is_live_link(workspace: Workspace, path: str) -> bool:
    try:
        return os.readlink(workspace.own(path)) == workspace.live(path)
    except OSError:
        return False


def _make_real(workspace: Workspace, folder: str) -> None:
    """From an ignored folder that was a link, `../train.py` would be the live one."""
    for path in reversed([folder, *folders_above(folder)]):
        if os.path.islink(workspace.live(path)) or not os.path.isdir(workspace.live(path)):
            return
        with suppress(FileExistsError, FileNotFoundError, IsADirectoryError):
            if is_live_link(workspace, path):
                os.unlink(workspace.own(path))
            os.mkdir(workspace.own(path))


def _complete(
    workspace: Workspace, folder: str, frozen: Container[str], links: dict[str, list[int]]
) -> list[str]:
    """Returns the folders in it that the project has too."""
    live = _live_entries(workspace, folder)
    inner = []
    for path, entry in workspace.entries(folder):
        if live.pop(entry.name, None) is not None:
            inner += [path] * entry.is_dir(follow_symlinks=False)
        elif is_live_link(workspace, path) and not os.path.lexists(workspace.live(path)):
            os.unlink(entry.path)
            links.pop(path, None)
    for name, entry in live.items():
        # A frozen file that a job has deleted stays deleted.
        if (path := os.path.join(folder, name)) not in frozen:
            with suppress(FileExistsError, FileNotFoundError):
                os.symlink(workspace.live(path), workspace.own(path))
                links.setdefault(path, [os.lstat(workspace.own(path)).st_ctime_ns, os.lstat(entry).st_ino])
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
