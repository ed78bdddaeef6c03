import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.lab, pytest.mark.timeout(900)]


def campaign(*options):
    """What it printed, if it passed."""
    if not os.environ.get("GPUCE_TEST_LAB"):
        pytest.skip("needs --all or GPUCE_TEST_LAB=1, which lets the tests install and start slurm")
    command = [sys.executable, "-m", "benchmarks.slurm_campaign", *options]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_no_promise_is_broken_on_slurm():
    assert "no promise was broken" in campaign("--jobs", "200", "--kills", "30")


def test_no_promise_is_broken_by_packed_sweeps_whose_allocations_are_killed():
    printed = campaign("--pack", "3", "--jobs", "400", "--kills", "30", "--damages", "2")
    assert "no promise was broken" in printed
    for fault in "daemon", "scancel", "shepherd", "preemption", "time-out":
        assert re.search(f"'{fault}': [1-9]", printed), printed
