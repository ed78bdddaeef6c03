"""The contract, against stand-in commands."""

import shlex
import sys

import pytest

from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.blah import BlahClient
from tests.support.marks import slow_but
from tests.support.schedulers import pbs
from tests.support.schedulers.contract import REQUEST, STATUS, SUBMISSION, StandinContract, only

BLAH_LINE = (
    'BLAH_JOB_SUBMIT 2 [Cmd="test_gpu_blah.sh";GridType="pbs";Queue="batch";In="/dev/null";Out="StdOutput";'
    'Err="StdError";GPUNumber=1;GPUMode="exclusive_process"]'
)


def print_modes(gpuce):
    """Shell text that prints the driver's number for the mode of each of the job's cards."""
    program = (
        "import os, pynvml as n; n.nvmlInit(); uuids = os.environ['GPUCE_GPU_UUIDS'].split(','); "
        "print(*(n.nvmlDeviceGetComputeMode(n.nvmlDeviceGetHandleByUUID(uuid)) for uuid in uuids))"
    )
    driver = [f"{name}={gpuce.environ[name]}" for name in ("LD_LIBRARY_PATH", "NVML_STANDIN_TABLE")]
    return shlex.join(["env", *driver, sys.executable, "-c", program])


class PBSContract(StandinContract):
    submit_command, status_command = ("qsub", "*"), ("qstat", "*.head*")
    refused = ["--queue", "nosuch"], "Unknown queue"
    hold_option = "-h"

    def cancel_outside(self, gpuce, native_id):
        gpuce.execute("qdel", native_id)

    def test_pbs_stands_for_it(self, gpuce, cluster):
        job = gpuce.submit("--on", "pbs", "--gpus", 2, "--gpu-mode", "exclusive_process", "--", "echo", "ran")
        assert gpuce.output(job) == "ran\n"
        assert self.two_gpus in [*self.request(cluster)["-l"], *self.request(cluster).get("-W", [])]


@slow_but(
    "test_a_job_leaves_its_streams_its_status_and_a_receipt",
    "test_a_sweep_and_what_depends_on_it",
    "test_a_running_job_outlives_the_daemon_and_is_cancelled_with_grace",
    "test_a_job_accepted_without_an_answer_is_found",
    "test_a_status_that_fails_or_is_garbled_makes_the_state_stale",
)
class TestTorque(PBSContract):
    target, kind = "torque", pbs.Torque
    two_gpus = "nodes=1:gpus=2:exclusive_process"

    def test_the_job_keeps_to_its_gpu_file_and_fails_if_that_is_empty(self, gpuce, cluster, standin):
        with cluster.opened():
            cluster.enqueue("", state="running", held={"node01": [0]}, name="other", request={})
        assert (
            gpuce.output(self.submit(gpuce, "--", "printenv", "GPUCE_GPU_UUIDS")) == standin.uuids[1] + "\n"
        )
        with cluster.opened():
            cluster.jobs[0].state = "ended"
        shown = gpuce.finish(self.submit(gpuce, "--native=-l", "--native=nodes=1,gpus=1", "--", "true"))
        assert shown["reason_code"] == "unassigned" and "0 of the 1 GPUs" in shown["reason"]

    @pytest.fixture
    def only_torque_sets_modes(self, gpuce, cluster, standin):
        standin.system["setters"] = "nobody"
        standin.save()
        with cluster.opened():
            cluster.site["driver"] = str(standin.table), standin.uuids

    def test_creams_own_gpu_job_runs_with_its_mode(self, gpuce, only_torque_sets_modes):
        gpuce.write("test_gpu.sh", f"{print_modes(gpuce)}; echo e >&2; echo m >min.out; echo h >heat.out\n")
        job = gpuce.submit("--on", self.target, needs.public("jdl/cream-gpu-amber.jdl"))
        shown = gpuce.finish(job)
        assert (shown["state"], shown["warnings"]) == ("succeeded", []), shown
        gpuce("output", job, "--dir", "back")
        files = {path.name: path.read_text() for path in (gpuce.folder / "back").iterdir()}
        assert files == {"out.out": "3 3\n", "err.err": "e\n", "min.out": "m\n", "heat.out": "h\n"}

    def test_creams_own_blah_line_runs_with_its_mode(self, gpuce, only_torque_sets_modes):
        gpuce.write("test_gpu_blah.sh", f"#!/bin/sh\n{print_modes(gpuce)}\n", 0o755)
        with BlahClient(gpuce.start("blahp")) as blah:
            assert blah.say(BLAH_LINE) == ["S"]
            ((request, code, _, job),) = eventually(blah.results)
            assert (request, code, blah.reach(job, 4)["ExitCode"]) == ("2", "0", 0)
        assert (gpuce.folder / "StdOutput").read_text() == "3\n"

    def test_a_state_folder_that_torque_would_garble_is_refused(self, gpuce):
        gpuce.home = gpuce.folder / "a,b"
        gpuce.environ["GPUCE_HOME"] = str(gpuce.home)
        assert "GPUCE_HOME" in self.refusal(gpuce)

    def test_a_state_folder_that_breaks_the_xml(self, gpuce, cluster):
        with cluster.opened():
            cluster.site["careless"] = True
        gpuce.home = gpuce.folder / "R&D <1> $HOME 'é\""
        gpuce.environ["GPUCE_HOME"] = str(gpuce.home)
        assert gpuce.output(self.submit(gpuce, "--", "echo", "ran")) == "ran\n"


@slow_but("test_a_job_leaves_its_streams_its_status_and_a_receipt")
@only(*REQUEST)
class TestMaui(PBSContract):
    target, kind = "maui", pbs.Maui
    two_gpus = "x=GRES:gpu@2"

    def test_the_shepherd_picks_an_idle_card_and_sets_its_mode(self, gpuce, standin):
        needs.root()
        standin.occupy(0)
        job = self.start(gpuce, "--gpu-mode", "exclusive_process")
        shown = gpuce.show(job)
        assert ([gpu["uuid"] for gpu in shown["gpus"]], shown["warnings"]) == (standin.uuids[1:], [])
        assert [card["mode"] for card in gpuce.json("gpus")] == ["default", "exclusive_process"]

    def test_a_setting_overrides_what_pbs_would_find(self, gpuce):
        gpuce.configure('[targets.pbs]\nkind = "torque"\n')
        assert "nodes=1:gpus=1:default" in gpuce("submit", "--on", "pbs", "--dry-run", "--", "true").stdout


@slow_but("test_a_job_leaves_its_streams_its_status_and_a_receipt")
@only(*REQUEST, *STATUS, *SUBMISSION)
class TestOpenPBS(PBSContract):
    target, kind = "openpbs", pbs.OpenPBS
    two_gpus = "select=1:ncpus=1:ngpus=2"

    @pytest.mark.parametrize("old", [False, True], ids=["json", "text"])
    def test_a_job_that_can_never_run_is_failed_and_removed(self, gpuce, cluster, old):
        with cluster.opened():
            cluster.site |= {"old": old, "resource": "accelerators"}
        assert "no GPU" in self.refusal(gpuce)
        self.configure(gpuce, 'gpu_resource = "accelerators"')
        shown = gpuce.finish(self.submit(gpuce, "--constraint", "host=nosuch", "--", "true"))
        assert shown["state"] == "failed" and "Can Never Run" in shown["reason"]
        eventually(lambda: not gpuce.execute("qselect", "-N", self.request(cluster)["-N"][0]).stdout)

    def test_max_array_suits_a_queue_that_runs_only_the_first_tasks_of_an_array(self, gpuce, cluster):
        with cluster.opened():
            cluster.site["runs_tasks"] = 2
        self.configure(gpuce, "max_array = 2")
        jobs = gpuce.sweep("--on", self.target, "--param", "n=1..5", "--", "echo", "{n}")
        assert [gpuce.output(job) for job in jobs] == [f"{n}\n" for n in range(1, 6)]
        with cluster.opened():
            assert [job.task for job in cluster.jobs] == [1, 2, 1, 2, 0]

    def test_a_site_that_hides_its_nodes_judges_the_request(self, gpuce):
        environ = self.wrap(gpuce, ("pbsnodes", "*"), "echo 'pbsnodes: Unauthorized Request' >&2; exit 1")
        assert gpuce.output(self.submit(gpuce, "--gpus", 2, "--", "echo", "ran", env=environ)) == "ran\n"

    def test_a_sweep_is_held_only_as_a_whole(self, gpuce):
        filler = self.start(gpuce, "--gpus", 2)
        jobs = gpuce.sweep("--on", self.target, "--param", "n=1..2", "--", "echo", "{n}")
        assert "together" in gpuce.refusal("hold", jobs[0])
        gpuce("hold", *jobs)
        gpuce("cancel", filler)
        assert gpuce.output(self.submit(gpuce, "--", "true")) == ""
        assert [gpuce.show(job)["state"] for job in jobs] == ["held", "held"]
        gpuce("release", *jobs)
        assert [gpuce.output(job) for job in jobs] == ["1\n", "2\n"]
