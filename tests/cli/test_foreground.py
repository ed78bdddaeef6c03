"""`gpuce run`, in a pipe and under an interactive shell on a real terminal."""

import os
import select
import signal
import time

import psutil
import pytest

from gpuce.devices import claims
from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.jobs import alive, gated, kill, lines, open_gate, started, starts


class Terminal:
    def __init__(self, gpuce):
        self._keyboard, screen = os.openpty()
        shell = "setsid", "--ctty", "bash", "--norc", "--noediting", "+o", "history", "-i"
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], screen)
        self.shell = gpuce.spawn("env", "--default-signal", *shell, env={"TERM": "xterm"}, **streams)
        os.close(screen)
        self._unread = ""
        self.type(f"gpuce() {{ {' '.join(gpuce.program)} \"$@\"; }}; stty cols 80; PS1='[$?]> '\n")
        self.expect("[0]> ")

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def expect(self, text):
        """What was shown up to this text."""

        def probe():
            while select.select([self._keyboard], [], [], 0)[0]:
                self._unread += os.read(self._keyboard, 4096).decode(errors="replace")
            return text in self._unread

        eventually(probe, f"{text!r} on the terminal")
        shown, _, self._unread = self._unread.partition(text)
        return shown

    def close(self):
        os.close(self._keyboard)
        self.shell.wait()


@pytest.fixture
def terminal(gpuce):
    made = Terminal(gpuce)
    yield made
    made.close()


def test_the_program_reads_the_terminal_and_gets_ctrl_z_and_ctrl_c(gpuce, terminal):
    script = "test -t 0 && test -t 1 || exit 9; echo $$ > pid; while read line; do echo got-$line; done"
    terminal.type(f"gpuce run -- sh -c '{script}'\n")
    program = psutil.Process(int(lines(gpuce, "pid")[0]))
    terminal.type("one\n")
    terminal.expect("got-one")

    terminal.type("\x1a")
    terminal.expect("[148]> ")
    eventually(lambda: program.status() == psutil.STATUS_STOPPED)
    terminal.type("fg\n")
    eventually(lambda: program.status() != psutil.STATUS_STOPPED)
    terminal.type("two\n")
    terminal.expect("got-two")

    terminal.type("\x03")
    terminal.expect("[130]> ")
    assert gpuce.show(1)["signal"] == signal.SIGINT


@pytest.mark.slow
def test_ctrl_c_while_waiting_gives_up_the_place(gpuce, standin, terminal):
    standin.resize(4)
    gpuce.configure("[targets.local]\nmax_passes = 0")
    started(gpuce, gpuce.submit("--gpus", 2, *gated()))
    terminal.type("gpuce run --gpus 4 -- true\n")
    terminal.expect("needs 4 GPUs: 2 allocated, 2 free")
    terminal.expect("GPU 0 is allocated: held by job 1")
    small = gpuce.submit("--gpus", 2, "--", "true")

    terminal.type("\x1a")
    terminal.expect("[148]> ")
    time.sleep(1)  # The stop has to outlast its timer.
    terminal.type("fg\n")
    (run,) = psutil.Process(terminal.shell.pid).children()
    eventually(lambda: run.status() != psutil.STATUS_STOPPED)
    assert gpuce.show(small)["state"] == "waiting"

    terminal.type("\x03")
    terminal.expect("[130]> ")
    assert gpuce.show(2)["state"] == "cancelled"
    assert gpuce.finish(small)["state"] == "succeeded"


@pytest.mark.slow
def test_a_terminal_gets_colour_and_progress(gpuce, terminal):
    job = gpuce.submit("--name", "[bold]\x1b[2J", *gated())
    started(gpuce, job)
    terminal.type("gpuce ls\n")
    table = terminal.expect("[0]> ")
    assert "\x1b[36mrunning" in table and "[bold]\\x1b[2J" in table
    terminal.type(f"gpuce wait {job}\n")
    terminal.expect("1 running")
    open_gate(gpuce)
    terminal.expect("[0]> ")


def test_a_killed_run_leaves_its_card_held_until_the_program_ends(gpuce, standin):
    with gpuce.start("run", *gated(3)) as run:
        program, _ = started(gpuce, 1)
        run.kill()
    assert gpuce.json("gpus")[0]["state"] == "allocated" and alive(program)
    open_gate(gpuce)
    assert gpuce.finish(1)["exit_code"] == 3
    assert claims.holder(standin.uuids[0]) is None


@pytest.mark.slow
def test_a_run_that_is_killed_or_gives_up_while_waiting_leaves_no_job(gpuce):
    gpuce("drain", "local", "--reason", "repairs")
    with gpuce.start("run", "--", "true") as run:
        assert "repairs" in run.stderr.readline()
        run.kill()
    gpuce("undrain", "local")
    assert gpuce.finish(1)["state"] == "cancelled"
    gpuce("drain", "local")
    assert "gave up after 0.1s" in gpuce("run", "--wait-limit", "0.1s", "--", "true", status=125).stderr
    assert gpuce.show(2)["state"] == "cancelled"
    assert "start it again with `gpuce run`" in gpuce.refusal("retry", 2)


def test_run_outlives_its_daemon_and_passes_on_signals(gpuce):
    script = "trap 'echo warned' USR1; echo ready; while :; do sleep 0.1; done"
    with gpuce.start("run", "--", "sh", "-c", script) as run:
        assert run.stdout.readline() == "ready\n"
        gpuce.kill_daemon()
        run.send_signal(signal.SIGUSR1)
        assert run.stdout.readline() == "warned\n"
        gpuce("daemon", "stop")
        run.terminate()
        assert run.wait() == 128 + signal.SIGTERM


@pytest.mark.slow
def test_run_reports_a_killed_shepherd(gpuce):
    with gpuce.start("run", *gated()) as run:
        program, shepherd = started(gpuce, 1)
        kill(shepherd)
        assert "job 1 was lost" in run.communicate()[1]
    assert run.returncode == 125 and not alive(program)


@pytest.mark.slow
def test_a_second_run_with_the_same_key_waits_for_the_first(gpuce):
    words = "run", "--key", "once", *gated(4)
    with gpuce.start(*words) as first:
        started(gpuce, 1)
        with gpuce.start(*words) as second:
            gpuce("suspend", 1)
            gpuce("resume", 1)
            open_gate(gpuce)
            assert (first.wait(), second.wait(), starts(gpuce, 1)) == (4, 4, 1)


def test_a_closed_folder_on_the_path_does_not_hide_that_a_program_is_missing(make_driver, standin, folder):
    (closed := folder / "closed").mkdir(mode=0)
    gpuce = make_driver(standin.environ, needs.as_user(54321) if os.geteuid() == 0 else ())
    earlier = gpuce.submit("--", "true")
    words = "--after-any", earlier, "--", "no-such-program"
    said = gpuce("run", *words, env={"PATH": f"{closed}:/usr/bin"}, status=127).stderr
    assert "no such program" in said


def test_the_exit_status_tells_what_went_wrong(gpuce):
    gpuce.write("data", "")
    assert "no such program" in gpuce("run", "--", "no-such-program", status=127).stderr
    assert "Permission denied" in gpuce("run", "--", "./data", status=126).stderr
    assert "time limit" in gpuce("run", "--time", "0.1s", "--", "sleep", 100, status=143).stderr
    assert "takes no job file" in gpuce("run", "job.toml", status=125).stderr
    assert "unit" in gpuce("run", "--wait-limit", 30, "--", "true", status=125).stderr
    retried = gpuce("run", "--retries", 2, "--", "sh", "-c", "echo $GPUCE_ATTEMPT; exit 3", status=3)
    assert retried.stdout == "1\n2\n3\n"


def test_the_end_of_a_run_does_not_hang_up_on_a_group_that_no_shell_controls(gpuce):
    script = """
        sleep 900 >/dev/null 2>&1 & trap 'kill -KILL $!' EXIT; kill -STOP $!
        until grep -q '^State:.T' /proc/$!/status; do sleep 0.02; done
        "$@" run --retries 1 -- sh -c 'echo $GPUCE_ATTEMPT; test $GPUCE_ATTEMPT = 2'
        grep -c '^State:.T' /proc/$!/status
    """
    assert (
        gpuce.execute("sh", "-c", script, "sh", *gpuce.program, start_new_session=True).stdout == "1\n2\n1\n"
    )


def test_a_signal_to_the_callers_group_reaches_the_program_and_spares_its_shepherd(gpuce):
    with gpuce.start("run", "--", "sh", "-c", "echo ready; exec sleep 900", start_new_session=True) as run:
        assert run.stdout.readline() == "ready\n"
        os.killpg(run.pid, signal.SIGKILL)
    assert gpuce.finish(1)["signal"] == signal.SIGKILL
