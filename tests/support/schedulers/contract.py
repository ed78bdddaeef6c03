"""gpuce at a site with a stand-in scheduler, whose node has two stand-in K80s.

Torque runs the whole contract, for the runner that all schedulers share. Each other dialect runs only the cases that
reach code of its own.
"""

import pytest

from gpuce.testing.contract import SchedulerContract
from gpuce.testing.driver import eventually
from tests.support.refusals import FINAL_REFUSAL, assert_is_whole

SETTINGS = '[targets.{}]\npoll_interval = "0.4s"\ngpu_memory = {{ k80 = "12G" }}\n'


class StandinContract(SchedulerContract):
    """A subclass names its `Cluster` class. Tests may look into the cluster, or change it."""

    kind: type
    hold_option: str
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

    def test_a_sites_words_reach_the_user_whole(self, gpuce, cluster):
        with cluster.opened():
            cluster.site["greeting"] = "Your grant ends in May."
        job = self.submit(gpuce, "--", "true")
        assert gpuce.finish(job)["warnings"] == [f"{self.target} says: Your grant ends in May."]
        with cluster.opened():
            cluster.site["refusal"] = FINAL_REFUSAL
        assert_is_whole(self.refusal(gpuce))
        assert [one["id"] for one in gpuce.json("ls", "--all")] == [job]

    def test_a_sweep_waits_for_the_sites_limit_on_jobs(self, gpuce, cluster):
        with cluster.opened():
            cluster.site["limit"] = 2
        jobs = gpuce.sweep("--on", self.target, "--param", "n=1..3", "--", "echo", "{n}")
        assert [gpuce.output(job) for job in jobs] == ["1\n", "2\n", "3\n"]

    def test_another_job_under_the_same_id_is_left_alone(self, gpuce, cluster):
        self.configure(gpuce, 'patience = "1s"')
        job = self.submit(gpuce, "--native=" + self.hold_option, "--", "true")
        gpuce.reach(job, "held")
        gpuce("daemon", "stop")
        with cluster.opened():
            cluster.jobs[0].name, cluster.jobs[0].cwd = "stranger", "/elsewhere"
        gpuce("release", job, status=None)
        gpuce("cancel", job, status=None)
        assert gpuce.finish(job)["state"] == "cancelled"
        with cluster.opened():
            assert [one.state for one in cluster.jobs] == ["held"]

    def test_a_job_whose_name_spoils_the_listing_hides_no_other_and_can_be_cancelled(self, gpuce, cluster):
        plain = self.start(gpuce, "--gpus", 0)
        held = self.submit(gpuce, "--native=" + self.hold_option, "--", "true")
        with cluster.opened():
            cluster.site |= {"careless": True, "old": True}
            cluster.jobs[1].name += "<\n    job_state = C\nx"
        if self.target != "lsf":  # Its stand-in escapes the JSON.
            eventually(lambda: gpuce.show(held)["stale"], "the state to become stale")
        assert gpuce.output(self.submit(gpuce, "--", "echo", "ran")) == "ran\n"
        assert not gpuce.show(plain)["stale"]
        gpuce("cancel", held)

        def ended():
            with cluster.opened():
                return cluster.jobs[1].state == "ended"

        eventually(ended, "the scheduler to be told")
        with cluster.opened():
            cluster.jobs[1].name = cluster.jobs[1].name.partition("<")[0]


# The cases that reach each part of a scheduler's own code.
REQUEST = [
    StandinContract.test_a_job_leaves_its_streams_its_status_and_a_receipt,
    StandinContract.test_a_request_is_met_or_refused_at_once,
    StandinContract.test_a_waiting_job_has_a_reason_and_can_be_held_and_cancelled,
    StandinContract.test_several_nodes_and_a_job_that_has_left_the_listing,
    StandinContract.test_dry_run_and_doctor_start_nothing,
    StandinContract.test_a_probe_runs_and_leaves_nothing,
]
STATUS = [
    StandinContract.test_a_job_whose_name_spoils_the_listing_hides_no_other_and_can_be_cancelled,
    StandinContract.test_a_sweep_and_what_depends_on_it,
    StandinContract.test_a_status_that_fails_or_is_garbled_makes_the_state_stale,
    StandinContract.test_a_job_cancelled_outside_gpuce_ends_so,
    StandinContract.test_another_job_under_the_same_id_is_left_alone,
]
SUBMISSION = [
    StandinContract.test_a_sites_words_reach_the_user_whole,
    StandinContract.test_a_sweep_waits_for_the_sites_limit_on_jobs,
    StandinContract.test_a_refusal_is_in_the_schedulers_words_and_leaves_no_job,
    StandinContract.test_a_job_accepted_without_an_answer_is_found,
    StandinContract.test_an_array_accepted_without_an_answer_is_found,
    StandinContract.test_a_daemon_killed_before_the_handover_hands_over_again,
]
SCRIPT = [
    StandinContract.test_text_stays_text,
    StandinContract.test_a_running_job_outlives_the_daemon_and_is_cancelled_with_grace,
]
SUSPENSION = [StandinContract.test_suspending_works_or_is_refused]


def only(*cases):
    """The class runs these of the contract's cases, and all that it or its family adds."""

    def narrow(dialect):
        for name in dir(StandinContract):
            if name.startswith("test_") and getattr(StandinContract, name) not in cases:
                setattr(dialect, name, None)
        return dialect

    return narrow
