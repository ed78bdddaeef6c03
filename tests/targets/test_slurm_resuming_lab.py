"""`--resume-on` and `$GPUCE_DEADLINE` when it is the real Slurm that warns, ends and preempts."""

import re

import pytest

from gpuce.testing.driver import eventually
from tests.support import lab
from tests.targets.owned import site_on

pytestmark = pytest.mark.lab

SITE = (
    *("PreemptType=preempt/partition_prio", "PreemptMode=CANCEL"),
    "PartitionName=gpu DefaultTime=1",
    "PartitionName=urgent Nodes=n2 PriorityTier=9",
    "PartitionName=endless Nodes=n1 MaxTime=INFINITE",
)
SAVES = "trap 'echo saved; exit 0' {}; echo up; while :; do sleep 1; done"


@pytest.fixture(scope="module", params=lab.SLURM_RELEASES)
def slurm(request):
    with lab.slurm(request.param) as running:
        running.restart(*SITE)
        yield running


@pytest.fixture
def gpuce(make_driver, slurm):
    driver = make_driver({"GPUCE_TARGET": "slurm"}, prefix=slurm.user)
    driver.configure('[targets.slurm]\npoll_interval = "1s"\n')
    return driver


def submit(gpuce, ending, directives, first):
    """Its first attempt runs `first`, and its second finishes."""
    body = f'if [ $GPUCE_ATTEMPT = 1 ]; then {first}; else echo finished; touch "$GPUCE_DONE"; fi'
    return gpuce.submit(
        "--resume-on", ending, gpuce.write("job.sbatch", f"#!/bin/bash\n#SBATCH {directives}\n{body}\n")
    )


def test_the_deadline_is_the_partitions(gpuce):
    script = "echo ${GPUCE_DEADLINE-none}; SLURM_TIME_FORMAT=%s squeue -h -j $SLURM_JOB_ID -o %e"
    limited, endless = (
        gpuce.submit("--resume-on", "timeout", "--queue", queue, "--", "sh", "-c", script)
        for queue in ("gpu", "endless")
    )
    ours, slurms = map(int, gpuce.output(limited).split())
    # Where it comes from squeue, it is late by as long as that took to answer.
    assert slurms - 1 <= ours < slurms + 30
    assert gpuce.output(endless).split()[0] == "none"


@pytest.mark.parametrize("slurm", lab.SLURM_RELEASES[-1:], indirect=True)
def test_the_deadline_follows_a_limit_that_was_raised_while_the_job_waited(gpuce):
    script = "echo $((GPUCE_DEADLINE - $(date +%s)))"
    job = gpuce.submit("--time", "5m", "--native=--hold", "--", "sh", "-c", script)
    native_id = gpuce.reach(job, "held")["native_id"]
    gpuce("update", job, "--time", "30m")
    gpuce("release", job)
    assert 5 * 60 < int(gpuce.output(job)) <= 30 * 60
    assert gpuce.show(job)["native_id"] == native_id


@pytest.mark.parametrize("slurm", lab.SLURM_RELEASES[-1:], indirect=True)
def test_jobs_go_on_after_slurms_warnings_its_time_limit_and_preemption(gpuce):
    on_signal, on_term = SAVES.format("USR1"), SAVES.format("TERM")
    jobs = [
        submit(gpuce, "timeout", "-w n1", on_term),
        submit(gpuce, "timeout", "-w n1 --signal=B:USR1@15", on_signal),
        submit(gpuce, "timeout", "-w n1 --signal=USR1@15", f'srun bash -c "{on_signal}"'),
        submit(gpuce, "preempted", "-w n2 --time=60", on_term),
    ]
    eventually(lambda: gpuce("logs", jobs[-1]).stdout, "the job to run")
    gpuce.execute(
        "sbatch", "--partition=urgent", "--exclusive", "--mem=0", "--output=/dev/null", "--wrap=true"
    )
    for job in jobs:
        # Slurm's SIGTERM may reach a program both directly and through its shepherd.
        assert re.fullmatch(r"up\n(saved\n){1,2}finished\n", gpuce.output(job)), job
    states = gpuce.execute("sacct", "-nX", "--format=state", "--starttime=now-1hour").stdout.split()
    assert {"TIMEOUT", "PREEMPTED"} <= set(states)


@pytest.mark.parametrize("slurm", lab.SLURM_RELEASES[-1:], indirect=True)
def test_a_shared_site_resumes_a_job_and_keeps_its_result(folder, slurm):
    first = 'trap "exit 0" USR1; kill -USR1 $PPID; while :; do sleep 1; done'
    script = f'if [ $GPUCE_ATTEMPT = 1 ]; then {first}; fi; echo {{}} >"$GPUCE_RESULT"'
    options = "--on", "slurm", "--time", "1h", "--signal", "USR1@1s", "--resume-on", "timeout"
    with site_on(folder, slurm, "slurm", "") as site:
        ann = site.user("daemon")
        shown = ann.finish(ann.submit(*options, "--", "sh", "-c", script))
        assert (shown["state"], shown["attempts"], shown["result"]) == ("succeeded", 2, {}), shown
