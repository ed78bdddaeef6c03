"""Which of a project's files are copied: those that git does not ignore, or outside git all of them.

Environments and gpuce's own state folder are left out either way.
"""

from __future__ import annotations

import heapq
import os
import stat
import subprocess
from collections import Counter
from collections.abc import Iterator, Mapping

from gpuce.model.errors import Refused, TooLarge
from gpuce.model.units import format_size
from gpuce.workspace.checkout import is_work_tree
from gpuce.workspace.layout import is_environment, is_scratch

MOST_BYTES, MOST_FILES = 1 << 30, 50_000
# A git hook has these, and they would lead git to another repository than the one that is meant.
_NAME_A_REPOSITORY = "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX"
_LARGEST_SHOWN = 5


def purpose(travels: bool) -> str:
    """Why a project is copied, to start a message with."""
    return "sending the project" if travels else "--snapshot"


class ProjectFiles:
    """`environ` is the submitter's, for git. A project past the limits is refused before anything is read.

    One that `travels` is for a host.
    """

    def __init__(
        self,
        project: str,
        state: str,
        environ: Mapping[str, str],
        most_bytes: int = MOST_BYTES,
        travels: bool = False,
    ) -> None:
        # The files and links, with their sizes, and the folders that lead to them, parents first.
        self.sizes: dict[str, int] = {}
        self.folders: dict[str, int] = {}
        self._project, self._in_git = project, is_work_tree(project)
        self._environ = {name: value for name, value in environ.items() if name not in _NAME_A_REPOSITORY}
        self._state = os.path.relpath(os.path.realpath(state), os.path.realpath(project))
        self.travels = travels
        # What messages call it.
        self.purpose = purpose(travels)
        self._kind = "a project that travels" if travels else "a snapshot"
        self._wanted = {"": True}
        self._has_untracked = False
        todo = [""]
        while todo:
            folder = todo.pop()
            by_git = is_work_tree(f"{project}/{folder}")
            for path, is_tracked in self._from_git(folder) if by_git else self._from_disk(folder):
                todo += self._add(path, is_tracked)
        if (size := sum(self.sizes.values())) > most_bytes:
            self._refuse(f"{format_size(size)}, and {self._kind} may have {format_size(most_bytes)}")

    def is_dirty(self) -> bool:
        """Whether they differ from the commit."""
        return self._has_untracked or bool(self._git("", "status", "--porcelain", "--untracked-files=no"))

    def _add(self, path: str, is_tracked: bool) -> list[str]:
        """Returns it if it is a folder that has yet to be listed."""
        parent, _, name = path.rpartition("/")
        if is_scratch(name) or name == ".git" or not self._is_wanted(parent):
            return []
        try:
            status = os.lstat(f"{self._project}/{path}")
        except OSError:
            return []  # Git also lists files that have been deleted.
        if stat.S_ISDIR(status.st_mode):
            # Git names a folder only if it is a repository, or stands where a file or a submodule was.
            goes_on = not self._in_git or is_work_tree(f"{self._project}/{path}")
            return [path] if goes_on and self._is_wanted(path) else []
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            self.sizes[path] = status.st_size
            self._has_untracked |= not is_tracked
            if len(self.sizes) > MOST_FILES:
                self._refuse(f"more than the {MOST_FILES:,} files that {self._kind} may have")
        return []

    def _is_wanted(self, folder: str) -> bool:
        if folder not in self._wanted:
            parent, _, name = folder.rpartition("/")
            live = f"{self._project}/{folder}"
            self._wanted[folder] = (
                folder != self._state
                and not is_scratch(name)
                and self._is_wanted(parent)
                and not is_environment(live)
                and os.access(live, os.R_OK | os.X_OK)
                # Git goes on listing the files of a folder that has been replaced by a link.
                and stat.S_ISDIR(mode := os.lstat(live).st_mode)
            )
            if self._wanted[folder]:
                self.folders[folder] = mode
        return self._wanted[folder]

    def _from_git(self, tree: str) -> Iterator[tuple[str, bool]]:
        listed = self._git(tree, "ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard")
        for line in listed.split("\0")[:-1]:
            yield os.path.join(tree, line[2:].rstrip("/")), not line.startswith("?")

    def _from_disk(self, folder: str) -> Iterator[tuple[str, bool]]:
        with os.scandir(f"{self._project}/{folder}") as entries:
            for entry in entries:
                yield os.path.join(folder, entry.name), False

    def _git(self, tree: str, *words: str) -> str:
        folder = os.path.join(self._project, tree).rstrip("/")
        try:
            done = subprocess.run(
                # A lock on the index would make the user's own git fail meanwhile. A monitor is often
                # a script in the project, which a job may have written.
                ["git", "--no-optional-locks", "-c", "core.fsmonitor=", "-C", folder, *words],
                env=self._environ,
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
        except OSError as error:
            raise Refused(
                f"{self.purpose} asks git which files it ignores, and cannot run git: {error.strerror}; put it on PATH"
            ) from None
        if done.returncode:
            said = " ".join(os.fsdecode(done.stderr).split())[:500]
            raise Refused(f"{self.purpose}: git cannot list the files of {folder}: {said}")
        return os.fsdecode(done.stdout)

    def _refuse(self, excess: str) -> None:
        largest = heapq.nlargest(_LARGEST_SHOWN, self.sizes, key=self.sizes.__getitem__)
        facts = "Its largest files are " + ", ".join(
            f"{path} ({format_size(self.sizes[path])})" for path in largest
        )
        for folder, count in Counter(path.partition("/")[0] for path in self.sizes).most_common(1):
            if 2 * count > MOST_FILES:
                facts += f", and most files are in {folder}/"
        remedy = "Name data and outputs in .gitignore" + ("" if self._in_git else ", after `git init`")
        comfort = (
            "the host's setting `folders` gives jobs the data that is there"
            if self.travels
            else "jobs still see what git ignores"
        )
        raise TooLarge(
            f"{self.purpose}: the project {self._project} has {excess}. {facts}. {remedy}; {comfort}"
        )
