"""The short form of benchmarks/campaign.py."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs

CAMPAIGN = Path(__file__).parents[1] / "benchmarks/campaign.py"


def campaign(*words):
    needs.programs("gcc", "flock")
    needs.as_user(54321)
    return subprocess.run([sys.executable, CAMPAIGN, *map(str, words)], capture_output=True, text=True)


@pytest.mark.slow
def test_two_users_sweeps_keep_every_promise_while_processes_are_killed():
    result = campaign("--jobs", 200, "--kills", 25)
    assert result.returncode == 0, result.stdout + result.stderr
    jobs, kills, mishaps, *_ = result.stdout.splitlines()
    assert jobs.startswith("200 jobs") and not kills.startswith("0 kills")
    assert "logs lost with a page" in mishaps


def test_every_sabotage_still_fits_the_source():
    for path, sound, _ in runpy.run_path(str(CAMPAIGN))["SABOTAGE"].values():
        assert sound in (CAMPAIGN.parents[1] / "src/gpuce" / path).read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("guarantee", "complaint"), [("busy", "was not idle"), ("status", "is reported as")])
def test_the_campaign_fails_when_a_guarantee_is_broken(guarantee, complaint):
    result = campaign("--jobs", 20, "--kills", 0, "--sabotage", guarantee)
    assert result.returncode == 1 and complaint in result.stdout, result.stdout + result.stderr
