"""Projects for `--snapshot`, in real git."""

import os
import subprocess
from pathlib import Path

from tests.support import needs

# Neither the settings of whoever runs the tests, nor the folder's owner, may matter.
GIT = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
_SETTINGS = "user.name=Test", "user.email=test@example.org", "protocol.file.allow=always", "safe.directory=*"


def git(folder, *words):
    needs.programs("git")
    command = ["git", *(word for one in _SETTINGS for word in ("-c", one)), "-C", folder, *words]
    done = subprocess.run(command, env=os.environ | GIT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def write(folder, files):
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return Path(folder)


def committed(folder, files):
    write(folder, files)
    git(folder, "init", "-q", "-b", "main")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "Begin")
    return Path(folder)


def contents(folder):
    """Of the plain files, outside `.git`."""
    return {
        os.path.relpath(path, folder): path.read_text()
        for parent, _, names in os.walk(folder)
        for path in (Path(parent, name) for name in names)
        if ".git" not in path.parts and not path.is_symlink() and path.is_file()
    }
