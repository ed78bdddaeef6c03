"""The input and the terminal of `run` on a batch target: on the real Slurm, and on a plug-in that runs jobs at once."""

import os
import signal
import subprocess

import psutil
import pytest

from gpuce.testing.driver import eventually
from tests.support import lab
from tests.support.jobs import lines
from tests.support.keyboard import at_keyboard
from tests.support.shells import IDLE, pipe_through, typed, use_a_shell
from tests.targets.owned import alice_of, site_on

# It holds a job back while the file `full` is in the user's folder, and counts the times that one is entered.
RUNS_AT_ONCE = """
import os

FOLDER = os.path.dirname(os.environ["GPUCE_CONFIG"])

def is_alive(pid):
    try:
        return open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False

class Draft(Draft):
    def render(self, batch):
        start = "while [ -e $0/full ]; do sleep 0.1; done; exec ./script"
        line = f"setsid sh -c '{start}' {FOLDER} </dev/null >log.1 2>&1 & echo $!"
        return Handover(batch.script([]), ["sh", "-c", line])
    def status(self, shell, ids):
        state = "waiting" if os.path.exists(FOLDER + "/full") else "running"
        return {job: Status(state if is_alive(job) else "ended") for job in ids}
    def control(self, shell, verb, ids):
        shell.run(["sh", "-c", 'kill "$@"', "sh", *ids], ok=None)
    def entry(self, shell, native_id):
        return ["sh", "-c", '[ ! -e $0/closed ] && echo $$ >>$0/entered && exec "$@"', FOLDER]
"""


def with_plug_in(draft, enters):
    gpuce = draft(more=f"{RUNS_AT_ONCE}    enters_jobs = {enters}")
    gpuce.configure('[defaults]\ngpus = 0\n[targets.draft]\npoll_interval = "0.2s"\n')
    gpuce.environ["GPUCE_TARGET"] = "draft"
    return gpuce


@pytest.fixture
def plug_in(draft):
    return with_plug_in(draft, enters=True)


@pytest.fixture
def doorless(draft):
    return with_plug_in(draft, enters=False)


@pytest.fixture(scope="module", params=lab.SLURM_RELEASES)
def slurm(request):
    with lab.slurm(request.param) as running:
        yield running


@pytest.fixture
def on_slurm(make_driver, slurm):
    gpuce = make_driver({"GPUCE_TARGET": "slurm"}, prefix=slurm.user)
    gpuce.configure('[targets.slurm]\npoll_interval = "0.5s"\n')
    return gpuce


def test_a_shell_has_a_terminal_that_follows_ours_and_takes_ctrl_c(plug_in):
    use_a_shell(plug_in)


def test_a_pipe_carries_any_bytes_and_the_streams_stay_apart(plug_in):
    pipe_through(plug_in)


def test_a_job_is_not_entered_when_there_is_no_input(plug_in):
    assert (
        plug_in("run", "--", "sh", "-c", "cat; echo done", stdin=subprocess.DEVNULL, input=None).stdout
        == "done\n"
    )
    assert not (plug_in.folder / "entered").exists()


def test_ctrl_z_does_not_leave_a_program_stopped_and_ctrl_c_gives_its_signal(plug_in):
    script = "echo ready; read line; echo got-$line; exec cat"
    with typed(plug_in, "--stderr", "errors", "--", "sh", "-c", f"echo apart >&2; {script}") as keyboard:
        keyboard.expect("ready")
        keyboard.expect("apart\r\n")
        keyboard.type("\x1aone\r")
        keyboard.expect("got-one")
        keyboard.type("\x03")
        assert keyboard.status() == 128 + signal.SIGINT
    assert plug_in.show(1)["signal"] == signal.SIGINT
    assert (plug_in.folder / "errors").read_text() == "apart\n"


def test_on_a_terminal_a_job_is_warned_stopped_and_judged_as_any_other(plug_in):
    # The program's own first `sleep` must not pass for that of a loop which watches the cards.
    with typed(plug_in, "--", "sh", "-c", "sleep 900 & sleep 0.3; kill $!; wait; sleep 900 &") as keyboard:
        keyboard.status()
    assert plug_in.show(1)["reason_code"] == "left_running"
    with typed(plug_in, "--", "./missing") as keyboard:
        assert keyboard.status() == 127
    script = "trap 'echo warned' USR1; trap 'echo saved; exit 0' TERM; echo $PPID >leader; while :; do sleep 0.1; done"
    with typed(plug_in, "--", "sh", "-c", script) as keyboard:
        psutil.Process(int(lines(plug_in, "leader")[0])).parent().send_signal(signal.SIGUSR1)
        keyboard.expect("warned")
        plug_in("cancel", max(job["id"] for job in plug_in.json("ls")))
        assert keyboard.status() == 125
        assert keyboard.shown().count("saved") == keyboard.shown().count("warned") == 1


def test_after_a_break_or_a_killed_daemon_the_rest_of_the_input_arrives_once(plug_in):
    with plug_in.start("run", "--", "cat") as run:
        for count, line in enumerate(["one\n", "two\n"], 1):
            run.stdin.write(line)
            run.stdin.flush()
            assert run.stdout.readline() == line
            if count == 2:
                plug_in.kill_daemon()
            os.kill(int(lines(plug_in, "entered", count)[-1]), signal.SIGKILL)
        assert run.communicate("three\n")[0] == "three\n" and run.returncode == 0


def test_a_pager_further_down_the_pipeline_keeps_its_keys(plug_in):
    job = "read line; echo got-$line; until [ -e paged ]; do sleep 0.1; done"
    pager = "head -n 1; exec </dev/tty; stty -icanon; echo paging; until [ -e typed ]; do sleep 0.1; done; head -c 3"
    line = f"""("$@" run -- sh -c '{job}') | ({pager} | tr a-z A-Z; touch paged)"""
    with at_keyboard(plug_in, "sh", "-c", line, "sh", *plug_in.program) as keyboard:
        keyboard.type("one\r")
        keyboard.expect("got-one\r\n")
        keyboard.expect("paging")
        keyboard.type("key")
        keyboard.expect("key")
        plug_in.write("typed", "")
        assert keyboard.status() == 0 and "KEY" in keyboard.shown()


def test_a_retry_does_not_run_on_what_is_left_of_a_pipe(plug_in):
    done = plug_in("run", "--retries", 1, "--", "sh", "-c", "cat; exit 1", input="once\n", status=125)
    assert done.stdout == "once\n" and "an earlier attempt has had its input" in done.stderr


@pytest.mark.parametrize("waits", [True, False])
def test_a_killed_run_leaves_no_interactive_job(plug_in, waits):
    if waits:
        plug_in.write("full", "")
    with typed(plug_in, "--env", "PS1=ready", "--", "sh") as keyboard:
        keyboard.expect("job 1 is waiting" if waits else "ready")
        os.killpg(keyboard.process.pid, signal.SIGKILL)
        assert plug_in.finish(1)["state"] == "cancelled"


def test_a_shell_that_is_stopped_is_told_why_and_does_not_sit_out_its_grace(plug_in):
    with typed(plug_in, "--grace", "1h", "--env", "PS1=ready", "--", "sh") as keyboard:
        keyboard.expect("ready")
        keyboard.type("touch half")
        keyboard.expect("touch half")
        plug_in("cancel", 1)
        keyboard.expect("the job is being stopped")
        assert plug_in.finish(1)["state"] == "cancelled"
    assert not (plug_in.folder / "half").exists()


def test_a_training_run_outlasts_its_terminal_and_then_reads_the_end_of_its_input(plug_in):
    script = "echo ready; cat; echo trained"
    with typed(plug_in, "--env", "GPUCE_TERMINAL_WAIT=5s", "--", "sh", "-c", script) as keyboard:
        keyboard.expect("ready")
        os.killpg(keyboard.process.pid, signal.SIGKILL)
        assert plug_in.output(1) == "ready\ntrained\n"
    assert "input, since its `gpuce run` was out of touch for 5s" in plug_in.show(1)["warnings"][0]


@pytest.mark.parametrize("enters", [True, False])
def test_the_list_of_a_while_read_loop_is_left_to_the_loop(draft, enters):
    gpuce = with_plug_in(draft, enters)
    gpuce.write("rates", "0.1\n0.2\n")
    loop = 'while read rate; do "$@" run -- echo $rate; done <rates'
    assert gpuce.execute("sh", "-c", loop, "sh", *gpuce.program).stdout == "0.1\n0.2\n"


def test_a_job_that_is_not_reached_ends_if_it_needs_input_and_otherwise_runs_without(plug_in):
    plug_in.write("closed", "")
    plug_in.environ["GPUCE_TERMINAL_WAIT"] = "3s"
    with typed(plug_in, "--", "sh", "-c", "test -t 0 || echo went-on") as keyboard:
        with typed(plug_in, "--", "sh") as shell:
            assert shell.status() == 125 and "its `gpuce run` was out of touch for 3s" in shell.shown()
        assert keyboard.status() == 0
        assert "went-on" in keyboard.shown() and "it had no input" in keyboard.shown()


def test_where_there_is_no_way_in_only_a_job_that_needs_input_is_refused(doorless):
    with typed(doorless, "--", "bash") as keyboard:
        assert keyboard.status() == 125 and "draft cannot give a job a terminal" in keyboard.shown()
    doorless.write("in", "data")
    with open(doorless.folder / "in") as file:
        assert "add </dev/null" in doorless("run", "--", "cat", stdin=file, input=None, status=125).stderr
    assert doorless.json("ls", "--all") == []
    with typed(doorless, "--", "sh", "-c", "echo trained") as keyboard:
        assert keyboard.status() == 0 and "trained" in keyboard.shown()


def test_input_that_comes_late_is_not_lost_in_silence(doorless):
    with doorless.start("run", "--", "sh", "-c", IDLE) as run:
        assert run.stdout.readline() == "ready\n"
        doorless.reach(1, "running")
        run.stdin.write("late")
        run.stdin.flush()
        assert any("draft cannot give it to a job" in line for line in run.stderr)
        run.terminate()
    doorless.write("full", "")
    with doorless.start("run", "--", "cat") as run:
        assert any("job 2 is waiting" in line for line in run.stderr)
        assert "cannot give a job a terminal or standard input" in run.communicate("late")[1]
    assert doorless.finish(2)["state"] == "cancelled"


@pytest.mark.lab
def test_slurm_gives_a_shell_and_a_pipe_and_takes_no_step_without_input(on_slurm):
    use_a_shell(on_slurm)
    pipe_through(on_slurm)
    steps = "squeue --steps --noheader --jobs=$SLURM_JOB_ID --format=%j; srun printenv SLURM_STEP_ID"
    alone = on_slurm("run", "--", "sh", "-c", steps, stdin=subprocess.DEVNULL, input=None)
    assert alone.stdout.split() == ["batch", "0"]


@pytest.mark.lab
def test_on_slurm_a_program_can_start_steps_and_a_killed_run_frees_its_cards(on_slurm):
    with typed(on_slurm, "--env", "PS1=ready", "--", "sh") as keyboard:
        keyboard.expect("ready")
        keyboard.type("srun echo in-a-''step\r")
        keyboard.expect("in-a-step")
        os.killpg(keyboard.process.pid, signal.SIGKILL)
        assert on_slurm.finish(1)["state"] == "cancelled"
    eventually(lambda: not on_slurm.execute("squeue", "--noheader").stdout)


@pytest.mark.lab
def test_under_the_system_daemon_slurm_gives_a_shell(folder, slurm):
    with site_on(folder, slurm, "slurm") as site:
        alice = alice_of(site, slurm)
        with typed(alice, "--on", "slurm", "--", "sh") as keyboard:
            keyboard.expect("$ ")
            keyboard.type("tty; id -un; exit 7\r")
            assert keyboard.status() == 7
            assert "/dev/pts/" in keyboard.shown() and "alice\r\n" in keyboard.shown()
