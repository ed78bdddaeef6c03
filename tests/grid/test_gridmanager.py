"""HTCondor's real gridmanager as the client of `gpuce-blahp`, with the real Slurm behind."""

import os
import sys
from pathlib import Path

import pytest

from gpuce.testing.driver import eventually
from tests.support import lab

pytestmark = pytest.mark.lab

DESCRIPTION = """
universe = grid
grid_resource = batch slurm
executable = job.sh
output = $(Cluster).out
error = $(Cluster).err
batch_queue = gpu
request_memory = 100
"""
SCRIPT = """#!/bin/sh
echo "$2|$B|$CUDA_VISIBLE_DEVICES|$SLURM_GPUS_ON_NODE"
cat data >result
sleep $1
exit 7
"""


@pytest.fixture(scope="module")
def pool():
    with lab.running(
        "htcondor", WITH_SLURM="1", GAHP=str(Path(sys.executable).with_name("gpuce-blahp"))
    ) as running:
        yield running


@pytest.fixture
def alice(make_driver, pool):
    driver = make_driver(prefix=pool.user)
    os.chown(driver.folder, lab.ALICE, lab.ALICE)
    return driver


def test_the_gridmanager_submits_follows_and_cancels(alice, pool):
    alice.write("job.sh", SCRIPT, 0o755)
    alice.write("data", "content")

    def submit(*lines):
        description = "\n".join([DESCRIPTION, *lines, "queue"])
        return alice.execute("condor_submit", "-terse", input=description).stdout.split()[0]

    def ask(program, job, *attributes):
        return alice.execute(program, job, "-af", *attributes).stdout.strip()

    ending = submit(
        "request_gpus = 2",
        "arguments = \"0 'a b'\"",
        "environment = \"B='x y'\"",
        "transfer_input_files = data",
        "transfer_output_files = result",
        '+remote_VirtualOrganisation = "dteam"',
        "+NodeNumber = 2",
    )
    cancelled = submit("request_gpus = 1", '+GPUModel = "a100"', "arguments = 600")
    refused = submit("request_gpus = 9")

    assert eventually(lambda: ask("condor_history", ending, "JobStatus", "ExitCode"), timeout=200) == "4 7"
    argument, variable, devices, count = (alice.folder / "1.out").read_text().split("|")
    assert (argument, variable, len(devices.split(",")), count) == ("a b", "x y", 2, "2\n")
    assert (alice.folder / "result").read_text() == "content"

    eventually(lambda: ask("condor_q", cancelled, "JobStatus") == "2")
    assert "a100" in alice.execute("squeue", "--noheader", "--format=%b").stdout
    alice.execute("condor_rm", cancelled)
    eventually(lambda: not alice.execute("squeue", "--noheader").stdout)
    assert eventually(lambda: ask("condor_history", cancelled, "JobStatus")) == "3"

    eventually(lambda: ask("condor_q", refused, "JobStatus") == "5")
    assert "9 GPUs" in ask("condor_q", refused, "HoldReason")

    # The server ran in the gridmanager's environment, and so with alice's usual state folder.
    usual = {"GPUCE_HOME": "", "GPUCE_CONFIG": ""}
    (job,) = alice.json("ls", "--state", "failed", env=usual)
    assert (job["vo"], job["request"]["cpus"]) == ("dteam", 2)


def test_a_jdl_job_on_slurm(alice):
    alice.write("run.sh", "echo $SLURM_GPUS_ON_NODE $SLURM_CPUS_ON_NODE $A; cat data >made")
    alice.write("data", "content")
    jdl = """BatchSystem = "slurm"; QueueName = "gpu"; Executable = "run.sh"; GPUNumber = 2; CpuNumber = 2;
        GPUMode = "exclusive_process"; Environment = "A=$USER"; InputSandbox = {"run.sh", "data"};
        StdOutput = "out"; OutputSandbox = {"out", "made"}"""
    alice.configure(f'[targets.slurm]\npython = "{lab.oldest_python()}"\n')
    job = alice.submit(alice.write("job.jdl", jdl))
    assert alice.output(job) == "2 2 alice\n"
    assert [(alice.folder / path).read_text() for path in alice.json("output", job)] == [
        "content",
        "2 2 alice\n",
    ]
