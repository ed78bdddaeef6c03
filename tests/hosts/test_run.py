"""`gpuce run` on a host's cards: its terminal, its pipes, its signals, and a cut link."""

import os
import re
import signal
import sys
import termios

import pytest

from gpuce.testing.driver import eventually
from tests.support import notlinux, shells
from tests.support.keyboard import at_keyboard

IDLE = "echo ready; while :; do sleep 0.1; done"


@pytest.fixture
def box(hosts, laptop):
    """The laptop uses its queue directly, and lacks what only Linux has."""
    laptop.program = [sys.executable, notlinux.__file__]
    laptop.environ["GPUCE_SERVER"] = "ssh://box"
    return hosts.installed("box")


def test_pipes_carry_any_bytes_apart_and_the_status_and_the_results_come_back(laptop, box):
    data = os.urandom(3 << 20)
    laptop.write("../in", data)
    script = "test -t 0 || test -t 1 || echo apart >&2; cat; echo made > out; exit 255"
    redirected = "sh", "-c", 'exec "$@" < ../in > ../got', "sh", *laptop.program
    done = laptop.execute(*redirected, "run", "--", "sh", "-c", script, status=255)
    assert (laptop.user_home / "got").read_bytes() == data
    # Only a slow machine has delays to mention.
    assert re.sub("gpuce: (on box: )?waiting for .*\n", "", done.stderr) == "apart\n"
    assert (laptop.folder / "out").read_text() == "made\n"


def test_a_terminal_there_follows_ours_and_takes_ctrl_c(laptop, box):
    script = (
        "echo on $TERM $(stty size); read line; echo got-$line; "
        'until [ "$(stty size)" = "30 100" ]; do sleep 0.1; done; echo resized; read line; echo still-$line; cat'
    )
    with at_keyboard(
        laptop, *laptop.program, "run", "--", "sh", "-c", script, env={"TERM": "vt220"}
    ) as keyboard:
        keyboard.expect("on vt220 24 80\r\n")
        keyboard.type("onx\x7fe\r")
        keyboard.expect("got-one")
        keyboard.resize(100, 30)
        keyboard.expect("resized")
        keyboard.type("\x1atwo\r")
        keyboard.expect("still-two")
        keyboard.type("\x03")
        assert keyboard.status() == 128 + signal.SIGINT
        assert termios.tcgetattr(keyboard.terminal)[3] & termios.ICANON
    assert box.there.show(1)["signal"] == signal.SIGINT


def test_signals_are_passed_on_and_ctrl_c_reaches_the_whole_group(laptop, box):
    script = """trap 'echo warned' USR1; trap : INT; echo ready; until [ -e ~/gate ]; do sleep 0.1; done
    sh -c 'echo in; exec sleep 999'; exit $?"""
    with laptop.spawn("env", "--default-signal", *laptop.program, "run", "--", "sh", "-c", script) as run:
        assert run.stdout.readline() == "ready\n"
        run.send_signal(signal.SIGUSR1)
        assert run.stdout.readline() == "warned\n"
        (box.home / "gate").touch()
        assert run.stdout.readline() == "in\n"
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130
    assert box.there.show(1)["exit_code"] == 130


def test_a_reader_that_has_had_enough_ends_the_job(laptop, box):
    with laptop.start("run", "--", "yes") as run:
        assert run.stdout.readline() == "y\n"
        run.stdout.close()
        assert run.wait() == 128 + signal.SIGPIPE


def test_a_waiting_run_says_why_and_leaves_no_job_when_it_gives_up_or_is_killed(laptop, box):
    box.there("drain", "local", "--reason", "repairs")
    assert "gave up after 0.1s" in laptop("run", "--wait-limit", "0.1s", "--", "true", status=125).stderr
    with laptop.start("run", "--", "true") as run:
        assert any("repairs" in line for line in run.stderr)
        run.kill()
    assert [box.there.finish(job)["state"] for job in (1, 2)] == ["cancelled"] * 2


def test_a_cut_link_hangs_up_on_the_job(laptop, box):
    with laptop.start("run", "--", "sh", "-c", IDLE) as run:
        assert run.stdout.readline() == "ready\n"
        box.cut(closing=True)
        assert "Job 1 gets SIGHUP" in run.communicate()[1] and run.returncode == 125
    box.mend()
    with at_keyboard(laptop, *laptop.program, "run", "--", "sh", "-c", IDLE) as keyboard:
        keyboard.expect("ready")
        box.cut(closing=True)
        assert keyboard.status() == 125
    assert [box.there.finish(job)["signal"] for job in (1, 2)] == [signal.SIGHUP] * 2


def test_on_a_host_of_the_laptops_queue_it_has_the_terminal_and_the_laptops_id(hosts, laptop):
    box = hosts.add("box")
    box.there.submit("--", "true")
    script = "test -t 0 && echo job $GPUCE_JOB_ID on $TERM; read line; echo $line > out; exit 7"
    with at_keyboard(
        laptop, *laptop.program, "run", "--on", "box", "--", "sh", "-c", script, env={"TERM": "vt220"}
    ) as keyboard:
        keyboard.expect("job 1 on vt220")
        keyboard.type("typed\r")
        assert keyboard.status() == 7 and "brought back out\r" in keyboard.shown()
    assert (laptop.folder / "out").read_text() == "typed\n"
    job = laptop.finish(1)
    assert (job["target"], job["native_id"], job["exit_code"]) == ("box", "2", 7)
    assert job["stdout_path"] is None


def test_a_run_for_a_host_that_is_out_of_reach_gives_up_at_its_limit(hosts, laptop):
    box = hosts.add("box")
    laptop("gpus", "--on", "box")
    box.cut(closing=True)
    assert "gave up" in laptop("run", "--on", "box", "--wait-limit", "0.1s", "--", "true", status=125).stderr
    box.mend()
    assert eventually(lambda: laptop.show(1)["state"] == "cancelled")


def test_whoever_keeps_pressing_ctrl_c_does_not_wait_for_a_silent_host(hosts, laptop):
    box = hosts.add("box", timeout="1h")
    laptop("gpus", "--on", "box")
    box.cut()
    with at_keyboard(laptop, *laptop.program, "run", "--on", "box", "--", "true") as keyboard:
        keyboard.expect("waiting for the daemon")
        eventually(lambda: keyboard.type("\x03") or "may be left in the queue" in keyboard.shown())
        assert keyboard.status() in (128 + signal.SIGINT, -signal.SIGINT)  # One more may meet it as it exits.


@pytest.mark.lab
def test_through_real_ssh_and_a_jump_host_it_installs_and_has_a_terminal(real_hosts):
    laptop = real_hosts.laptop
    laptop.program = [sys.executable, notlinux.__file__, "--server", "ssh://box2"]
    script = "echo size $(stty size); read line; echo $line > out; echo noted; cat"
    with at_keyboard(laptop, *laptop.program, "run", "--", "sh", "-c", script) as keyboard:
        keyboard.expect("size 24 80")
        keyboard.type("typed\r")
        keyboard.expect("noted")
        keyboard.type("\x03")
        assert keyboard.status() == 128 + signal.SIGINT
    assert (laptop.folder / "out").read_text() == "typed\n"


@pytest.mark.lab
def test_behind_a_login_node_slurm_gives_a_shell_and_a_pipe(real_hosts_and_slurm):
    real_hosts_and_slurm.add("login", on="slurm")
    shells.use_a_shell(real_hosts_and_slurm.laptop, "--on", "login")
    shells.pipe_through(real_hosts_and_slurm.laptop, "--on", "login")


@pytest.mark.lab
def test_behind_a_login_node_a_silent_link_ends_an_interactive_job(real_hosts_and_slurm):
    login, laptop = real_hosts_and_slurm.add("login", on="slurm"), real_hosts_and_slurm.laptop
    words = "--on", "login", "--env", "GPUCE_TERMINAL_WAIT=25s", "--env", "PS1=ready", "--", "sh"
    with shells.typed(laptop, *words) as keyboard:
        keyboard.expect("ready")
        keyboard.type("echo a''sleep; exec sleep 900\r")
        keyboard.expect("asleep")
        login.cut()
        job = login.there.finish(1)
        login.mend()
        assert (job["state"], job["reason"]) == ("cancelled", "its `gpuce run` was out of touch for 25s")
        assert keyboard.status() == 128 + signal.SIGTERM
        assert termios.tcgetattr(keyboard.terminal)[3] & termios.ICANON
