"""What a packed sweep promises, on any scheduler that shares folders with its nodes."""

import time

from gpuce.testing.driver import eventually
from tests.support.jobs import lines, open_gate, starts

# Notes its start, and exits once its own gate or the common one is open.
GATED = "echo $$ $PPID >>started.$GPUCE_JOB_ID; until [ -e gate ] || [ -e gate.$GPUCE_JOB_ID ]; do sleep 0.1; done"


class PackingContract:
    target: str

    def allocations(self, gpuce):
        """The ids of the user's jobs that the scheduler has."""
        raise NotImplementedError

    def kill(self, gpuce, native_id):
        raise NotImplementedError

    def accounted_seconds(self, gpuce, native_id):
        """By the scheduler's own accounting, or None if that has no record yet."""
        raise NotImplementedError

    def packed(self, gpuce, count, most, *options, line=GATED):
        words = "--on", self.target, "--pack", most, "--param", f"n=1..{count}", *options
        return gpuce.sweep(*words, "--", "sh", "-c", line, "{n}")

    def running(self, gpuce, job):
        lines(gpuce, f"started.{job}")
        gpuce.reach(job, "running")
        # It may have started before the scheduler's command had answered.
        return eventually(lambda: (shown := gpuce.show(job))["native_id"] and shown, "its allocation's id")

    def charged(self, gpuce, jobs):
        """The report, once it has that many jobs and every allocation has left."""
        eventually(lambda: not self.allocations(gpuce), "the allocations to end")
        return eventually(
            lambda: (total := gpuce.json("usage")["total"])["jobs"] == jobs and total, "the charge"
        )

    def test_each_job_has_its_own_id_log_variables_and_receipt_in_a_few_allocations(self, gpuce, standin):
        standin.resize(4)
        gpuce.environ |= standin.environ
        line = 'echo "$0 $GPUCE_JOB_ID $OWN $GPUCE_GPU_UUIDS"; echo $0 >>ran; exit $(($0 == 7 ? 3 : 0))'
        jobs = self.packed(gpuce, 30, 2, "--env", "OWN=v{n}", line=line)
        gpuce("wait", *jobs, status=1)
        shown = gpuce.json("ls", "--all")
        assert sorted(map(int, lines(gpuce, "ran"))) == list(range(1, 31))
        assert [job["exit_code"] for job in shown] == [3 * (n == 7) for n in range(1, 31)]
        assert 1 <= len({job["native_id"] for job in shown}) <= 2
        assert all(len(job["gpus"]) == 1 and job["usage"]["gpu_seconds"] for job in shown)
        number, job, own, card = gpuce("logs", jobs[11]).stdout.split()
        assert (number, job, own) == ("12", str(jobs[11]), "v12") and card in standin.uuids
        eventually(lambda: not self.allocations(gpuce), "the allocations to end")

    def test_the_cards_are_checked_before_each_job(self, gpuce, standin):
        standin.resize(4)
        gpuce.environ |= standin.environ
        gpuce.configure(f'[targets.{self.target}]\npoll_interval = "1s"\ndevice_wait = "1s"\n')
        first, second = self.packed(gpuce, 2, 1)
        self.running(gpuce, first)
        for index in range(4):
            standin.set(index, mem_used=20000)
        open_gate(gpuce)
        assert gpuce.finish(second)["reason_code"] == "devices_busy" and not starts(gpuce, second)
        assert gpuce.show(first)["state"] == "succeeded"

    def test_an_allocation_is_charged_once_by_the_schedulers_figures_and_divided_among_its_jobs(self, gpuce):
        gpuce.configure(f'[targets.{self.target}]\npoll_interval = "1s"\nsetup = ["sleep 2"]\n')
        jobs = self.packed(gpuce, 3, 1, "--gpus", "2", line="sleep 1")
        gpuce("wait", *jobs)
        total, shown = self.charged(gpuce, 3), list(map(gpuce.show, jobs))
        (native_id,) = {job["native_id"] for job in shown}
        seconds = eventually(lambda: self.accounted_seconds(gpuce, native_id), "the scheduler's record")
        held, idle = 3600 * total["gpu_hours"], 3600 * total["idle_gpu_hours"]
        assert round(held) == 2 * seconds
        assert idle > 0 and abs(idle + sum(job["usage"]["gpu_seconds"] for job in shown) - held) < 0.01
        assert total["wasted_gpu_hours"] >= total["idle_gpu_hours"]
        assert total["mean_utilization"] is None and "IDLE" in gpuce("usage").stdout
        (only,) = gpuce.json("usage", "correct", "--on", self.target)["runs"]
        assert only["run"]["id"] == native_id

    def test_a_job_is_cancelled_held_and_changed_alone(self, gpuce):
        running, cancelled, held, changed, plain = self.packed(gpuce, 5, 1)
        native_id = self.running(gpuce, running)["native_id"]
        assert "waiting for its turn in 1 allocation" in eventually(
            lambda: "turn" in (reason := gpuce.show(plain)["reason"]) and reason
        )
        gpuce("cancel", cancelled)
        gpuce("hold", held)
        gpuce("update", changed, "--gpus", "2")
        assert "packed" in gpuce("suspend", running, status=None).stderr
        gpuce.reach(cancelled, "cancelled")
        gpuce("cancel", running)
        assert gpuce.reach(running, "cancelled")["signal"] == 15
        assert self.running(gpuce, plain)["native_id"] == native_id
        open_gate(gpuce)
        assert len(gpuce.reach(changed, "succeeded")["gpus"]) == 2
        assert gpuce.show(held)["state"] == "held"
        gpuce("release", held)
        gpuce.reach(held, "succeeded")
        assert [starts(gpuce, job) for job in (running, cancelled, held, changed, plain)] == [1, 0, 1, 1, 1]

    def test_each_job_has_its_own_time_limit_and_retries(self, gpuce):
        line = 'case $0.$GPUCE_ATTEMPT in 1.*) exec sleep 600 ;; 2.1) exit 4 ;; esac; echo "$GPUCE_ATTEMPT"'
        slow, flaky, plain = self.packed(gpuce, 3, 1, "--time", "4s", "--retries", "1", line=line)
        assert (gpuce.output(flaky), gpuce.output(plain)) == ("2\n", "1\n")
        ended = gpuce.finish(slow)
        assert (ended["reason_code"], ended["attempts"]) == ("timeout", 2)

    def test_a_killed_allocation_settles_only_its_job_and_is_replaced(self, gpuce):
        first, *rest = self.packed(gpuce, 4, 1)
        native_id = self.running(gpuce, first)["native_id"]
        self.kill(gpuce, native_id)
        ended = gpuce.finish(first)
        assert ended["state"] == "cancelled" and "its allocation has ended" in ended["reason"]
        open_gate(gpuce)
        gpuce("wait", *rest)
        assert native_id not in {gpuce.show(job)["native_id"] for job in rest}
        assert [starts(gpuce, job) for job in (first, *rest)] == [1] * 4

    def test_jobs_go_on_without_a_daemon_and_none_runs_twice(self, gpuce):
        jobs = self.packed(gpuce, 6, 2)
        self.running(gpuce, jobs[0])
        gpuce.kill_daemon()
        open_gate(gpuce)
        for job in jobs:
            lines(gpuce, f"started.{job}")
        gpuce("wait", *jobs)
        assert [starts(gpuce, job) for job in jobs] == [1] * 6
        self.charged(gpuce, 6)

    def test_an_allocation_takes_no_job_that_cannot_finish_in_it(self, gpuce):
        first, second = self.packed(gpuce, 2, 1, "--time", "9m", "--pack-time", "9m20s")
        lines(gpuce, f"started.{first}")
        time.sleep(21)
        open_gate(gpuce)
        gpuce("wait", first, second)
        assert gpuce.show(first)["native_id"] != gpuce.show(second)["native_id"]

    def test_allocations_that_cannot_start_fail_the_jobs_with_their_reason(self, gpuce):
        gpuce.configure(
            f'[targets.{self.target}]\npoll_interval = "1s"\npatience = "2s"\nsetup = ["false"]\n'
        )
        for ended in map(gpuce.finish, self.packed(gpuce, 3, 2)):
            assert ended["reason_code"] == "not_started" and "the setting setup failed" in ended["reason"]
