"""The real systems of tests/lab/, each in namespaces of its own with no route out."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import needs

SCRIPTS = Path(__file__).parents[1] / "lab"
# Where what Debian 12 does not package is unpacked, once.
CACHE = Path("/var/cache/gpuce-lab")
ALICE = 4242
# After `Lab.root` and a command that needs root, such as `unshare`.
AS_ALICE = "setpriv", f"--reuid={ALICE}", f"--regid={ALICE}", "--clear-groups"


class Lab:
    def __init__(self, folder):
        self.folder = folder
        # `Driver` prefixes: inside the lab as the user alice, and as root.
        self.user = [str(folder / "urun")]
        self.root = [str(folder / "run")]

    def admin(self, *command, check=True):
        result = subprocess.run([*self.root, *map(str, command)], capture_output=True, text=True)
        assert not check or result.returncode == 0, result.stderr
        return result.stdout

    def shared_folder(self):
        """A new folder that a lab with a kernel of its own sees too."""
        folder = Path(tempfile.mkdtemp(dir=self.folder / "share"))
        folder.chmod(0o777)
        return folder


@contextlib.contextmanager
def running(system, **variables):
    """Installs the system if need be, and starts it."""
    if not os.environ.get("GPUCE_TEST_LAB"):
        pytest.skip(f"needs --all or GPUCE_TEST_LAB=1, which lets the tests install and start {system}")
    needs.as_user(ALICE)
    folder = Path(tempfile.mkdtemp(prefix="gpuce-lab-", dir="/var/tmp"))
    script = ["bash", SCRIPTS / f"{system}.sh", folder]
    prefixes = {"CONDOR_PREFIX": "htcondor", "K8S_PREFIX": "kubernetes", "GUEST_PREFIX": "guest"}
    environ = {**os.environ, **{name: str(CACHE / part) for name, part in prefixes.items()}, **variables}
    try:
        subprocess.run(script, env=environ, stdin=subprocess.DEVNULL, check=True)
        yield Lab(folder)
    finally:
        subprocess.run([*script, "down"], env=environ, check=True)
        shutil.rmtree(folder, ignore_errors=True)


def oldest_python():
    """The oldest Python that a node may have."""
    python = CACHE / "python3.9/bin/python3.9"
    if not python.exists():
        pytest.skip("needs Python 3.9, which .ci/install unpacks")
    return python


def pytorch():
    """The folder of a `python` and a `torchrun` that have PyTorch."""
    folder = CACHE / "torch/bin"
    if not (folder / "torchrun").exists():
        pytest.skip("needs PyTorch, which .ci/install sets up")
    return folder
