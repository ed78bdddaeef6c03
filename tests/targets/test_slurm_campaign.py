import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.lab


@pytest.mark.timeout(900)
def test_no_promise_is_broken_on_slurm():
    if not os.environ.get("GPUCE_TEST_LAB"):
        pytest.skip("needs --all or GPUCE_TEST_LAB=1, which lets the tests install and start slurm")
    command = [sys.executable, "-m", "benchmarks.slurm_campaign", "--jobs", "200", "--kills", "30"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0 and "no promise was broken" in result.stdout, result.stdout + result.stderr
