"""The installation of gpuce that is running. Root runs it as the daemon, and every user as their jobs' shepherd."""

from __future__ import annotations

import json
import os
import stat
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import gpuce
from gpuce.daemon.setup.permissions import open_to_users, users_can_write
from gpuce.model.errors import Refused

_NOBODY = 65534
_REINSTALL = (
    "install gpuce as root, with a Python outside any home folder: "
    "`umask 022; /usr/bin/python3 -m venv /opt/gpuce && /opt/gpuce/bin/pip install 'gpuce[serve]'`"
)


class Installation(NamedTuple):
    # The folder of its commands, and their names.
    folder: str
    commands: list[str]

    @property
    def program(self) -> str:
        return f"{self.folder}/gpuce"

    def refuse_if_unfit(self) -> None:
        trees = _code_folders()
        files = [sys.executable, *(f"{self.folder}/{name}" for name in self.commands)]
        for path in [*trees, *files, *filter(os.path.exists, [f"{sys.prefix}/pyvenv.cfg"])]:
            if part := open_to_users(path):
                raise _writable(part)
        self._run_as_a_user()
        for path, status in _contents(trees):
            if users_can_write(path, status):
                raise _writable(path)
            needed = stat.S_IROTH | (stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else 0)
            # Python does without a cache that it cannot read.
            if status.st_mode & needed != needed and "/__pycache__" not in path:
                raise Refused(f"users cannot read {path}. Run `chmod -R a+rX` on it, or {_REINSTALL}")

    def _run_as_a_user(self) -> None:
        try:
            result = subprocess.run(
                [self.program, "--version"],
                user=_NOBODY,
                group=_NOBODY,
                extra_groups=[],
                env={},
                cwd="/",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
            )
        except OSError as error:
            cause = error.strerror
        else:
            if result.returncode == 0:
                return
            cause = result.stderr.strip().rpartition("\n")[2]
        raise Refused(
            f"users cannot run {self.program} ({cause}), so none of their jobs would start; {_REINSTALL}"
        )


def find_installation() -> Installation:
    try:
        package = metadata.distribution("gpuce")
    except metadata.PackageNotFoundError:
        raise Refused(f"this gpuce is not an installed package; {_REINSTALL}") from None
    listed = [str(file.locate()) for file in package.files or () if file.match("bin/gpuce")]
    folder = os.path.dirname(os.path.normpath(listed[0])) if listed else sysconfig.get_path("scripts")
    return Installation(folder, sorted(package.entry_points.select(group="console_scripts").names))


def _code_folders() -> list[str]:
    """Where the daemon imports from. This process's own path may have more, from its variables."""
    program = "import json, sys; print(json.dumps(sys.path))"
    path = json.loads(subprocess.check_output([sys.executable, "-I", "-c", program]))
    return [folder for folder in (gpuce.__path__[0], *path) if os.path.isdir(folder)]


def _contents(trees: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    for tree in trees:
        for folder, _, names in os.walk(tree):
            # uv leaves an empty .lock that anyone can write.
            for path in folder, *(f"{folder}/{name}" for name in names if name != ".lock"):
                if os.path.exists(path):
                    yield path, os.stat(path)


def _writable(path: str) -> Refused:
    return Refused(
        f"a user can change {path}, and root's daemon would run what they put there. "
        f"Make it root's, and writable by nobody else, or {_REINSTALL}"
    )
