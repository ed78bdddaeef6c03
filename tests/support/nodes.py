"""A lab whose nodes differ from its login host. The lab's own mounts are changed, and the login host undoes that."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import lab, needs

_UNDO = 'while read -r path; do umount --lazy "$path"; done <"$0"; exec "$@"'


class Nodes:
    def __init__(self, running_lab, folder):
        self._lab = running_lab
        self._list = folder / "mounted-on-nodes"
        self._list.touch()
        # `Driver` prefixes for the login host.
        self.root = [*running_lab.root, "unshare", "--mount", "sh", "-c", _UNDO, str(self._list)]
        alice = f"HOME={running_lab.folder}/home", "USER=alice", "LOGNAME=alice"
        self.user = [*self.root, *lab.AS_ALICE, "env", *alice]

    def make_read_only(self, folder):
        self._mount(folder, "--bind", "-o", "ro", folder)

    def cover(self, folder):
        """The nodes have an empty folder of their own there, in which only root can write."""
        self._mount(folder, "-t", "tmpfs", "-o", "mode=755", "tmpfs")

    def remove_pythons(self, substitute=os.devnull):
        usual = [*Path("/usr/bin").glob("python3*"), *Path("/usr/local/bin").glob("python3*")]
        for program in {
            os.path.realpath(path) for path in [sys.executable, *usual] if "config" not in str(path)
        }:
            self._mount(program, "--bind", substitute)

    def mend(self):
        for path in reversed(self._list.read_text().splitlines()):
            self._lab.admin("umount", "--lazy", path)
        self._list.write_text("")

    def _mount(self, path, *arguments):
        self._lab.admin("mount", *arguments, path)
        with self._list.open("a") as file:
            print(path, file=file)


@contextlib.contextmanager
def of(running_lab, folder):
    nodes = Nodes(running_lab, folder)
    try:
        yield nodes
    finally:
        nodes.mend()


def old_python(folder):
    """A stand-in for Python 3.6: a real one that runs the text of `-c` under that version's number, and no file."""
    real, old = lab.oldest_python(), folder / "old-python"
    old.write_text(
        '#!/bin/sh\nuntil [ "$1" = -c ]; do shift; done\n'
        f'exec {real} -c "import sys; sys.version_info = 3, 6, 8; $2"\n'
    )
    old.chmod(0o755)
    return old


def module_python(folder):
    """A `python3` that starts only with the library folder on LD_LIBRARY_PATH. Returns it, and that folder."""
    needs.programs("gcc", "patchelf")
    python, libraries = folder / "module/bin/python3", folder / "module/lib"
    for made in python.parent, libraries:
        made.mkdir(parents=True)
    subprocess.run(["gcc", "-shared", "-o", libraries / "libmodule.so", "-xc", os.devnull], check=True)
    shutil.copy(os.path.realpath(sys.executable), python)
    subprocess.run(["patchelf", "--add-needed", "libmodule.so", python], check=True)
    # As in a virtual environment, this says where its standard library is.
    (folder / "module/pyvenv.cfg").write_text(f"home = {os.path.dirname(os.path.realpath(sys.executable))}\n")
    return python, libraries
