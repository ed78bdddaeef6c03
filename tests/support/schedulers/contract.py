"""gpuce at a site with a stand-in scheduler, whose node has two stand-in K80s."""

import pytest

from gpuce.testing.contract import SchedulerContract
from gpuce.testing.driver import eventually

SETTINGS = '[targets.{}]\npoll_interval = "0.4s"\ngpu_memory = {{ k80 = "12G" }}\n'


class StandinContract(SchedulerContract):
    """A subclass names its `Cluster` class. Tests may look into the cluster, or change it."""

    kind: type
    model, gpu_mem = "k80", "10G"

    @pytest.fixture
    def cluster(self, folder):
        return self.kind(folder / "cluster")

    @pytest.fixture
    def gpuce(self, make_driver, standin, cluster):
        standin.resize(2)
        for index in range(2):
            standin.set(index, name="Tesla K80", mem_total=11441)
        driver = make_driver(standin.environ | cluster.install())
        self.configure(driver)
        yield driver
        driver.close()
        eventually(lambda: not cluster.busy(), "the scheduler's jobs to end")

    def configure(self, gpuce, more=""):
        gpuce.configure(SETTINGS.format(self.target) + more)

    def request(self, cluster):
        """The options that the latest job came with."""
        with cluster.opened():
            return cluster.jobs[-1].request

    def test_an_array_accepted_without_an_answer_is_found(self, gpuce):
        script = 'real "$@" >>"$here/replies"; echo "Socket timed out" >&2; exit 1'
        environ = self.wrap(gpuce, self.submit_command, script)
        jobs = gpuce.sweep("--on", self.target, "--param", "n=1..2", "--", "sleep", "{n}", env=environ)
        assert [gpuce.finish(job)["state"] for job in jobs] == ["succeeded"] * 2
        assert len((gpuce.folder / "replies").read_text().splitlines()) == 1

    def test_several_nodes_and_a_job_that_has_left_the_listing(self, gpuce, cluster):
        with cluster.opened():
            cluster.site["nodes"]["node02"] = cluster.site["nodes"]["node01"]
            cluster.site["history"] = False
        assert "3 nodes" in self.refusal(gpuce, "--nodes", 3)
        known = self.start(gpuce, "--gpus", 0)
        job = self.submit(gpuce, "--nodes", 2, "--gpus", 2, "--cpus", 2, "--", "sh", "-c", "exit 4")
        assert gpuce.finish(job)["exit_code"] == 4
        with cluster.opened():
            assert (cluster.jobs[-1].held, cluster.jobs[-1].cpus) == ({"node01": [0, 1], "node02": [0, 1]}, 2)
        shown = gpuce.show(known)
        assert (shown["state"], shown["stale"]) == ("running", False)
