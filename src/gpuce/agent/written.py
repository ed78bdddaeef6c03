"""What jobs have written in a copy, for the laptop to fetch. They may still be writing."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from typing import NamedTuple

from gpuce.api.copies import FileParcel, WrittenPage
from gpuce.connections.travel import parcels
from gpuce.model.errors import GpuceError, Refused, TooLarge
from gpuce.model.sandbox import is_plain_path
from gpuce.workspace.landing import can_land
from gpuce.workspace.layout import BESIDE, Workspace, is_environment
from gpuce.workspace.manifest import (
    Manifest,
    Version,
    as_manifest,
    open_plain,
    read_note,
    version_of,
    write_note,
)

FILES_IN_A_PAGE = 10_000
_MOST_NAMED = 10
_NO_LONGER_A_FILE = errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EINVAL


class _Survey(NamedTuple):
    plain_files: list[str]
    # New links, repositories, what lies beside the copy, and names that no laptop takes.
    cannot_travel: list[str]
    # As `uv run` makes them. They are of no use on another machine, and can be made again.
    environments: list[str]
    unreadable: list[str]


def page_of(workspace: Workspace, after: str) -> WrittenPage:
    survey = _survey(workspace, sent := _sent(workspace))
    left = survey.cannot_travel + survey.environments
    page: WrittenPage = {"files": [], "left": left, "unreadable": survey.unreadable, "next": None}
    # So that a large file is read for its hash only once.
    hashed = as_manifest(read_note(workspace.note("hashed.json")))
    before = dict(hashed)
    for path in sorted(path for path in survey.plain_files if path > after):
        if len(page["files"]) == FILES_IN_A_PAGE:
            page["next"] = page["files"][-1]["path"]
            break
        try:
            version, original = hashed.get(path) or sent.get(path), sent.get(path)
            if not (version and version.is_current(os.lstat(workspace.own(path)))):
                version = hashed[path] = version_of(workspace.own(path))
        except OSError as error:
            page["unreadable"] += [path] * (error.errno not in _NO_LONGER_A_FILE)
            continue
        if original is None or original.content != version.content:
            mode, size, content, _, written = version
            page["files"].append(
                {"path": path, "mode": mode, "size": size, "content": content, "written": written}
            )
    if hashed != before:
        with suppress(OSError):
            write_note(workspace.note("hashed.json"), hashed)
    del page["left"][0 if after else _MOST_NAMED :], page["unreadable"][_MOST_NAMED:]
    return page


def read(workspace: Workspace, pieces: list[parcels.Piece]) -> FileParcel:
    if sum(max(piece[2], 0) for piece in pieces) > parcels.PARCEL_BYTES:
        raise TooLarge("that is more than a parcel holds")
    return parcels.pack(pieces, (_read(workspace, *piece[:3]) for piece in pieces))


def only_here(workspace: Workspace) -> list[str]:
    """The jobs' work that no fetch can have taken."""
    survey = _survey(workspace, _sent(workspace))
    return survey.cannot_travel + survey.unreadable


def _sent(workspace: Workspace) -> Manifest:
    return as_manifest(read_note(workspace.note("manifest.json")))


def _survey(workspace: Workspace, sent: Manifest) -> _Survey:
    survey, todo = _Survey([], [], [], []), ["", BESIDE]
    while todo:
        folder = todo.pop()
        try:
            for path, entry in workspace.entries(folder):
                if not can_land(path):
                    survey.cannot_travel.append(path)
                elif entry.is_dir(follow_symlinks=False):
                    (survey.environments if is_environment(entry.path) else todo).append(path)
                elif entry.is_file(follow_symlinks=False):
                    survey.plain_files.append(path)
                elif entry.is_symlink() and not _is_the_link_that_was_sent(entry.path, sent.get(path)):
                    survey.cannot_travel.append(path)
        except OSError as error:
            survey.unreadable.extend([folder or "."] * (error.errno not in _NO_LONGER_A_FILE))
    return survey


def _is_the_link_that_was_sent(link: str, sent: Version | None) -> bool:
    with suppress(OSError):  # A job may have removed it just now.
        return sent is not None and sent.is_at(link, os.lstat(link))
    return False


def _read(workspace: Workspace, path: str, start: int, length: int) -> bytes:
    if not is_plain_path(path) or min(start, length) < 0:
        raise Refused(f"{path[:200]!r} is not a file in the copy")
    try:
        with open(workspace.own(path), "rb", opener=lambda path, _: open_plain(path)) as file:
            file.seek(start)
            return file.read(length) or b""
    except OSError as error:
        if error.errno in _NO_LONGER_A_FILE:
            return b""
        raise GpuceError(f"cannot read {workspace.own(path)} on the host: {error.strerror}") from None
