"""`--pack` on the real Grid Engine."""

import re

import pytest

from tests.support import lab
from tests.support.packing import PackingContract

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def cell():
    with lab.running("gridengine") as running:
        yield running


@pytest.fixture
def gpuce(make_driver, cell):
    driver = make_driver(prefix=cell.user)
    driver.configure('[targets.gridengine]\npoll_interval = "1s"\n')
    return driver


class TestGridEngine(PackingContract):
    target = "gridengine"

    def allocations(self, gpuce):
        return gpuce.execute("qstat").stdout.splitlines()[2:]

    def kill(self, gpuce, native_id):
        gpuce.execute("qdel", native_id)

    def accounted_seconds(self, gpuce, native_id):
        found = re.search(
            r"^ru_wallclock +(\d+)", gpuce.execute("qacct", "-j", native_id, status=None).stdout, re.M
        )
        return found and int(found[1])

    def test_an_allocation_keeps_within_its_queues_limit(self, gpuce, cell):
        (queue,) = cell.admin("qconf", "-sql").split()
        cell.admin("qconf", "-mattr", "queue", "h_rt", "1:00:00", queue)
        try:
            words = "--on", "gridengine", "--pack", "2", "--param", "n=1..3", "--dry-run", "echo", "{n}"
            assert "h_rt=01:00:00" in gpuce("submit", *words).stdout
        finally:
            cell.admin("qconf", "-mattr", "queue", "h_rt", "INFINITY", queue)
