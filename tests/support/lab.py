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
SLURM_RELEASES = "22.05", "24.11"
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


class SlurmLab(Lab):
    def __init__(self, folder):
        super().__init__(folder)
        self.etc = folder / "etc"
        self._usual = {name: (self.etc / name).read_text() for name in ("slurm.conf", "gres.conf")}
        self._restarts = 0

    def restart(self, *settings, gres=None, plugin=None, other=None):
        """Becomes the usual lab with these lines of slurm.conf, and forgets all jobs.

        A line replaces the one that sets the same thing, but adds to that of the same node or partition.
        `gres` has the lines of gres.conf for all nodes, or by node, with a node's four devices in `{dev}`.
        `plugin` is a job_submit.lua. `other` has further lines for a second cluster, `other`, with the one node m1.
        """
        self._restarts += 1
        # The accounting database still has the earlier jobs.
        lines = _changed(
            self._usual["slurm.conf"].splitlines(), [f"FirstJobId={self._restarts * 10000}", *settings]
        )
        if plugin:
            (self.etc / "job_submit.lua").write_text(plugin)
            lines.append("JobSubmitPlugins=lua")
        (self.etc / "slurm.conf").write_text("\n".join(lines) + "\n")
        devices = [
            f"NodeName={node} {line.format(dev=self.folder / 'dev' / node)}\n"
            for node in ("n1", "n2", "m1")
            for line in (gres.get(node, ()) if isinstance(gres, dict) else gres or ())
        ]
        (self.etc / "gres.conf").write_text(self._usual["gres.conf"] if gres is None else "".join(devices))
        (self.etc / "other.conf").unlink(missing_ok=True)
        if other is not None:
            (self.etc / "other.conf").write_text("\n".join(_changed(self._second(lines), other)) + "\n")
        subprocess.run([self.folder / "restart"], stdin=subprocess.DEVNULL, check=True)

    @contextlib.contextmanager
    def changed(self, *settings, **files):
        """`restart` for a while."""
        try:
            self.restart(*settings, **files)
            yield self
        finally:
            self.restart()

    def _second(self, lines):
        own = "ClusterName=other", "SlurmctldPort=6827", "SlurmctldPidFile=/run/slurmctld-other.pid"
        own += f"StateSaveLocation={self.folder}/ctld/other", f"SlurmctldLogFile={self.folder}/log/other.log"
        usual = [line.replace("=n1 ", "=m1 ") for line in self._usual["slurm.conf"].splitlines()]
        node = [line for line in usual if line.startswith(("NodeName=DEFAULT ", "NodeName=m1 "))]
        common = [line for line in lines if not line.startswith(("NodeName=", "PartitionName="))]
        return _changed(
            [*common, *node], [*own, "NodeName=m1 Port=17003", "PartitionName=gpu Nodes=m1 Default=YES"]
        )


def _changed(lines, changes):
    def subject(line):
        return line.split()[0] if line.startswith(("NodeName=", "PartitionName=")) else line.partition("=")[0]

    merged = {subject(line): line for line in lines}
    for line in changes:
        if "=" in (key := subject(line)):
            words = f"{merged.get(key, '')} {line}".split()
            # A word with no value takes the setting away.
            pairs = dict(word.split("=", 1) for word in words)
            line = " ".join(f"{name}={value}" for name, value in pairs.items() if value)
        merged[key] = line
    return [line for line in merged.values() if not line.endswith("=")]


def slurm(release):
    """`running`, for one of SLURM_RELEASES."""
    if release == "22.05":
        return running("slurm")
    if not (CACHE / f"slurm-{release}/.done").exists():
        pytest.skip(f"needs Slurm {release}, which .ci/install unpacks")
    return running("slurm", SLURM_PREFIX=str(CACHE / f"slurm-{release}"))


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
        yield SlurmLab(folder) if system == "slurm" else Lab(folder)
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
