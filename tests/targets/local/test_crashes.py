"""Real processes are killed, and no job is forgotten, started twice or reported wrongly."""

import signal

import psutil
import pytest

from gpuce.devices import claims
from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.jobs import (
    GATED,
    alive,
    gated,
    kill,
    lines,
    open_gate,
    services,
    started,
    starts,
    states,
)


def test_a_daemon_killed_with_eight_running_and_four_waiting_loses_nothing(gpuce):
    first = gpuce.sweep("--param", "n=1..8", *gated("{n}"))
    for job in first:
        started(gpuce, job)
    daemon = psutil.Process(gpuce.daemon_pid())
    jobs = first + gpuce.sweep("--param", "n=9..12", *gated("{n}"))
    kill(daemon)
    assert states(gpuce) == ["running"] * 8 + ["waiting"] * 4

    open_gate(gpuce)
    assert [job["exit_code"] for job in gpuce.json("wait", "1-12", status=1)] == jobs
    assert [starts(gpuce, job) for job in jobs] == [1] * 12
    gpuce("purge", "--all")
    gpuce.kill_daemon()
    assert gpuce.submit("--", "true") == 13


def test_a_shepherd_revives_a_killed_daemon_with_no_command_given(gpuce, standin):
    standin.resize(1)
    standin.occupy(0)
    job = gpuce.submit(*gated())
    # Each new daemon is killed as soon as it is seen, before or after it has a shepherd of its own.
    for _ in range(3):
        kill(*eventually(lambda: services(gpuce, "daemon"), "a new daemon"))
    standin.vacate(0)
    program, _ = started(gpuce, job)

    # A daemon that a working shepherd started is no part of that shepherd's job.
    kill(*services(gpuce, "daemon"))
    later = gpuce.submit(*gated())
    open_gate(gpuce)
    lines(gpuce, f"started.{later}")
    assert not alive(program)
    assert gpuce.finish(job)["state"] == "succeeded"


@pytest.mark.slow
def test_a_stopped_daemon_stays_away_and_its_jobs_go_on(gpuce, standin):
    standin.resize(1)
    running, waiting = gpuce.sweep("--param", "n=5,0", *gated("{n}"))
    started(gpuce, running)
    assert "stopped the daemon" in gpuce("daemon", "stop").stdout
    open_gate(gpuce)
    eventually(lambda: not services(gpuce, "shepherd"), "the shepherds to leave")
    assert gpuce.daemon_pid() is None
    assert starts(gpuce, waiting) == 0
    assert [job["exit_code"] for job in gpuce.json("wait", running, waiting, status=1)] == [5, 0]


def test_an_order_that_a_paused_shepherd_takes_too_late_does_not_run(gpuce, standin):
    gpuce("ls")
    (paused,) = eventually(lambda: services(gpuce, "shepherd"))
    paused.suspend()
    try:
        job = gpuce.submit(*gated())
        gpuce.reach(job, "running")
        gpuce.kill_daemon()
        gpuce("ls")
        _, shepherd = started(gpuce, job)
        assert shepherd != paused
    finally:
        paused.resume()
    eventually(lambda: not alive(paused), "the late shepherd to leave")
    open_gate(gpuce)
    ended = gpuce.finish(job)
    assert (ended["state"], ended["attempts"], starts(gpuce, job)) == ("succeeded", 1, 1)
    assert claims.holder(standin.uuids[0]) is None


@pytest.mark.slow
def test_a_suspend_that_comes_with_the_order_stops_the_program(gpuce):
    gpuce("ls")
    (shepherd,) = eventually(lambda: services(gpuce, "shepherd"))
    shepherd.suspend()
    try:
        job = gpuce.submit("--", "sleep", 1000)
        gpuce.reach(job, "running")
        gpuce("suspend", job)
    finally:
        shepherd.resume()
    eventually(lambda: psutil.STATUS_STOPPED in [child.status() for child in shepherd.children()])


def test_the_survivors_of_a_killed_shepherd_are_ended_before_the_job_is_lost(gpuce, standin):
    standin.resize(1)
    children = (
        "setsid sleep 1000 & echo $! >> children; env -i sleep 1000 & echo $! >> children; "
        "sh -c 'trap \"\" TERM; echo $$ >> children; exec sleep 1000' & "
        "sleep 1.2; "  # By then they count as helpers.
    )
    job = gpuce.submit("--grace", "0.5s", "--retries", 3, "--", "sh", "-c", children + GATED, "gate", 0)
    program, shepherd = started(gpuce, job)
    survivors = [program, *(psutil.Process(int(pid)) for pid in lines(gpuce, "children", 3))]
    kill(shepherd)
    lost = gpuce.finish(job)
    assert not any(map(alive, survivors))
    assert (lost["state"], lost["exit_code"], lost["attempts"]) == ("lost", None, 1)
    assert "shepherd was killed" in lost["reason"]

    open_gate(gpuce)
    gpuce("retry", job)
    assert (gpuce.finish(job)["state"], starts(gpuce, job)) == ("succeeded", 2)


@pytest.mark.slow
def test_survivors_hold_their_card_and_are_found_by_a_later_daemon(gpuce, standin):
    job = gpuce.submit(*gated())
    program, shepherd = started(gpuce, job)
    gpuce("daemon", "stop")
    kill(shepherd)
    assert claims.holder(standin.uuids[0]) is not None
    assert gpuce.finish(job)["state"] == "lost"
    assert not alive(program)
    assert claims.holder(standin.uuids[0]) is None


def test_a_shepherd_that_is_told_to_end_stops_its_job_and_says_so(gpuce):
    job = gpuce.submit(*gated())
    started(gpuce, job)[1].terminate()
    ended = gpuce.finish(job)
    assert (ended["state"], ended["reason_code"], ended["signal"]) == ("failed", "terminated", signal.SIGTERM)


def test_a_truncated_receipt_makes_the_job_lost_and_it_does_not_run_again(gpuce):
    job = gpuce.submit(*gated())
    _, shepherd = started(gpuce, job)
    gpuce("daemon", "stop")
    open_gate(gpuce)
    eventually(lambda: not alive(shepherd))
    (receipt,) = gpuce.home.glob("submissions/*/*/*.taken")
    receipt.write_bytes(receipt.read_bytes()[:-40])
    ended = gpuce.finish(job)
    assert (ended["state"], starts(gpuce, job)) == ("lost", 1)
    assert "receipt is damaged" in ended["reason"]


def test_after_a_reboot_running_jobs_are_lost_and_waiting_ones_run(gpuce, standin):
    needs.root()
    needs.programs("unshare", "mount")
    standin.resize(1)
    running, waiting = gpuce.sweep("--param", "n=0,0", *gated("{n}"))
    program, shepherd = started(gpuce, running)
    gpuce("daemon", "stop")
    kill(shepherd, program)
    # A power cut can take with it the mark that the attempt was taken.
    (mark,) = gpuce.home.glob("submissions/*/*/*.taken")
    mark.unlink()

    boot_id = gpuce.write("boot_id", "another boot\n")
    script = f'mount --bind {boot_id} /proc/sys/kernel/random/boot_id && exec "$@"'
    gpuce.prefix = ["unshare", "--mount", "sh", "-c", script, "sh"]
    open_gate(gpuce)
    lost, ran = gpuce.json("wait", running, waiting, status=1)
    assert (lost["state"], lost["reason"]) == ("lost", "the machine restarted while it ran")
    assert (ran["state"], starts(gpuce, running)) == ("succeeded", 1)
