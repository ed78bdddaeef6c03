"""`gpuce attach` beside a job on this machine."""

import random
import re
import signal
import sys

import psutil
import pytest

from gpuce.testing.driver import eventually
from tests.support import jobs
from tests.support.jobs import alive, gated, lines, open_gate
from tests.support.keyboard import at_keyboard
from tests.support.metered import OFTEN, showing
from tests.support.visiting import says, started, use_a_shell, waiting_job

# Notes its pid, and then outlasts every signal that it can.
STUBBORN = 'trap "" HUP TERM INT; echo $$ >> visitors; exec sleep 900'
# gpuce, with a completion that waits for the queue however slow the machine is.
PATIENT = """
from gpuce.cli import main
from gpuce.cli.completing import lookups
lookups.PATIENCE_SECONDS = 90
main()
"""


@pytest.fixture
def job(gpuce):
    job = gpuce.submit("--env", "SECRET=hunter2", "--env", "SHELL=/bin/sh", *gated())
    jobs.started(gpuce, job)
    return job


def visitors(gpuce, count=1):
    return [psutil.Process(int(pid)) for pid in lines(gpuce, "visitors", count)]


def test_a_command_has_the_jobs_devices_folder_and_variables(gpuce, job):
    (gpuce.folder / "elsewhere").mkdir()
    other = gpuce.submit("--cwd", "elsewhere", "--env", "SECRET=other", "--", "sleep", 900)
    shown = gpuce.reach(other, "running")
    script = "echo $GPUCE_JOB_ID $GPUCE_GPU_UUIDS $SECRET $(pwd -P) ${OURS-unset}; echo aside >&2; exit 3"
    result = gpuce("attach", other, "--", "sh", "-c", script, status=3, env={"OURS": "1"})
    assert result.stdout == f"{other} {shown['gpus'][0]['uuid']} other {gpuce.folder}/elsewhere unset\n"
    # Only a slow machine has delays to mention.
    assert re.sub("gpuce: waiting for .*\n", "", result.stderr) == "aside\n"


def test_input_and_output_are_any_bytes_and_statuses_are_a_shells(gpuce, job):
    data = random.Random(1).randbytes(5 << 20)
    gpuce.write("data", data)
    with open(gpuce.folder / "data") as source, open(gpuce.folder / "copy", "w") as copy:
        assert gpuce.start("attach", job, "cat", stdin=source, stdout=copy).wait() == 0
    assert (gpuce.folder / "copy").read_bytes() == data

    assert gpuce("attach", job, input="echo $SECRET; exit 5", status=5).stdout == "hunter2\n"
    gpuce("attach", job, "--", "sh", "-c", "kill -TERM $$", status=128 + signal.SIGTERM)
    assert "cannot run nothing: no such program" in gpuce("attach", job, "nothing", status=127).stderr
    with started(gpuce, "attach", job, "--", "yes") as attached:
        attached.stdout.readline()
        attached.stdout.close()
        assert attached.wait() == 128 + signal.SIGPIPE


def test_a_shell_has_a_terminal_that_resizes_and_takes_ctrl_c(gpuce, job):
    use_a_shell(gpuce, "attach", job)
    assert gpuce.show(job)["state"] == "running"


def test_a_signal_reaches_a_command_that_reads_none_of_its_input(gpuce, job):
    script = "trap 'exit 9' INT; echo ready; while :; do sleep 0.05; done"
    with (
        open("/dev/zero") as endless,
        gpuce.start("attach", job, "sh", "-c", script, stdin=endless) as attached,
    ):
        assert attached.stdout.readline() == "ready\n"
        attached.send_signal(signal.SIGINT)
        assert attached.wait() == 9


def test_a_lost_client_hangs_up_on_its_shell(gpuce, job):
    with at_keyboard(gpuce, *gpuce.program, "attach", job) as keyboard:
        keyboard.type("echo $$ > visitors\n")
        (shell,) = visitors(gpuce)
    eventually(lambda: not alive(shell) and not jobs.services(gpuce, "visit"), "the visit to end")


def test_all_that_was_attached_has_gone_before_the_next_job_has_the_card(gpuce, standin):
    standin.resize(1)
    first = gpuce.submit("--grace", "1h", *gated())
    jobs.started(gpuce, first)
    # The command returns, and what it left goes on.
    gpuce(
        "attach",
        first,
        "--",
        "sh",
        "-c",
        'setsid sh -c "$0" & until [ -s visitors ]; do sleep 0.05; done',
        STUBBORN,
    )
    with started(gpuce, "attach", first, "--", "sh", "-c", STUBBORN) as attached:
        pids = [one.pid for one in visitors(gpuce, 2)]
        second = gpuce.submit("--", "sh", "-c", "for pid; do cat /proc/$pid/cmdline; done; echo", "-", *pids)
        open_gate(gpuce)
        assert attached.wait() == 125
        assert f"job {first} has " in attached.stderr.read()
    assert gpuce.output(second) == "\n"
    ended = gpuce.show(first)
    assert (ended["state"], ended["warnings"]) == ("succeeded", [])


@pytest.mark.parametrize("mishap", ["its helper is stopped", "the shepherd is killed"])
def test_a_visitor_never_outlives_the_job(gpuce, job, mishap):
    with started(gpuce, "attach", job, "--", "env", "-i", "sh", "-c", STUBBORN) as attached:
        (visitor,) = visitors(gpuce)
        if mishap == "its helper is stopped":
            visitor.parent().suspend()
            open_gate(gpuce)
        else:
            jobs.kill(jobs.started(gpuce, job)[1])
        assert attached.wait() == 125
    eventually(lambda: not alive(visitor), "the visitor to end")


def test_it_outlasts_the_daemon_and_is_not_suspended_with_the_job(gpuce, job):
    with started(gpuce, "attach", job) as attached:
        attached.stdin.write("echo before\n")
        attached.stdin.flush()
        assert attached.stdout.readline() == "before\n"
        gpuce.kill_daemon()
        gpuce("suspend", job)
        program = jobs.started(gpuce, job)[0]
        eventually(lambda: program.status() in ("stopped", "disk-sleep"), "the job to stop")
        assert attached.communicate("echo after\n")[0] == "after\n"
    assert gpuce("attach", job, "--", "echo", "again").stdout == "again\n"


def test_what_it_does_on_a_shared_card_is_the_jobs_use(gpuce, standin):
    standin.resize(1)
    gpuce.configure(OFTEN)
    job = gpuce.submit("--share", "--gpu-mem", "8G", *gated())
    jobs.started(gpuce, job)
    with started(gpuce, "attach", job, "--", "sh", "-c", "echo $$ >> visitors; exec sleep 900"):
        standin.occupy(0, pid=visitors(gpuce)[0].pid, mem=2048)
        showing(gpuce, job, lambda shown: shown["usage"]["peak_memory_bytes"] == 2 << 30, "its memory")
        # A stranger's process would keep the card from a second job.
        gpuce.output(gpuce.submit("--share", "--gpu-mem", "8G", "--", "true"))


def test_a_job_that_does_not_run_is_refused_unless_it_is_waited_for(gpuce):
    job = waiting_job(gpuce, *gated())
    assert f"job {job} is waiting" in (said := gpuce.refusal("attach", job)) and "--wait" in said
    with started(gpuce, "attach", job, "--wait", "--", "touch", "gate") as attached:
        assert says(attached, f"job {job} is waiting")
        gpuce.write("turn", "")
        gpuce.reach(job, "succeeded")
    assert f"job {job} has succeeded" in gpuce.refusal("attach", job)
    assert "there is no job 99" in gpuce.refusal("attach", 99)


def test_a_job_of_run_in_a_snapshot_is_entered_in_its_copy(gpuce):
    (gpuce.folder / "project").mkdir()
    gpuce.write("project/train.sh", "until [ -e stop ]; do sleep 0.05; done")
    in_project = "env", "-C", "project", *gpuce.program
    with gpuce.spawn(*in_project, "run", "--snapshot", "--", "sh", "train.sh") as run:
        job = eventually(lambda: gpuce.json("ls"), "the job")[0]
        assert gpuce("attach", "--wait", job["id"], "pwd").stdout == f"{gpuce.show(job['id'])['snapshot']}\n"
        gpuce("attach", job["id"], "touch", "stop", status=None)
        assert run.wait() == 0


def test_the_shell_completes_a_running_jobs_id_and_then_a_program(gpuce, job):
    waiting = waiting_job(gpuce, "--", "true")

    def offered(*words):
        listing = gpuce.execute(sys.executable, "-c", PATIENT, "completion", "--", *words).stdout
        return [line.split()[0] for line in listing.splitlines()]

    assert str(job) in (ids := offered("attach", "")) and str(waiting) not in ids
    assert offered("attach", str(job), "--", "nvid") == ["programs"]
