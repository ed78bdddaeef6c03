"""The files and folders that decide what gpuce runs on this machine. Any of them may lie in a project."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Mapping

import gpuce
from gpuce.home import Home, user_settings_file
from gpuce.workspace.checkout import is_work_tree

_GITS_PROGRAMS = r"^(filter\..*|include.*\.path|core\.(fsmonitor|hookspath|attributesfile))$"


def guarded_paths(folder: str, environ: Mapping[str, str]) -> list[str]:
    """`folder` is where files are to land."""
    own = [sys.prefix, os.path.dirname(gpuce.__file__), Home(environ).base, user_settings_file(environ)]
    # `python -m gpuce` looks in the current folder first.
    paths = [*own, *os.get_exec_path(environ), *os.get_exec_path(), "gpuce", "gpuce.py"]
    return [os.path.join(folder, path) for path in paths + _named_by_git(folder, environ)]


def _named_by_git(folder: str, environ: Mapping[str, str]) -> list[str]:
    """A repository's settings may name a script among its own files, as a filter for notebooks does."""
    if not is_work_tree(folder):
        return []
    try:
        command = ["git", "-C", folder, "config", "-z", "--get-regexp", _GITS_PROGRAMS]
        listed = subprocess.run(command, env=environ, stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError:
        return []
    values = [entry.partition("\n")[2] for entry in os.fsdecode(listed).split("\0")]
    words = (word for value in values for word in re.split(r"""[\s"'=]+""", value))
    named = {*filter(None, values), *(word for word in words if os.path.isfile(os.path.join(folder, word)))}
    # An included file is named from the repository's own folder.
    return [path for word in named for path in (os.path.expanduser(word), os.path.normpath(f".git/{word}"))]
