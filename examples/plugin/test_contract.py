"""Runs gpuce's contract suite against a task-spooler of the test's own."""

import pytest

from gpuce.testing.contract import TargetContract
from gpuce.testing.driver import Driver


class TestTaskSpooler(TargetContract):
    target = "tsp"
    resources = ()
    verbs = frozenset({"cancel"})

    @pytest.fixture
    def gpuce(self, tmp_path):
        driver = Driver(tmp_path, {"TS_SOCKET": str(tmp_path / "socket"), "TMPDIR": str(tmp_path)})
        driver.configure('[targets.tsp]\npoll_interval = "1s"\npatience = "5s"')
        driver.execute("tsp", "-S", 2)
        yield driver
        driver.close()
        driver.execute("tsp", "-K")
