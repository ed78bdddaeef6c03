"""Putting files that another machine has sent into a folder here. Neither their names nor their contents are trusted.

They are only ever plain files, below real folders. Whatever is in a file's way stays, and the file is kept beside it.
So is a file that git, Python, an editor or gpuce itself would act on without being asked.
"""

from __future__ import annotations

import errno
import hashlib
import os
import re
import stat
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain

from gpuce.workspace.layout import DRAFT, SIGNS_OF_AN_ENVIRONMENT, is_environment, is_scratch
from gpuce.workspace.manifest import Version
from gpuce.workspace.returning import WORTH_WAITING_FOR, kept_names, remove_if_there, rename_over, status_of

# A Mac's file system passes over these when it compares names.
_UNSEEN = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_ACTED_ON = frozenset(
    [
        # With a HEAD, any folder may be a repository, whose settings name programs.
        *("head", ".hg", ".svn", ".jj", ".sl", ".husky", ".lfsconfig", ".pre-commit-config.yaml"),
        *(".envrc", ".direnv", ".vscode", ".idea", ".devcontainer", ".ssh"),
        *("sitecustomize.py", "usercustomize.py", "site-packages", *SIGNS_OF_AN_ENVIRONMENT),
    ]
)
_DEEPEST = 64
_BYTES_TO_SPARE = 16 << 20

# Whether a file may take the place of what is there, given that place and its status.
MayReplace = Callable[[str, os.stat_result], bool]


def is_gits(path: str) -> bool:
    """Whether some file system takes a part of it for `.git`. Under WSL, that may be Windows's."""
    return any(_folded(part) in (".git", "git~1") for part in re.split(r"[/\\]", path))


def can_land(path: str) -> bool:
    """It is spelt as between machines, whatever the locale is here."""
    try:
        if path.encode(errors="surrogateescape").decode(errors="surrogateescape") != path or "\0" in path:
            return False
    except UnicodeError:
        return False
    parts = path.split("/")
    if len(parts) > _DEEPEST or is_gits(path):
        return False
    return not any(one in ("", ".", "..") or is_scratch(_folded(one)) for one in parts)


def check_room(folder: str, size: int) -> None:
    space = os.statvfs(folder)
    # Some file systems do not count their blocks, and say zero.
    if space.f_blocks and space.f_bavail * space.f_frsize < size + _BYTES_TO_SPARE:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Landing:
    """`guarded` are the files and folders that decide what gpuce runs. Paths must be such as `can_land`."""

    def __init__(self, root: str, suffix: str, guarded: Iterable[str], draft: str | None = None) -> None:
        """With the same `draft` each time, a file that was cut short can be taken up again."""
        self.root, self._suffix = root, suffix
        self._draft = DRAFT + (draft or os.urandom(6).hex())
        self._guarded = {_folded_path(os.path.realpath(path)) for path in guarded}
        self._real_root = os.path.realpath(root)
        self._folders = {"": ""}

    def find(self, path: str, version: Version) -> str | None:
        """Where that very content is already, among the places that it could get."""
        for place in self._places(path, version, also_own=True):
            if (there := status_of(live := f"{self.root}/{place}")) is None:
                break
            with suppress(PermissionError):
                if version.is_at(live, there):
                    return place
        return None

    def draft_of(self, path: str, version: Version) -> str:
        """Where it is written before it gets its name."""
        own = hashlib.sha256(os.fsencode(f"{path}/{version.content}")).hexdigest()[:16]
        return os.path.join(self.root, self._folder_for(os.path.dirname(path)), f"{self._draft}-{own}")

    def held(self, path: str, version: Version) -> int:
        """How much of it has arrived in a `put` that was cut short."""
        draft = status_of(self.draft_of(path, version))
        # One with a second name has landed, and may have been edited since.
        is_of_use = draft and stat.S_ISREG(draft.st_mode) and draft.st_nlink == 1
        return draft.st_size if draft and is_of_use and draft.st_size < version.size else 0

    def put(
        self, path: str, version: Version, pieces: Iterable[bytes], may_replace: MayReplace, held: int = 0
    ) -> str | None:
        """Returns its place. If the pieces, after what is `held`, are not that content, nothing is changed.

        If they are cut short, a large file's draft stays.
        """
        check_room(self.root, version.size - held)
        draft = self.draft_of(path, version)
        if not held:
            remove_if_there(draft)
        try:
            with open(draft, "r+b" if held else "x+b") as file:
                digest = hashlib.file_digest(file, "sha256") if held else hashlib.sha256()
                for piece in pieces:
                    digest.update(piece)
                    file.write(piece)
                file.flush()
                is_whole = digest.hexdigest() == version.content
                place = self._name(draft, file.fileno(), path, version, may_replace) if is_whole else None
        except BaseException as error:
            if isinstance(error, OSError) or version.size < WORTH_WAITING_FOR:
                remove_if_there(draft)
            raise
        remove_if_there(draft)
        return place

    def _name(self, draft: str, file: int, path: str, version: Version, may_replace: MayReplace) -> str:
        with suppress(PermissionError):
            os.fchmod(file, version.mode & 0o755 | 0o600)
            os.utime(draft, ns=(now := time.time_ns(), min(max(version.written, 0), now)))
        for place in self._places(path, version):
            there = status_of(live := f"{self.root}/{place}")
            if there is None or (stat.S_ISREG(there.st_mode) and may_replace(place, there)):
                if there or version.size >= WORTH_WAITING_FOR:
                    os.fsync(file)
                if rename_over(draft, live, there):
                    break
        return place

    def _places(self, path: str, version: Version, also_own: bool = False) -> Iterator[str]:
        folder, name = os.path.split(path)
        folder = self._folder_for(folder)
        is_barred = _is_acted_on(name, stat.S_ISDIR(version.mode)) or self._is_guarded(f"{folder}/{name}")
        # The folder itself may be on the PATH.
        is_barred |= bool(not folder and version.mode & 0o111 and self._is_guarded(""))
        own = (
            [name] if not is_barred or (also_own and os.path.lexists(f"{self.root}/{folder}/{name}")) else []
        )
        return (os.path.join(folder, one) for one in chain(own, kept_names(name, self._suffix)))

    def _folder_for(self, path: str) -> str:
        """Makes it if need be, as open to others as the one above."""
        if path not in self._folders:
            for place in self._places(path, Version(stat.S_IFDIR)):
                with suppress(FileExistsError):
                    os.mkdir(live := f"{self.root}/{place}")
                    with suppress(PermissionError):
                        os.chmod(live, os.stat(os.path.dirname(live)).st_mode & 0o2775 | 0o700)
                if stat.S_ISDIR(os.lstat(live).st_mode) and not (
                    is_environment(live) or _is_repository(live)
                ):
                    break
            self._folders[path] = place
        return self._folders[path]

    def _is_guarded(self, place: str) -> bool:
        return _folded_path(os.path.normpath(f"{self._real_root}/{place}")) in self._guarded


def _is_acted_on(name: str, is_folder: bool) -> bool:
    name = _folded(name)
    if name == ".gitkeep" or (is_folder and name == "head"):
        return False
    return name in _ACTED_ON or name.startswith(".git")


def _is_repository(folder: str) -> bool:
    """A `.git` may lead to a folder of any name."""
    return os.path.isfile(f"{folder}/HEAD")


def _folded(name: str) -> str:
    """As the most lenient file system compares it. Windows drops a stream's name, and final dots and spaces."""
    if not name.isascii():
        name = unicodedata.normalize("NFKC", _UNSEEN.sub("", name))
    return name.casefold().partition(":")[0].rstrip(". ")


def _folded_path(path: str) -> str:
    return "/".join(map(_folded, path.split("/")))
