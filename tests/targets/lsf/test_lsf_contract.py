"""The contract, against stand-in commands."""

from tests.support.marks import slow_but
from tests.support.schedulers import lsf
from tests.support.schedulers.contract import (
    REQUEST,
    SCRIPT,
    STATUS,
    SUBMISSION,
    SUSPENSION,
    StandinContract,
    only,
)


class LSFContract(StandinContract):
    verbs = frozenset({"cancel", "hold", "release", "suspend", "resume"})
    submit_command, status_command = ("bsub", "*"), ("bjobs", "*")
    refused = ["--queue", "nosuch"], "No such queue"
    hold_option = "-H"

    def cancel_outside(self, gpuce, native_id):
        gpuce.execute("bkill", native_id)

    def test_a_constraint_adds_to_the_request_and_lsf_gets_no_secret(self, gpuce, cluster):
        words = "--gpus", 2, "--constraint", "k80", "--", "printenv", "TOKEN"
        assert gpuce.output(self.submit(gpuce, *words, env={"TOKEN": "s3cret"})) == "s3cret\n"
        with cluster.opened():
            (job,) = cluster.jobs
            assert (job.gpus, job.features) == (2, ["k80"]) and "TOKEN" not in job.environ

    def test_the_history_says_why_a_job_that_left_the_listing_ended(self, gpuce, cluster):
        job = self.start(gpuce)
        with cluster.opened():
            cluster.site["history"] = False
            cluster.end(cluster.jobs[0], "preempted")
        assert gpuce.finish(job)["reason_code"] == "preempted"

    def test_xeon_phi_cards_are_counted(self, gpuce, cluster):
        assert "Xeon Phi" in self.refusal(gpuce, "--mics", 1)
        with cluster.opened():
            cluster.site["nodes"]["node01"]["mics"] = 2
        self.submit(gpuce, "--mics", 2, "--native=-H", "--", "true")
        assert "rusage[nmics=2" in self.request(cluster)["-R"][0]


@slow_but("test_a_job_leaves_its_streams_its_status_and_a_receipt")
@only(*REQUEST, *STATUS, *SUBMISSION, *SCRIPT, *SUSPENSION)
class TestLSF(LSFContract):
    target, kind = "lsf", lsf.LSF

    def test_a_card_of_the_size_that_it_is_sold_as_will_do(self, gpuce):
        assert gpuce.output(self.submit(gpuce, "--gpu-mem", "11.9G", "--", "echo", "ran")) == "ran\n"


@slow_but("test_a_job_leaves_its_streams_its_status_and_a_receipt")
@only(*REQUEST, *STATUS, *SUSPENSION)
class TestLegacyLSF(LSFContract):
    target, kind = "lsf-legacy", lsf.LegacyLSF

    def test_a_mode_that_no_host_has_is_refused(self, gpuce):
        assert "ngpus_shared" in self.refusal(gpuce, "--gpu-mode", "default")
