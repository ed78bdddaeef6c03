"""`snakemake --executor gpuce`, with the real Snakemake."""

import contextlib
import json
import re
import signal
import subprocess

import pytest

from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.jobs import lines, open_gate

pytestmark = pytest.mark.slow

SNAKEMAKE = "snakemake", "--executor", "gpuce", "--jobs", 10, "--scheduler", "greedy"
MIB = 1 << 20
RESOURCES = """
envvars: "API_TOKEN"

rule all:
    input: "big.x.txt", "model.txt", "plain.txt", "second.txt"

rule big:
    output: "big.{size}.txt"
    threads: 2
    resources: gpu=2, gpu_model="h100", mem_mb=500, runtime="2h", gpuce_priority=3
    shell: "echo $CUDA_VISIBLE_DEVICES {threads} > {output}"

rule model:
    output: "model.txt"
    resources: gpu_model="h100", mem="1GiB", gpuce_gpu_mem="10G", gpuce_env="COLOUR=blue"
    shell: "echo $GPUCE_GPU_COUNT $COLOUR > {output}"

rule plain:
    output: "plain.txt"
    shell: 'echo "$GPUCE_GPU_COUNT $API_TOKEN" > {output}'

rule first:
    output: "first.txt"
    group: "both"
    resources: gpu=1, runtime=10, mem_mb=100
    shell: "echo $GPUCE_JOB_ID > {output}"

rule second:
    input: "first.txt"
    output: "second.txt"
    group: "both"
    resources: runtime=20, mem_mb=200
    shell: "(cat {input}; echo $GPUCE_JOB_ID) > {output}"
"""
PROFILE = """
executor: gpuce
jobs: 10
gpuce-on: local
default-resources:
  gpuce_priority: 1
"""
FAILURES = """
rule all:
    input: "flaky.txt", "broken.txt", "huge.txt", "elsewhere.txt", "copied.txt"

rule flaky:
    output: "flaky.txt"
    resources: mem_mib=lambda wildcards, attempt: 100 * attempt
    shell: "test {resources.mem_mib} -gt 150 && touch {output}"

rule broken:
    output: "broken.txt"
    retries: 0
    shell: "touch {output}; echo $((6 * 7)) went wrong >&2; exit 3"

rule huge:
    output: "huge.txt"
    resources: gpu=9
    shell: "touch {output}"

rule elsewhere:
    output: "elsewhere.txt"
    resources: gpuce_target="box"
    shell: "touch {output}"

rule copied:
    output: "copied.txt"
    resources: gpuce_snapshot=True
    shell: "touch {output}"
"""
GATED = """
rule all:
    input: "a.txt", "b.txt"

rule gated:
    output: "{name}.txt"
    resources: gpu=1, gpuce_grace="10m"
    shell: "python gated.py && touch {output}"
"""
GATED_PROGRAM = """
import os, signal, sys, time
def note(text):
    with open("notes", "a") as file:
        file.write(text + "\\n")
signal.signal(signal.SIGTERM, lambda *_: sys.exit(note("saved") or 1))
note(os.environ["GPUCE_JOB_ID"])
while not os.path.exists("gate"):
    time.sleep(0.1)
"""


def text(gpuce, name):
    return (gpuce.folder / name).read_text()


def test_resources_become_the_request_a_group_is_one_job_and_secrets_stay_out_of_sight(gpuce, standin):
    needs.cpus(2)
    for index in 5, 6:
        standin.set(index, name="NVIDIA H100 80GB HBM3")
    gpuce.configure("[defaults]\nsnapshot = true\ngpus = 4\n")
    gpuce.write("Snakefile", RESOURCES)
    # The Snakemake within each job must not take this up, and submit its rule again.
    (gpuce.folder / "profiles/default").mkdir(parents=True)
    gpuce.write("profiles/default/config.yaml", PROFILE)
    said = gpuce.execute("snakemake", env={"API_TOKEN": "it's $ecret", "GPUCE_TARGET": "slurm"})

    jobs = {job["name"]: job for job in gpuce.json("ls", "--all")}
    asked = {
        name: [job["request"][key] for key in ("gpus", "gpu_model", "cpus", "mem", "time")]
        for name, job in jobs.items()
    }
    assert asked == {
        "big size=x": [2, "h100", 2, 477 * MIB, 7200],
        "model": [1, "h100", 1, 1025 * MIB, None],
        "plain": [0, None, 1, 954 * MIB, None],
        "first+second": [1, None, 1, 191 * MIB, 1800],
    }
    assert (jobs["big size=x"]["priority"], jobs["plain"]["priority"]) == (3, 1)
    assert jobs["model"]["request"]["gpu_mem"] == 10 << 30
    assert [text(gpuce, f"{name}.txt") for name in ("big.x", "model", "plain", "second")] == [
        "5,6 2\n",
        "1 blue\n",
        "0 it's $ecret\n",
        f"{jobs['first+second']['id']}\n" * 2,
    ]
    assert f"Submitted plain as gpuce job {jobs['plain']['id']}." in said.stderr
    assert "ecret" not in said.stderr + json.dumps(gpuce.show(jobs["plain"]["id"]))


def test_a_job_that_fails_or_is_refused_says_why_and_stops_no_other(gpuce):
    gpuce.configure('[targets.box]\nkind = "host"\nserver = "ssh://localhost"\n')
    gpuce.write("ssh", "#!/bin/sh\necho 'no host is to be asked' >&2; exit 255\n", 0o755)
    gpuce.environ["PATH"] = f"{gpuce.folder}:{gpuce.environ['PATH']}"
    gpuce.write("Snakefile", FAILURES)
    said = gpuce.execute(*SNAKEMAKE, "--keep-going", "--retries", 1, "--show-failed-logs", status=1).stderr

    jobs = sorted(gpuce.json("ls", "--all"), key=lambda job: (job["name"], job["id"]))
    assert [(job["name"], job["state"]) for job in jobs] == [
        ("broken", "failed"),
        ("flaky", "failed"),
        ("flaky", "succeeded"),
    ]
    assert jobs[2]["request"]["mem"] > jobs[1]["request"]["mem"]
    assert [path.name for path in gpuce.folder.glob("*.txt")] == ["flaky.txt"]
    assert f"gpuce job {jobs[0]['id']} (broken) failed: exited with status 1" in said
    assert "42 went wrong" in said
    assert "gpuce did not take huge: " in said and "9 GPUs" in said
    assert "did not take elsewhere: Snakemake needs this machine's folders, which jobs on box do not" in said
    assert "did not take copied: gpuce_snapshot: Snakemake's jobs must run in its own folder" in said


def test_ctrl_c_cancels_running_and_waiting_jobs_and_lets_a_program_save(gpuce, standin):
    standin.resize(1)
    gpuce.write("Snakefile", GATED)
    gpuce.write("gated.py", GATED_PROGRAM)
    other = gpuce.submit("--gpus", 0, "--", "sleep", 900)
    with open(gpuce.folder / "said", "w") as said, gpuce.spawn(*SNAKEMAKE, stderr=said) as snakemake:
        (running,) = lines(gpuce, "notes")
        eventually(lambda: len(gpuce.json("ls", "--all")) == 3, "both jobs to be queued")
        # Python misses one that comes just as a wait begins, and a person would press again.
        while snakemake.poll() is None and "on user request" not in text(gpuce, "said"):
            snakemake.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                snakemake.wait(20)
        snakemake.communicate()
    assert snakemake.returncode == 1
    assert [gpuce.show(job)["state"] for job in (other + 1, other + 2)] == ["cancelled"] * 2
    assert lines(gpuce, "notes") == [running, "saved"]
    assert gpuce.show(other)["ended_at"] is None


def test_it_outlasts_the_daemon_and_takes_a_job_that_is_gone_for_a_failure(gpuce):
    needs.cpus(2)
    gpuce.write("Snakefile", GATED)
    gpuce.write("gated.py", GATED_PROGRAM)
    with gpuce.spawn(*SNAKEMAKE) as snakemake:
        cancelled, spared = lines(gpuce, "notes", 2)
        snakemake.send_signal(signal.SIGSTOP)
        gpuce.kill_daemon()
        gpuce("cancel", cancelled)
        gpuce.finish(cancelled)
        gpuce("purge", cancelled)
        snakemake.send_signal(signal.SIGCONT)
        open_gate(gpuce)
        _, said = snakemake.communicate()
    assert snakemake.returncode == 1 and re.search(
        rf"gpuce job {cancelled} \(gated name=.\) was purged", said
    )
    (job,) = gpuce.json("ls", "--all")
    assert (job["id"], job["state"], job["attempts"]) == (int(spared), "succeeded", 1)
    assert [f"gated name={path.stem}" for path in gpuce.folder.glob("*.txt")] == [job["name"]]


def test_immediate_submit_is_refused(gpuce):
    gpuce.write("Snakefile", GATED)
    said = gpuce.execute(*SNAKEMAKE, "--immediate-submit", "--notemp", status=1).stderr
    assert "--executor gpuce does not take --immediate-submit" in said


def test_a_misspelt_target_is_refused_before_any_old_output_is_removed(gpuce):
    gpuce.write("Snakefile", GATED)
    old = gpuce.write("a.txt", "")
    said = gpuce.execute(*SNAKEMAKE, "--forceall", "--gpuce-on", "slrum", status=1).stderr
    assert "--gpuce-on: " in said and "slrum" in said and old.exists()
