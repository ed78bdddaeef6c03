"""What a test needs of the machine. Each skips with its reason; in CI, a skip is a failure."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpuce.targets.local.preflight import diagnose_confinement

PUBLIC = Path(__file__).parents[3] / "shared/public"


def root():
    if os.geteuid() != 0:
        pytest.skip("needs root")


def programs(*names):
    for name in names:
        if shutil.which(name) is None:
            pytest.skip(f"needs the program {name}")


def public(path):
    """Other people's data files, which are not part of the project."""
    if not (PUBLIC / path).exists():
        pytest.skip(f"needs the public data file {path}")
    return PUBLIC / path


def as_user(uid):
    """A `Driver` prefix that becomes this user, who needs no passwd entry."""
    root()
    programs("setpriv")
    if not _others_can_run_gpuce():
        pytest.skip("needs a checkout and a Python that other users can read")
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]


@functools.cache
def _others_can_run_gpuce():
    command = [
        "setpriv",
        "--reuid=4242",
        "--regid=4242",
        "--clear-groups",
        "env",  # setpriv itself still has root's power to read anything.
        sys.executable,
        "-m",
        "gpuce",
        "--version",
    ]
    return subprocess.run(command, capture_output=True, cwd="/").returncode == 0


def cgroups():
    """Ones that root can make, with every controller that a job gets."""
    as_user(1)
    if (finding := diagnose_confinement()).status != "ok":
        pytest.skip(f"needs cgroups: {finding.detail}")


def cpus(count):
    if os.cpu_count() < count:
        pytest.skip(f"needs {count} CPUs")
