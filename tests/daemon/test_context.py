"""A job gets its submitter's context, and nothing from whoever happened to start the daemon."""

import json
import os
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from gpuce.testing.driver import eventually
from tests.support.jobs import alive, cards, lines, services

PROBE = """
import json, os, resource, signal
print(json.dumps({
    "environ": dict(os.environ), "umask": os.umask(0), "nice": os.nice(0), "session": os.getsid(0),
    "cpus": sorted(os.sched_getaffinity(0)), "files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    "hangup": signal.getsignal(signal.SIGHUP), "has_7": os.path.exists("/proc/self/fd/7"),
}))
"""


def in_shell(gpuce, before, *words, **options):
    return gpuce.execute("sh", "-c", f'{before} "$@"', "sh", *gpuce.program, *words, **options).stdout


def test_a_job_has_the_context_of_its_submitter_and_not_of_the_daemons_starter(gpuce):
    cpu = min(os.sched_getaffinity(0))
    starter = {"STARTER": "1", "CUDA_VISIBLE_DEVICES": "7"}
    in_shell(gpuce, f"umask 0; ulimit -Sn 300; taskset -c {cpu} 7</dev/null nohup", "ls", env=starter)

    job = int(
        in_shell(gpuce, "umask 027; ulimit -Sn 500; nice -n 1", "submit", "--", sys.executable, "-c", PROBE)
    )
    seen = json.loads(gpuce.output(job))
    assert "STARTER" not in seen["environ"] and seen["environ"]["CUDA_VISIBLE_DEVICES"] == "0"
    assert (seen["umask"], seen["files"], seen["nice"]) == (0o27, 500, min(os.nice(0) + 1, 19))
    assert seen["cpus"] == sorted(os.sched_getaffinity(0))
    assert (seen["hangup"], seen["has_7"]) == (0, False) and seen["session"] != os.getsid(0)
    assert os.stat(gpuce.show(job)["stdout_path"]).st_mode & 0o777 == 0o640


@pytest.mark.slow
def test_a_daemon_with_tighter_limits_makes_way(gpuce):
    in_shell(gpuce, "ulimit -n 300;", "ls")
    assert (
        gpuce.output(gpuce.submit("--", "sh", "-c", "ulimit -Hn"))
        == gpuce.execute("sh", "-c", "ulimit -Hn").stdout
    )


def holders_of_secrets(gpuce):
    holders = gpuce.execute("grep", "-rl", "hush-", gpuce.home, status=None).stdout.split()
    return [Path(path) for path in holders]


@pytest.mark.parametrize("ending", ["retry", "purge"])
def test_secrets_are_in_one_private_file_for_as_long_as_a_job_may_run_again(gpuce, ending):
    script = "[ {n} = 1 ] || [ -e mended ]"
    jobs = gpuce.sweep(
        "--env", "NAMED=hush-1", "--param", "n=1,2", "--", "sh", "-c", script, env={"TOKEN": "hush-2"}
    )
    assert "hush-" not in json.dumps(gpuce.json("wait", *jobs, status=1))
    (holder,) = holders_of_secrets(gpuce)
    assert holder.stat().st_mode & 0o777 == 0o600
    gpuce.write("mended", "")
    gpuce(ending, jobs[1])
    eventually(lambda: not holders_of_secrets(gpuce), "the variables to be deleted")


@pytest.mark.slow
def test_run_leaves_no_secret_even_if_it_fails(gpuce):
    gpuce("run", "--", "false", env={"TOKEN": "hush-1"}, status=1)
    eventually(lambda: not holders_of_secrets(gpuce), "the variables to be deleted")


@pytest.mark.slow
def test_a_submission_that_was_interrupted_leaves_nothing(gpuce):
    gpuce("drain", "local")
    with gpuce.start(
        "submit", "--param", "n=1..1000000", "--", "echo", "{n}", env={"TOKEN": "hush-1"}
    ) as client:
        eventually(lambda: gpuce.json("daemon", "status")["jobs"], "its first jobs to be stored")
        client.kill()
    gpuce.kill_daemon()
    eventually(
        lambda: not gpuce.json("ls") and not list(gpuce.home.glob("submissions/*/*")), "it to be withdrawn"
    )
    assert not holders_of_secrets(gpuce)


def test_a_job_that_submits_jobs_passes_on_its_submitters_mask(gpuce):
    program = shlex.join(gpuce.program)
    inner = "sh -c 'echo $CUDA_VISIBLE_DEVICES $GPUCE_JOB_ID $((MASTER_PORT - GPUCE_PORT))'"
    script = f"{program} run --gpus 2 -- {inner}; {program} submit --gpus 4 -- true 2>&1 || true"
    outer = gpuce.submit("--", "sh", "-c", script, env={"CUDA_VISIBLE_DEVICES": "4,5,6"})
    ran, refused = gpuce.output(outer).splitlines()
    assert (cards(gpuce.show(outer)), ran) == ([4], "5,6 2 0")
    assert "CUDA_VISIBLE_DEVICES=4,5,6 leaves you" in refused


@pytest.mark.slow
def test_a_daemon_that_a_job_starts_outlives_that_job_and_keeps_none_of_its_claims(gpuce):
    program = shlex.join(gpuce.program)
    script = f"{program} daemon stop; {program} submit --gpus 8 -- true; {program} daemon status --json > pid"
    gpuce.submit("--", "sh", "-c", script)
    daemon = psutil.Process(json.loads(lines(gpuce, "pid")[0])["pid"])
    assert [job["state"] for job in gpuce.json("wait", 1, 2)] == ["succeeded"] * 2
    assert alive(daemon) and gpuce.daemon_pid() == daemon.pid


@pytest.mark.slow
def test_a_batch_allocation_has_its_own_daemon_and_ids_stay_unique(gpuce):
    inside = {"SLURM_JOB_ID": "77"}
    try:
        ids = [gpuce.submit("--wait", "--", "true", env=env) for env in ({}, inside, {})]
        assert ids == [1, 2, 3] and len(services(gpuce, "daemon")) == 2
        assert gpuce.show(2)["host"].endswith("+77") and gpuce.show(1)["host"] is None
    finally:
        gpuce("daemon", "stop", env=inside)
    eventually(lambda: len(services(gpuce, "daemon")) == 1)


@pytest.mark.slow
def test_a_program_starts_alike_whether_or_not_its_limits_differ_from_the_daemons(gpuce):
    """The two are started in different ways."""
    for folder, mode in ("plain", 0o644), ("bin", 0o755):
        (gpuce.folder / folder).mkdir()
        probe = "#!/bin/sh\npwd; umask; cut -d' ' -f5 /proc/$$/stat | grep -cx $$; yes | head -1\n"
        gpuce.write(f"{folder}/probe", probe, mode)
    (gpuce.folder / "folders/probe").mkdir(parents=True)
    gpuce("ls")
    for first in "plain", "folders":
        for limits in "", "ulimit -Sn 300;":
            before = f"umask 027; {limits} PATH={first}:bin:$PATH"
            job = int(in_shell(gpuce, before, "submit", "--", "probe"))
            assert gpuce.output(job).split() == [str(gpuce.folder), "0027", "1", "y"]
            assert gpuce("logs", job).stderr == ""  # `yes` would complain if SIGPIPE were ignored.
    assert {shepherd.cwd() for shepherd in services(gpuce, "shepherd")} == {"/"}
