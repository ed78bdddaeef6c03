import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import lab, needs

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"


@pytest.fixture
def site_packages(folder):
    """A folder with the example plug-in installed in it."""
    install = [
        "pip",
        "install",
        "--quiet",
        "--no-build-isolation",
        "--no-index",
        "--target",
        folder / "site",
        EXAMPLE,
    ]
    subprocess.run([sys.executable, "-m", *install], check=True)
    return folder / "site"


@pytest.mark.timeout(900)
def test_the_example_passes_the_contract_as_its_author_would_run_it(site_packages, folder):
    """The node's `python3` is 3.9 here, so this is also the contract for the shepherd on its oldest Python."""
    needs.programs("tsp")
    path = f"{lab.oldest_python().parent}:{os.environ['PATH']}"
    command = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, "-p", "no:cacheprovider"]
    result = subprocess.run(
        [*command, "--basetemp", folder / "t", EXAMPLE / "test_contract.py"],
        env={**os.environ, "PYTHONPATH": str(site_packages), "PATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-5000:]


def test_doctor_says_which_loaded_and_why_others_did_not(make_driver, site_packages):
    broken = site_packages / "broken-1.dist-info"
    broken.mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text(
        "[gpuce.schedulers]\nabsent = no_such_module:X\nhalf = gpuce.targets.batch:Scheduler\nslurm = x:Y\n"
    )
    gpuce = make_driver({"PYTHONPATH": str(site_packages)})
    said = [
        (one["status"], one["detail"]) for one in gpuce.json("doctor", status=1) if one["check"] == "plug-in"
    ]
    assert ("ok", "tsp, from gpuce_tsp:TaskSpooler") in said
    faults = " ".join(detail for status, detail in said if status == "fault")
    assert "no_such_module" in faults and "it lacks control" in faults and "of its own" in faults
    assert "did not load" in gpuce.refusal("submit", "--on", "absent", "--", "true")
    assert "did you mean tsp" in gpuce.refusal("submit", "--on", "tps", "--", "true")
