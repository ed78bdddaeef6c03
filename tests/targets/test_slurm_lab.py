"""Against the real Slurm: two nodes, each with two K20s and two A100s."""

import json
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from gpuce.testing.contract import SchedulerContract
from gpuce.testing.driver import eventually
from tests.support import lab
from tests.support.jobs import lines
from tests.targets.damaged import assert_jobs_are_found_after_a_repair
from tests.targets.owned import assert_a_job_is_its_owners

pytestmark = pytest.mark.lab

SETTINGS = '[targets.slurm]\npoll_interval = "1s"\ngpu_memory = { a100 = "40G", k20m = "5G" }\n'


@pytest.fixture(scope="module")
def slurm():
    with lab.running("slurm") as running:
        yield running


@pytest.fixture
def gpuce(make_driver, slurm):
    driver = make_driver(prefix=slurm.user)
    driver.configure(SETTINGS)
    return driver


class TestSlurm(SchedulerContract):
    target = "slurm"
    model, gpu_mem = "a100", "30G"
    submit_command, status_command = ("sbatch", "*"), ("squeue", "*--array*")
    refused = ["--constraint", "hopper"], "Invalid feature specification"

    def cancel_outside(self, gpuce, native_id):
        gpuce.execute("scancel", native_id)

    def test_a_sweep_is_one_array_and_all_share_one_status_call(self, gpuce):
        gpuce.configure('[targets.slurm]\npoll_interval = "2s"\n')
        gpuce.environ |= self.wrap(gpuce, self.status_command, 'date +%s.%N >>"$here/calls"; real "$@"')
        jobs = gpuce.sweep("--on", "slurm", "--native=--hold", "--param", "n=1..2000", "--", "echo", "{n}")
        waiters = [gpuce.start("wait", job) for job in jobs[:10]]
        gpuce.reach(jobs[-1], "held")
        arrays = {job["native_id"].partition("_")[0] for job in gpuce.json("ls", "--all")}
        assert len(arrays) == 2  # Slurm's MaxArraySize is 1001.
        calls = gpuce.folder / "calls"
        eventually(lambda: len(calls.read_text().split()) >= 4)
        times = [float(line) for line in calls.read_text().split()]
        assert min(later - earlier for earlier, later in pairwise(times)) >= 2
        gpuce("cancel", "--all")
        for waiter in waiters:
            waiter.communicate()
            assert waiter.returncode == 1

    def test_jobs_beyond_a_submit_limit_wait_in_gpuce(self, gpuce):
        gpuce.configure('[targets.slurm]\npoll_interval = "0.5s"\n')
        script = """
            tasks=$(sed -n 's/.*--array=1-//p' script)
            [ $(($(squeue -hr | wc -l) + ${tasks:-1})) -le $(cat "$here/limit") ] && { real "$@"; exit; }
            echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1
        """
        gpuce.environ |= self.wrap(gpuce, self.submit_command, script)
        gpuce.write("limit", "0")
        assert "QOSMaxSubmitJob" in self.refusal(gpuce, "--param", "n=1..3", "--env", "N={n}")
        assert gpuce.json("ls", "--all") == []
        gpuce.write("limit", "3")
        gated = "sh", "-c", "until [ -e go ]; do sleep 0.1; done; echo {n}"
        jobs = gpuce.sweep("--on", "slurm", "--param", "n=1..5", "--", *gated)
        jobs.append(self.submit(gpuce, "--", "echo", 6))
        eventually(lambda: "no more jobs for now: sbatch: error: QOS" in str(gpuce.show(jobs[4])["reason"]))
        gpuce.write("go", "")
        assert [gpuce.output(job) for job in jobs] == [f"{n}\n" for n in range(1, 7)]
        assert {job["attempts"] for job in gpuce.json("ls", "--all")} == {1}

    def test_a_hanging_command_delays_no_other_target(self, gpuce, standin):
        gpuce.environ |= standin.environ
        script = 'touch "$here/hanging"; while [ ! -e "$here/mended" ]; do sleep 0.2; done; real "$@"'
        gpuce.environ |= self.wrap(gpuce, self.status_command, script)
        job = self.submit(gpuce, "--gpus", 0, "--", "true")
        eventually((gpuce.folder / "hanging").exists)
        assert gpuce("run", "--", "echo", "local").stdout == "local\n"
        assert gpuce.show(job)["ended_at"] is None
        gpuce.write("mended", "")
        assert gpuce.output(job) == ""

    @pytest.mark.parametrize(("state", "code"), [("OUT_OF_MEMORY", "oom"), ("PREEMPTED", "preempted")])
    def test_slurms_verdict_outweighs_a_zero_exit(self, gpuce, state, code):
        environ = self.wrap(gpuce, self.status_command, f'real "$@" | sed s/COMPLETED/{state}/')
        shown = gpuce.finish(self.submit(gpuce, "--", "true", env=environ))
        assert (shown["state"], shown["reason_code"], shown["exit_code"]) == ("failed", code, 0)


def test_the_job_has_slurms_variables_the_sites_set_up_and_a_warning(gpuce):
    gpuce.configure(SETTINGS + 'setup = ["export SITE=ready PATH=/opt/site:$PATH"]')
    outer = {
        "SLURM_JOB_ID": "999999",
        "SLURM_MEM_PER_NODE": "77",
        "SQUEUE_STATES": "CD",
        "SBATCH_GRES": "gpu:1",
    }
    gpuce.environ |= outer | {"CUDA_VISIBLE_DEVICES": "7", "PATH": "/venv/bin:/usr/bin:/bin"}
    program = "import json, os; print(json.dumps(dict(os.environ)))"
    job = gpuce.submit("--on", "slurm", "--gpus", 2, "--gpu-mem", "30G", "--", sys.executable, "-c", program)
    seen, shown = json.loads(gpuce.output(job)), gpuce.show(job)
    assert seen["SLURM_JOB_ID"] == shown["native_id"] and "SLURM_MEM_PER_NODE" not in seen
    assert seen["CUDA_VISIBLE_DEVICES"] == "2,3" and seen["SLURM_CONF"].endswith("slurm.conf")
    assert seen["SLURM_SUBMIT_DIR"] == str(gpuce.folder)
    assert seen["SITE"] == "ready" and seen["PATH"].startswith("/venv/bin:") and "/opt/site" in seen["PATH"]
    assert "no GPU driver" in shown["warnings"][0]


def test_the_shepherd_keeps_to_the_assigned_cards_and_a_gpuce_inside_shares_them_out(gpuce, standin):
    standin.resize(4)
    inner = f"{sys.executable} -m gpuce"
    script = f"""
        {inner} submit --gpus 3 -- true; echo "three: $?"
        {inner} run --gpus 2 -- printenv CUDA_VISIBLE_DEVICES
        {inner} daemon stop >/dev/null
    """
    words = "--on", "slurm", "--gpus", 2, "--gpu-model", "A100", "--", "sh", "-c", script
    job = gpuce.submit(*words, env=standin.environ)
    assert gpuce.output(job) == "three: 2\n2,3\n"
    assert [gpu["uuid"] for gpu in gpuce.show(job)["gpus"]] == standin.uuids[2:]


def test_a_job_lasts_as_long_as_the_queue_inside_it_and_ends_it(gpuce, standin):
    standin.resize(4)
    script = "echo up; until [ -e gate{n} ]; do sleep 0.1; done"
    inner = *gpuce.program, "submit", "--param", "n=1..3", "--", "sh", "-c", script
    outer = gpuce.submit("--on", "slurm", "--", *inner, env=standin.environ)
    first, second, third = range(outer + 1, outer + 4)
    gpuce.write("gate1", "")
    eventually(lambda: gpuce("logs", second, status=None).stdout == "up\n", "the second job's start")
    assert gpuce.show(outer)["state"] == "running"
    gpuce("cancel", outer)
    ended = gpuce.json("wait", first, second, third, status=1)
    assert [job["state"] for job in ended] == ["succeeded", "cancelled", "cancelled"]
    assert gpuce("logs", third).stdout == ""


def test_an_assigned_card_that_an_outsider_uses_is_not_used(gpuce, standin):
    gpuce.configure(SETTINGS + 'device_wait = "1s"')
    standin.resize(4)
    standin.occupy(3)
    words = "--on", "slurm", "--gpus", 2, "--gpu-model", "a100", "--", "echo", "ran"
    job = gpuce.submit(*words, env=standin.environ)
    shown = gpuce.finish(job)
    assert shown["reason_code"] == "devices_busy" and "GPU 3 is busy" in shown["reason"]
    assert gpuce("logs", job).stdout == ""


def test_several_nodes_and_what_would_wait_for_ever(gpuce):
    job = gpuce.submit(
        "--on",
        "slurm",
        "--nodes",
        2,
        "--",
        "srun",
        "sh",
        "-c",
        "echo $SLURMD_NODENAME $MINE",
        env={"MINE": "x"},
    )
    assert sorted(gpuce.output(job).splitlines()) == ["n1 x", "n2 x"]
    assert "3 nodes" in gpuce.refusal("submit", "--on", "slurm", "--nodes", 3, "--", "true")
    assert "at most 1d" in gpuce.refusal("submit", "--on", "slurm", "--time", "5d", "--", "true")
    assert "did you mean gpu" in gpuce.refusal("submit", "--on", "slurm", "--partition", "gpus", "--", "true")


@pytest.mark.parametrize("outright", [False, True])
def test_what_an_administrator_does_is_followed(gpuce, slurm, outright):
    job = gpuce.submit("--on", "slurm", "--", "sh", "-c", "echo up; sleep 900")
    native_id = gpuce.reach(job, "running")["native_id"]
    eventually(lambda: gpuce("logs", job).stdout)
    slurm.admin("scontrol", "suspend", native_id)
    gpuce.reach(job, "suspended")
    slurm.admin("scontrol", "resume", native_id)
    gpuce.reach(job, "running")
    slurm.admin("scontrol", "update", f"JobId={native_id}", "Requeue=1")
    if outright:
        # Slurm then has to kill the shepherd, which leaves no receipt.
        slurm.admin("scontrol", "suspend", native_id)
        gpuce.reach(job, "suspended")
    slurm.admin("scontrol", "requeue", native_id)
    assert gpuce.finish(job)["reason_code"] == "preempted"
    assert gpuce("logs", job).stdout == "up\n"
    eventually(lambda: slurm.admin("squeue", "--noheader") == "", "the requeued job to be removed")


def test_a_node_without_python_is_named_and_an_old_one_will_do(gpuce):
    gpuce.configure(SETTINGS + 'python = "python2.5"')
    shown = gpuce.finish(gpuce.submit("--on", "slurm", "--", "true"))
    assert shown["reason_code"] == "not_started" and "python2.5" in shown["reason"]
    gpuce.configure(SETTINGS + f'python = "{lab.oldest_python()}"')
    assert gpuce.output(gpuce.submit("--on", "slurm", "--", "echo", "3.9")) == "3.9\n"


def test_jobs_are_found_after_a_repair(gpuce):
    assert_jobs_are_found_after_a_repair(gpuce, "slurm")


def test_under_the_system_daemon(folder, slurm):
    assert_a_job_is_its_owners(folder, slurm, "slurm")


def test_another_host_lists_follows_and_cancels_batch_jobs(gpuce, slurm, make_driver):
    renamed = "unshare", "--uts", "sh", "-c", 'hostname login2; exec "$@"', "sh"
    other = make_driver(prefix=[*slurm.root, *renamed, *lab.AS_ALICE])
    other.environ, other.home = dict(gpuce.environ), gpuce.home
    script = "echo up; until [ -e gate{n} ]; do sleep 0.1; done; exit 3"
    cancelled, ending, orphan = gpuce.sweep("--on", "slurm", "--param", "n=1..3", "--", "sh", "-c", script)
    local = gpuce.submit("--gpus", 0, "--", "true")
    for job in cancelled, ending, orphan:
        eventually(
            lambda job=job: other("logs", job).stdout == "up\n" and other.show(job)["state"] == "running"
        )
    own = other.submit("--gpus", 0, "--", "true")
    assert [job["id"] for job in other.json("ls")] == [cancelled, ending, orphan, local, own]
    assert other.show(local)["host"] == "head"
    other("cancel", "--all")
    other("cancel", cancelled)
    assert other.finish(cancelled)["state"] == gpuce.finish(cancelled)["state"] == "cancelled"

    dependant = gpuce.submit("--on", "slurm", "--after-any", ending, "--", "echo", "ran")
    gpuce("daemon", "stop")
    gpuce.write("gate2", "")
    assert other.finish(ending)["exit_code"] == 3 and other.show(orphan)["host"] is None
    assert other.output(dependant) == "ran\n"
    other("cancel", orphan)
    assert other.finish(orphan)["state"] == gpuce.finish(orphan)["state"] == "cancelled"


def test_on_a_node_with_the_oldest_python_a_trainer_saves_and_work_left_running_fails(gpuce):
    gpuce.configure(SETTINGS + f'python = "{lab.oldest_python()}"')
    shutil.copy(Path(__file__).parents[1] / "support/trainer.py", gpuce.folder)
    script = f"{sys.executable} trainer.py SIGTERM; echo next >> course"
    trainer = gpuce.submit("--on", "slurm", "--grace", "1h", "--", "bash", "-c", script)
    careless = gpuce.submit("--on", "slurm", "--", "sh", "-c", "sleep 900 &")
    lines(gpuce, "course")
    gpuce("cancel", trainer)
    gpuce.reach(trainer, "cancelled")
    assert lines(gpuce, "course") == ["up", "saved on SIGTERM"]
    assert gpuce.finish(careless)["reason_code"] == "left_running"


def test_why_has_the_expected_start_and_gpus_knows_the_queues_own_jobs(gpuce):
    whole = "--on", "slurm", "--gpus", 4, "--time", "2h", "--native=--nodelist=n1"
    running = gpuce.submit("--name", "mine", *whole, "--", "sleep", 900)
    held = eventually(lambda: [card for card in gpuce.json("gpus", "--on", "slurm") if card["jobs"]])
    seen = [(card["node"], card["reason"], card["queues"]) for card in held]
    assert seen == [("n1", f"job {running} (mine)", ["gpu"])] * 4
    waiting = gpuce.submit(*whole, "--", "true")
    asking = "squeue", "--start", "-h", "-o", "%S", "-j", gpuce.show(waiting)["native_id"]

    def as_slurm_plans():
        planned, said = gpuce.execute(*asking).stdout[:16].replace("T", " "), gpuce("why", waiting).stdout
        return "slurm expects to start it in " in said and f", at {planned}" in said

    eventually(as_slurm_plans, "the start that squeue gives")


def test_a_job_that_lacked_gpu_memory_is_advised_a_model_that_slurm_has(gpuce):
    script = (
        'echo $GPUCE_ATTEMPT; [ $GPUCE_ATTEMPT = 2 ] || { echo "CUDA error: out of memory" >&2; exit 1; }'
    )
    gpuce.finish(job := gpuce.submit("--on", "slurm", "--gpu-model", "k20m", "--", "sh", "-c", script))
    command = gpuce.json("why", job)["advice"]["command"]
    assert command == f"gpuce retry {job} --gpu-mem 40G --unset gpu-model"
    gpuce(*command.split()[1:])
    assert [one["stdout_offset"] for one in gpuce.finish(job)["attempt_history"]] == [0, 2]
    assert gpuce.show(job)["state"] == "succeeded"
