"""Warnings, stops and leftovers, with real shells and processes."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from gpuce.shepherd import leftovers
from gpuce.testing.driver import eventually
from tests.support.jobs import kill, lines, open_gate, services
from tests.support.marks import slow_after

TRAINER = f"{sys.executable} {Path(__file__).parents[1]}/support/trainer.py"
WRAPPERS = [
    "{}; echo next >> course",
    "trap 'echo cleared' EXIT; {} | cat; echo next >> course",
    "printf 'all:\\n\\tcd . && {} && echo next >> course\\n\\techo next >> course' > Makefile; make",
    "seq 2 | xargs -I@ {}",
    "timeout 900 {}; echo next >> course",
    "trap 'kill 0' EXIT; {}; echo next >> course",
]


def submit(gpuce, script, *options):
    return gpuce.submit(*options, "--", "bash", "-c", script)


@pytest.mark.parametrize("wrapper", slow_after(1, WRAPPERS))
def test_a_wrapped_trainer_saves_on_a_cancel_and_its_wrapper_goes_no_further(gpuce, wrapper):
    job = submit(gpuce, wrapper.format(f"{TRAINER} SIGTERM"), "--grace", "1h")
    lines(gpuce, "course")
    gpuce("suspend", job)
    gpuce("cancel", job)
    assert gpuce.reach(job, "cancelled")["warnings"] == []
    assert lines(gpuce, "course") == ["up", "saved on SIGTERM"]
    assert "saving" in gpuce("logs", job).stdout


@pytest.mark.slow
def test_a_trainer_whose_shepherd_is_killed_saves_too(gpuce):
    job = submit(gpuce, WRAPPERS[0].format(f"{TRAINER} SIGTERM"), "--grace", "1h")
    lines(gpuce, "course")
    kill(*services(gpuce, "shepherd"))
    gpuce.reach(job, "lost")
    assert lines(gpuce, "course") == ["up", "saved on SIGTERM"]


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS[:4])
def test_the_warning_reaches_a_wrapped_trainer(gpuce, wrapper):
    job = submit(gpuce, wrapper.format(f"{TRAINER} SIGUSR1"), "--time", "2h", "--signal", "USR1@1h")
    lines(gpuce, "course")
    # The warning falls due only now that the trainer has its handler.
    gpuce("update", job, "--time", "3600.1s")
    assert lines(gpuce, "course", 2) == ["up", "saved on SIGUSR1"]
    shown = gpuce.show(job)
    assert (shown["state"], shown["warnings"]) == ("running", [])


def test_a_warning_that_nothing_catches_kills_nothing(gpuce):
    script = "until [ -e gate ]; do sleep 0.1; done"
    job = submit(gpuce, script, "--time", "1h", "--signal", "USR1@3599s")
    (warning,) = eventually(lambda: gpuce.show(job)["warnings"])
    assert "SIGUSR1 was not sent" in warning
    open_gate(gpuce)
    assert gpuce.finish(job)["state"] == "succeeded"


@pytest.mark.slow
def test_run_passes_a_request_for_a_checkpoint_through_a_wrapper(gpuce):
    with gpuce.start("run", "--", "bash", "-c", WRAPPERS[0].format(f"{TRAINER} SIGUSR1 SIGTERM")) as run:
        lines(gpuce, "course")
        run.send_signal(signal.SIGUSR1)
        lines(gpuce, "course", 2)
        run.terminate()
        assert run.wait() == 128 + signal.SIGTERM
    assert lines(gpuce, "course") == ["up", "saved on SIGUSR1", "saved on SIGTERM"]


@pytest.mark.slow
def test_a_wrappers_trap_runs_to_its_end_after_the_trainer(gpuce):
    trap = "trap 'sleep 1 && echo copied >> course; exit' TERM"
    job = submit(gpuce, f"{trap}; {TRAINER} SIGTERM", "--grace", "1h")
    lines(gpuce, "course")
    gpuce("cancel", job)
    gpuce.reach(job, "cancelled")
    assert lines(gpuce, "course") == ["up", "saved on SIGTERM", "copied"]


@pytest.mark.slow
def test_a_wrappers_exit_trap_runs_after_the_trainer_has_saved(gpuce):
    job = submit(gpuce, f"trap 'echo copied >> course' EXIT; {TRAINER} SIGTERM", "--grace", "1h")
    lines(gpuce, "course")
    gpuce("cancel", job)
    gpuce.reach(job, "cancelled")
    assert lines(gpuce, "course") == ["up", "saved on SIGTERM", "copied"]


@pytest.mark.slow
def test_a_wrappers_exit_trap_runs_even_if_its_program_does_not_stop(gpuce):
    stubborn = "import signal, time; signal.signal(15, print); print(flush=True); time.sleep(900)"
    script = f"trap 'echo cleared >> course' EXIT; {sys.executable} -c '{stubborn}' > course"
    job = submit(gpuce, script, "--grace", "10s")
    lines(gpuce, "course")
    gpuce("cancel", job)
    gpuce.reach(job, "cancelled")
    assert "cleared" in lines(gpuce, "course")


def test_what_outlasts_the_grace_is_killed_and_named(gpuce):
    job = submit(gpuce, "trap '' TERM; sleep 900 & sleep 900 & echo up > course; wait", "--grace", "1s")
    lines(gpuce, "course")
    gpuce("cancel", job)
    (warning,) = gpuce.reach(job, "cancelled")["warnings"]
    assert "grace of 1s: bash, sleep (2 processes)" in warning


def test_a_script_whose_last_act_is_to_start_its_work_fails(gpuce):
    job = submit(gpuce, f"tail -f /dev/null & sleep 1.2; nohup {TRAINER} > log 2>&1 &")
    dependant = gpuce.submit("--after", job, "--", "true")
    shown = gpuce.finish(job)
    assert (shown["state"], shown["reason_code"], shown["exit_code"]) == ("failed", "left_running", 0)
    assert "trainer.py" in shown["reason"] and "`wait`" in shown["reason"] and "tail" not in shown["reason"]
    assert shown["warnings"] == ["gpuce ended what the program left running: tail"]
    assert gpuce.finish(dependant)["reason_code"] == "dependency"
    assert "`wait`" in gpuce("run", "--", "sh", "-c", "sleep 900 &", status=125).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "ending", "left"),
    [
        ("sleep 900 & sleep 1.2", None, "sleep"),
        ("while :; do sleep 900 & sleep 1.2; touch gate; done & until [ -e gate ]; do :; done", None, "bash"),
        ("setsid sleep 900 &", None, "sleep"),
        ("sleep 900 & exit 3", "exit_code", "sleep"),
        ("exec > >(sleep 0.4; cat); echo late", None, None),
    ],
)
def test_a_helper_is_ended_and_named_and_fails_nothing(gpuce, script, ending, left):
    shown = gpuce.finish(submit(gpuce, script))
    assert shown["reason_code"] == ending
    assert [left in warning for warning in shown["warnings"]] == [True] * bool(left)


@pytest.mark.slow
def test_leftovers_are_not_judged_while_the_job_is_suspended(gpuce):
    # The program exits when its job is suspended, since a process outside the job lets it alone go on.
    job = submit(gpuce, "sleep 900 & echo $$ $! > pids; until [ -e gate ]; do :; done")
    program, left = map(int, lines(gpuce, "pids")[0].split())
    gpuce("suspend", job)
    eventually(lambda: {psutil.Process(pid).status() for pid in (program, left)} == {psutil.STATUS_STOPPED})
    open_gate(gpuce)
    os.kill(program, signal.SIGCONT)
    eventually(lambda: not psutil.pid_exists(program))
    time.sleep(leftovers.PATIENCE_SECONDS + 1)
    assert psutil.Process(left).status() == psutil.STATUS_STOPPED
    gpuce("resume", job)
    gpuce.finish(job)
    assert not psutil.pid_exists(left)


MONITOR = "while :; do sleep 3; done"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shell", "script", "ending"),
    [
        ("bash", f"{MONITOR} & sleep 3.2; kill $!", None),
        ("sh", f"sh -c '{MONITOR}' & trap 'kill $!' EXIT; sleep 3.2", None),
        ("bash", f"{MONITOR} & sleep 3.2; kill $!; sleep 900 &", "left_running"),
        ("bash", "(sleep 900; echo work) & sleep 1.2; kill $!; (sleep 900; echo work) &", "left_running"),
        ("sh", "sleep 900 & sleep 1.2; kill $!; sleep 900 &", "left_running"),
    ],
)
def test_the_sleep_of_a_loop_that_was_killed_is_no_work_but_any_other_is(gpuce, shell, script, ending):
    assert gpuce.finish(gpuce.submit("--", shell, "-c", script))["reason_code"] == ending


@pytest.mark.slow
def test_a_process_that_left_the_session_is_work_if_it_uses_the_card(gpuce, standin):
    standin.resize(1)
    # The card is given its process from inside the job, so that this is done by the time that it exits.
    occupy = f'echo "proc on={standin.uuids[0]} pid=$! mem=4096" >> {standin.table}'
    assert gpuce.finish(submit(gpuce, f"setsid sleep 900 & {occupy}"))["reason_code"] == "left_running"
