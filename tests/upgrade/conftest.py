"""These tests run the real 0.1.1 beside this checkout. They take it from git's history."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import open_folder

RELEASE = "3734bc8"
# CI tests a copy of the checkout, and names the checkout itself here.
HISTORY = os.environ.get("GPUCE_TEST_HISTORY") or Path(__file__).parents[2]


@pytest.fixture(scope="session")
def released():
    """The command of 0.1.1, for a driver's `program`."""
    archive = subprocess.run(["git", "-C", HISTORY, "archive", RELEASE, "src"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs git, and the commit {RELEASE} in the checkout's history")
    with open_folder() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        program = ["env", f"PYTHONPATH={folder}/src", sys.executable, "-m", "gpuce"]
        assert subprocess.check_output([*program, "--version"], text=True) == "gpuce 0.1.1\n"
        yield program
