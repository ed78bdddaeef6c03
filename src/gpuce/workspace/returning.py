"""Bringing a copy's new and changed files back to the project.

A file there is replaced only if it is known not to have been edited since the jobs got it. Whenever that is in doubt,
as after a note was lost, both are kept. So this can be cut short, repeated, or done while other jobs write.
Even the largest files are copied. If the two shared one, the next attempt could write over an edit.
"""

from __future__ import annotations

import errno
import os
import stat
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from typing import NamedTuple

from gpuce.system import disk
from gpuce.workspace import links
from gpuce.workspace.layout import BESIDE, DRAFT, Workspace, folders_above, is_within, some_of
from gpuce.workspace.manifest import (
    Version,
    as_manifest,
    copy_content,
    digest_of,
    is_unchanged,
    open_plain,
    read_note,
    trusted_stamp,
    write_note,
)

# A file of this size is on the disk before it gets its name, as is any that replaces another.
WORTH_WAITING_FOR = 8 << 20
_LONGEST_NAME = 255
_TRIES_WITHOUT_LOCKS = 3


class Returned(NamedTuple):
    paths: list[str]
    warnings: list[str]
    # Why some files are only in the copy.
    problem: str | None = None


def bring_back(workspace: Workspace, job: int, being_written: Callable[[], Container[int]] = set) -> Returned:
    """`being_written` gives the inodes of files that other jobs are in the middle of, and will bring back."""
    if not os.path.isdir(workspace.copy):
        return Returned([], [])
    try:
        with workspace.locked("returned") as is_locked:
            return _Bringer(workspace, job, is_locked).bring_all(being_written)
    except OSError as error:
        return Returned([], [], _problem(workspace, ["its files"], error))


def unlock_folders(workspace: Workspace) -> None:
    """Jobs leave folders that are read-only, whose files could then not be deleted."""
    todo = [workspace.folder]
    while todo:
        with suppress(OSError):
            if (mode := os.lstat(folder := todo.pop()).st_mode) & 0o700 != 0o700:
                os.chmod(folder, mode | 0o700)
            todo += [entry.path for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False)]


def kept_names(name: str, suffix: str) -> Iterator[str]:
    """The names for a file that is kept beside another."""
    for number in count(1):
        ending = suffix + f".{number}" * (number > 1)
        yield os.fsdecode(os.fsencode(name)[: _LONGEST_NAME - len(ending)]) + ending


class _Bringer:
    def __init__(self, workspace: Workspace, job: int, is_locked: bool) -> None:
        self._workspace, self._suffix = workspace, f".gpuce-{job}"
        self._frozen = as_manifest(read_note(workspace.note("manifest.json")))
        self._links = links.made(workspace)
        note = read_note(workspace.note("returned.json"))
        # What the copy held when it was last brought back, and what that left at each place in the project.
        self._seen, self._placed = as_manifest(note.get("seen", {})), as_manifest(note.get("placed", {}))
        self._is_exclusive = is_locked and disk.locks_are_shared(workspace.folder)
        # With the same name each time, a draft that was cut short is replaced by the next.
        word = zlib.crc32(os.fsencode(os.path.realpath(workspace.folder)))
        self._draft = DRAFT + (f"{word:08x}" if self._is_exclusive else os.urandom(6).hex())
        self._folders = {"": "", BESIDE: BESIDE}
        # What a job has tried to keep under another name, and so must stay as it is.
        self._set_aside: set[str] = set()
        self._failed: dict[str, OSError] = {}

    def bring_all(self, being_written: Callable[[], Container[int]]) -> Returned:
        before = dict(self._seen), dict(self._placed)
        changed = [path for path in self._paths() if self._try(self._has_changed, path)]
        if changed and not os.path.isdir(self._workspace.project):
            raise FileNotFoundError(errno.ENOENT, "the project's folder has gone")
        busy = being_written() if changed else ()
        for path in changed:
            self._try(lambda path: self._bring(path, busy), path)
        if (self._seen, self._placed) != before:
            with suppress(OSError):  # The files are safe, and the next look will find them the same.
                note = {"seen": self._seen, "placed": self._placed}
                write_note(self._workspace.note("returned.json"), note)
        failed = list(self._failed)
        problem = _problem(self._workspace, failed, self._failed[failed[0]]) if failed else None
        return Returned(changed, self._warnings(), problem)

    def _try(self, action: Callable[[str], object], path: str) -> object:
        """One file's trouble must not keep the others back."""
        try:
            return action(path)
        except OSError as error:
            # Another job may have removed it.
            if error.errno not in (errno.ENOENT, errno.ENOTDIR) or os.path.lexists(self._workspace.own(path)):
                self._failed[path or "."] = error
            return None

    def _paths(self) -> list[str]:
        """All that the copy has of its own."""
        paths, todo = [], ["", BESIDE]

        def look_in(folder: str) -> None:
            for path, entry in self._workspace.entries(folder):
                if entry.is_dir(follow_symlinks=False):
                    todo.append(path)
                elif entry.is_symlink():
                    if links.is_live_link(self._workspace, path):
                        continue
                    self._try(self._mend_if_renamed, path)
                    if path in self._failed:
                        continue
                elif not entry.is_file():
                    continue
                paths.append(path)

        while todo:
            self._try(look_in, todo.pop())
        return paths

    def _mend_if_renamed(self, path: str) -> None:
        """A job that renames `model.pt` to `previous.pt` before it saves means the content, and not our link."""
        workspace = self._workspace
        link = os.lstat(own := workspace.own(path))
        text = os.readlink(own)
        old = text.removeprefix(workspace.live(""))
        if not os.path.isabs(text) or old not in self._links or links.is_live_link(workspace, old):
            return
        if os.path.isdir(text):
            self._set_aside.add(old)
        elif os.path.isfile(text):
            try:
                with self._draft_for(own) as draft:
                    _copy(os.path.realpath(text), draft, durable=True)
                    # A job that is still running may have renamed or replaced it meanwhile.
                    if not (os.path.lexists(own) and rename_over(draft, own, link)):
                        self._set_aside.add(old)
            except OSError:
                self._set_aside.add(old)
                raise

    def _has_changed(self, path: str) -> bool:
        own = self._workspace.own(path)
        status, known = os.lstat(own), self._seen.get(path) or self._frozen.get(path)
        if known is None:
            return True
        if not stat.S_ISREG(status.st_mode):
            return not known.is_at(own, status)
        # An output that is written again is wanted again, although the first may have been cleared away.
        is_output = path not in self._frozen or self._frozen[path].content != known.content
        is_rewritten = is_output and known.written != status.st_mtime_ns
        stamp = trusted_stamp(status)
        if is_rewritten or (known.mode ^ status.st_mode) & stat.S_IXUSR or not known.is_at(own, status):
            return True
        if stamp and stamp != known.stamp:
            self._seen[path] = known._replace(stamp=stamp)
        return False

    def _bring(self, path: str, busy: Container[int]) -> None:
        status = os.lstat(self._workspace.own(path))
        if stat.S_ISDIR(status.st_mode):
            self._folder_for(path)
            self._seen[path] = Version(stat.S_IFDIR)
        elif status.st_ino not in busy:
            # Without a lock, it may have replaced a newer version that another job brought back at that moment.
            for _ in range(1 if self._is_exclusive else _TRIES_WITHOUT_LOCKS):
                for place in self._places_for(path):
                    if self._put(path, place, status):
                        break
                if is_unchanged(status, status := os.lstat(self._workspace.own(path))):
                    return

    def _places_for(self, path: str) -> Iterator[str]:
        """Its own name in the project, and then the names for keeping it beside an edit."""
        folder, name = os.path.split(path)
        folder = self._folder_for(folder)
        return (os.path.join(folder, one) for one in chain([name], kept_names(name, self._suffix)))

    def _folder_for(self, path: str) -> str:
        """Makes it if need be."""
        if path not in self._folders:
            for place in self._places_for(path):
                with suppress(FileExistsError):
                    os.mkdir(live := self._workspace.live(place))
                    mode = os.stat(self._workspace.own(path)).st_mode & 0o777 | 0o700
                    with suppress(PermissionError):
                        os.chmod(live, mode | os.stat(live).st_mode & stat.S_ISGID)
                if os.path.isdir(live):
                    break
            self._folders[path] = place
            if os.path.basename(place) != os.path.basename(path):
                self._placed[place] = Version(stat.S_IFDIR)
        return self._folders[path]

    def _put(self, path: str, place: str, status: os.stat_result) -> bool:
        """False if something is in the way."""
        own, live = self._workspace.own(path), self._workspace.live(place)
        there = status_of(live)
        if there and not self._may_replace(place, there):
            return self._note_if_the_same(path, place, status, there)
        with self._draft_for(live) as draft:
            if stat.S_ISLNK(status.st_mode):
                seen = Version(stat.S_IFLNK, 0, os.readlink(own))
                os.symlink(self._in_project(seen).content, draft)
            else:
                seen = _copy(own, draft, durable=bool(there) or status.st_size >= WORTH_WAITING_FOR)
            if not rename_over(draft, live, there):
                return self._put(path, place, os.lstat(own))  # It was edited just now.
        self._seen[path], self._placed[place] = seen, self._in_project(seen)
        return True

    @contextmanager
    def _draft_for(self, path: str) -> Iterator[str]:
        """A free name beside it."""
        remove_if_there(draft := f"{os.path.dirname(path)}/{self._draft}")
        try:
            yield draft
        finally:
            remove_if_there(draft)

    def _may_replace(self, place: str, there: os.stat_result) -> bool:
        live = self._workspace.live(place)
        if stat.S_ISDIR(there.st_mode) or not self._set_aside.isdisjoint([place, *folders_above(place)]):
            return False
        if known := self._placed.get(place) or self._frozen.get(place):
            with suppress(PermissionError):
                return known.is_at(live, there)
            return False
        # The jobs had it through a link, to it or to a folder above it, which one of them has replaced.
        for linked in place, *folders_above(place):
            if linked in self._links:
                return self._links[linked].shows_unedited(self._workspace.live(linked), there)
        return False

    def _note_if_the_same(self, path: str, place: str, status: os.stat_result, there: os.stat_result) -> bool:
        own, live = self._workspace.own(path), self._workspace.live(place)
        if stat.S_ISLNK(status.st_mode):
            seen = Version(stat.S_IFLNK, 0, os.readlink(own))
        elif status.st_size == there.st_size and os.access(live, os.R_OK):
            stamp = trusted_stamp(status)
            seen = Version(status.st_mode, status.st_size, digest_of(own), stamp, status.st_mtime_ns)
        else:
            return False
        if not self._in_project(seen).is_at(live, there):
            return False
        self._seen[path], self._placed[place] = seen, self._in_project(seen)
        return True

    def _in_project(self, version: Version) -> Version:
        """What one of the copy's files is once it is there. A link into the copy would dangle after a purge."""
        if stat.S_ISLNK(version.mode):
            for copy in self._workspace.copy, os.path.realpath(self._workspace.copy):
                if is_within(version.content, copy):
                    return version._replace(content=self._workspace.project + version.content[len(copy) :])
        return version._replace(stamp="")

    def _warnings(self) -> list[str]:
        """From the notes, so that a repeat says the same."""
        kept = sorted(place for place in self._placed if self._suffix + "." in os.path.basename(place) + ".")
        kept = [place for place in kept if os.path.lexists(self._workspace.live(place))]
        if not kept:
            return []
        names = some_of([place.rpartition(self._suffix)[0] for place in kept])
        return [
            f"the project's {names} had changed meanwhile, so the job's "
            f"{'is' if len(kept) == 1 else 'are'} kept as {some_of(kept)}"
        ]


def _problem(workspace: Workspace, names: list[str], error: OSError) -> str:
    return (
        f"cannot bring {some_of(names)} back to {workspace.project}: {error.strerror}. "
        f"`gpuce purge` tries again, and until it succeeds the job's files stay in {workspace.copy}"
    )


def _copy(source: str, draft: str, durable: bool) -> Version:
    with open(open_plain(source), "rb", buffering=0) as original, open(draft, "xb", buffering=0) as copy:
        status = os.fstat(original.fileno())
        stamp = trusted_stamp(status)
        version = copy_content(original.fileno(), status, copy.fileno())
        if durable:
            os.fsync(copy.fileno())
    return version._replace(stamp=stamp)


def rename_over(draft: str, live: str, expected: os.stat_result | None) -> bool:
    """Unless what is there is no longer what was expected."""
    if expected is None:
        try:
            os.link(draft, live, follow_symlinks=False)
            return True
        except OSError:
            pass  # Something has come there, or the file system has no hard links.
    if (now := status_of(live)) and not (expected and is_unchanged(expected, now)):
        return False
    os.rename(draft, live)
    return True


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def remove_if_there(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
