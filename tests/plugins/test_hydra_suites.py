"""The suites that Hydra ships for launchers."""

import shutil
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "count"), [("TestLauncher", 9), ("TestBatches", 1), ("TestIntegration", 11)]
)
def test_hydras_own_suite_passes(gpuce, suite, count):
    shutil.copy(Path(__file__).with_name("hydra_suites.py"), gpuce.folder)
    command = "python", "-m", "pytest", "-q", "-p", "hydra.extra.pytest_plugin", "--basetemp", "scratch"
    said = gpuce.execute(*command, f"hydra_suites.py::{suite}", env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert said.stdout.splitlines()[-1].startswith(f"{count} passed"), said.stdout
    assert {job["state"] for job in gpuce.json("ls", "--all")} == {"succeeded"}
