"""`--pack` on the real Slurm."""

import os

import pytest

from gpuce.testing.driver import eventually
from tests.support import lab
from tests.support.jobs import lines, open_gate, starts
from tests.support.packing import PackingContract
from tests.support.terminal import lines_on_terminal
from tests.targets.owned import alice_of, site_on

pytestmark = pytest.mark.lab

SWEEP = "submit", "--on", "slurm", "--pack", "2", "--param", "n=1..3", "--name", "job{n}"


@pytest.fixture(scope="module")
def slurm():
    with lab.running("slurm") as running:
        yield running


@pytest.fixture
def gpuce(make_driver, slurm):
    driver = make_driver(prefix=slurm.user)
    driver.configure('[targets.slurm]\npoll_interval = "1s"\n')
    return driver


class TestSlurm(PackingContract):
    target = "slurm"

    def allocations(self, gpuce):
        return gpuce.execute("squeue", "--me", "--noheader", "--array", "--format=%i").stdout.split()

    def kill(self, gpuce, native_id):
        gpuce.execute("scancel", native_id)

    def accounted_seconds(self, gpuce, native_id):
        row = gpuce.execute("sacct", "-XnP", "--format=State,ElapsedRaw", "--jobs", native_id).stdout.strip()
        return int(row.partition("|")[2]) if row.startswith("COMPLETED") else None

    def test_an_allocation_is_four_hours_or_twice_the_job_within_the_partitions_limit(self, gpuce):
        def asked(*options):
            return gpuce(*SWEEP, "--dry-run", *options, "true").stdout

        assert "--time=04:00:00" in asked() and "--array=1-2\n" in asked()
        assert "--time=10:00:00" in asked("--time", "5h")
        assert "--time=1-00:00:00" in asked("--time", "20h")
        assert "does not fit in an allocation of 1d" in gpuce.refusal(*SWEEP, "--time", "1d", "true")
        assert "longer --pack-time" in gpuce.refusal(*SWEEP, "--time", "2h", "--pack-time", "1h", "true")
        assert "a lower --pack-time" in gpuce.refusal(*SWEEP, "--pack-time", "2d", "true")

    def test_a_request_that_slurm_refuses_leaves_no_job(self, gpuce):
        assert "Invalid feature" in gpuce.refusal(*SWEEP, "--constraint", "hopper", "true")
        assert gpuce.json("ls", "--all") == []

    def test_allocations_that_wait_are_given_up_with_their_jobs(self, gpuce):
        jobs = self.packed(gpuce, 3, 2, "--native=--hold")
        assert len(self.allocations(gpuce)) == 2
        eventually(lambda: "is held on slurm" in gpuce.show(jobs[2])["reason"], "the allocation's own reason")
        gpuce("cancel", *jobs)
        gpuce("wait", *jobs, status=1)
        gpuce("purge", *jobs)
        eventually(lambda: not self.allocations(gpuce), "the allocations to be cancelled")
        eventually(lambda: not list(gpuce.home.glob("submissions/*/*")), "its files to go")

    def test_a_job_with_no_limit_starts_only_in_the_first_half_and_ends_with_its_allocation(self, gpuce):
        line = "echo >>started.$GPUCE_JOB_ID; case $0 in 1) sleep 7 ;; 2) exec sleep 600 ;; esac"
        first, endless, last = self.packed(gpuce, 3, 1, "--pack-time", "12s", line=line)
        gpuce.output(last)
        ended = gpuce.show(endless)
        assert (
            ended["reason_code"] == "timeout" and "its allocation reached its time limit" in ended["reason"]
        )
        assert len({gpuce.show(job)["native_id"] for job in (first, endless, last)}) == 3

    def test_a_failed_node_costs_one_attempt_which_is_resumed(self, gpuce, slurm):
        first, second = self.packed(gpuce, 2, 1, "--resume-on", "node_failure,preempted")
        native_id = self.running(gpuce, first)["native_id"]
        node = gpuce.execute("squeue", "--noheader", "--format=%N", "--jobs", native_id).stdout.strip()
        slurm.admin("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
        try:
            eventually(lambda: gpuce.show(first)["attempts"] == 2, "its second attempt")
            open_gate(gpuce)
            gpuce("wait", first, second)
        finally:
            slurm.admin("scontrol", "update", f"NodeName={node}", "State=RESUME", check=False)
        assert (starts(gpuce, first), starts(gpuce, second)) == (2, 1)

    def test_a_running_jobs_limit_can_be_changed_within_its_allocation(self, gpuce):
        first, second = self.packed(gpuce, 2, 1, "--time", "30m", "--pack-time", "1h")
        self.running(gpuce, first)
        gpuce("update", first, "--time", "20s")
        assert gpuce.finish(first)["reason"] == "reached its time limit of 20s"
        self.running(gpuce, second)
        assert "has room for a --time" in gpuce("update", second, "--time", "59m50s", status=None).stderr

    def test_an_allocation_whose_limit_is_lowered_takes_no_job_that_no_longer_fits(self, gpuce, slurm):
        first, second = self.packed(gpuce, 2, 1, "--time", "30m", "--pack-time", "1h")
        native_id = self.running(gpuce, first)["native_id"]
        slurm.admin("scontrol", "update", f"JobId={native_id}", "TimeLimit=20")
        eventually(
            lambda: any("0.1.limit" in names for _, _, names in os.walk(gpuce.home)), "word of the limit"
        )
        open_gate(gpuce)
        gpuce("wait", first, second)
        assert gpuce.show(second)["native_id"] != native_id

    def test_a_store_that_is_lost_runs_nothing_twice_and_charges_the_allocation(self, gpuce):
        jobs = self.packed(gpuce, 3, 1)
        self.running(gpuce, jobs[0])
        gpuce.kill_daemon()
        for path in gpuce.home.glob("hosts/*/store.db*"):
            path.unlink()
        self.running(gpuce, jobs[0])
        open_gate(gpuce)
        eventually(
            lambda: gpuce("release", *jobs, status=None) and gpuce.show(jobs[2])["state"] == "succeeded"
        )
        gpuce("wait", *jobs)
        assert [starts(gpuce, job) for job in jobs] == [1] * 3
        self.charged(gpuce, 3)

    def test_a_sites_limit_counts_allocations_and_not_their_jobs(self, folder, slurm):
        with site_on(folder, slurm, "slurm", "[limits]\ngpus = 2\n") as site:
            alice = alice_of(site, slurm)
            jobs = self.packed(alice, 6, 4)
            for job in jobs[:2]:
                lines(alice, f"started.{job}")
            assert len(self.allocations(alice)) == 2
            open_gate(alice)
            alice("wait", *jobs)
            self.charged(alice, 6)

    def test_packing_is_suggested_once_a_sweeps_jobs_prove_short(self, gpuce):
        sweep = "submit", "--wait", "--on", "slurm", "--gpus", "0", "--param", "n=1..20", "--name", "job{n}"
        assert "with --pack N" in gpuce(*sweep, "true").stderr
        assert any("--pack" in line for line in lines_on_terminal(gpuce, "ls", "sweep:1"))
        assert "--pack" not in gpuce(*sweep, "--pack", "2", "true").stderr
