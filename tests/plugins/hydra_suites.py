"""Hydra's own suites for launchers. test_hydra_suites.py runs this file where Hydra is installed."""

import pytest
from hydra.core.plugins import Plugins
from hydra.test_utils import launcher_common_tests as suites

# Each test puts back the state that it found, which must already have the plug-ins' configs.
Plugins.instance()


@pytest.mark.parametrize(("launcher_name", "overrides"), [("gpuce", [])])
class TestLauncher(suites.LauncherTestSuite):
    pass


@pytest.mark.parametrize(
    ("launcher_name", "overrides"), [("gpuce", ["hydra/sweeper=basic", "hydra.sweeper.max_batch_size=2"])]
)
class TestBatches(suites.BatchedSweeperTestSuite):
    pass


@pytest.mark.parametrize(("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=gpuce"])])
class TestIntegration(suites.IntegrationTestSuite):
    pass
