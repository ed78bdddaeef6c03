"""`gpuce doctor --probe` on this machine. tests/targets/test_nodes_lab.py has the batch systems."""

import signal

import pytest

from gpuce.testing.driver import eventually
from tests.support import system


def checks(findings):
    return {one["check"]: one for one in findings}


def assert_nothing_is_left(gpuce):
    assert gpuce.json("ls", "--all") == [] and not list(gpuce.folder.glob(".gpuce-probe*"))
    eventually(lambda: not list(gpuce.home.glob("submissions/*/*")), "the job's files to go")


def test_a_sound_machine_passes_and_needs_no_settings(gpuce):
    gpuce.configure('[defaults]\ncwd = "/"\n')
    findings = gpuce.json("doctor", "--probe", "--gpus", 2)
    found = checks(findings)
    assert "8 x NVIDIA A100-SXM4-40GB (40G)" in found["driver"]["detail"]
    assert (
        "GPU 0, GPU 1" in found["devices"]["detail"]
        and str(gpuce.folder) in found["current folder"]["detail"]
    )
    assert not any("toml" in one for one in findings)
    assert_nothing_is_left(gpuce)


def test_a_job_that_fails_is_not_retried_and_its_last_words_are_shown(gpuce):
    gpuce.configure("[defaults]\nretries = 3\n")
    shell = gpuce.write(
        "sh", f"#!/bin/sh\necho ran >>{gpuce.folder}/runs; echo no licence >&2; exit 3\n", 0o755
    )
    found = checks(gpuce.json("doctor", "--probe", env={"PATH": str(shell.parent)}, status=1))
    assert "status 3; it said: no licence" in found["probe"]["detail"]
    assert (gpuce.folder / "runs").read_text() == "ran\n"
    assert_nothing_is_left(gpuce)


def test_the_users_usual_log_files_are_left_alone(gpuce):
    gpuce.configure('[defaults]\nstdout = "all.log"\nstderr = "{id}.log"\n')
    assert checks(gpuce.json("doctor", "--probe"))["python"]["status"] == "ok"
    assert not list(gpuce.folder.glob("*.log"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_it_says_why_it_waits_and_a_signal_cancels_its_job(gpuce, standin, number):
    standin.resize(1)
    standin.occupy(0)
    gpuce.configure('[defaults]\ntime = "2d"\n')
    with gpuce.start("doctor", "--probe") as doctor:
        while "busy" not in (line := doctor.stderr.readline()):
            assert line
        assert gpuce.show(1)["request"]["time"] == 300
        doctor.send_signal(number)
        assert doctor.wait() == 128 + number
    assert_nothing_is_left(gpuce)


def test_it_gives_up_at_its_wait_limit(gpuce, standin):
    standin.resize(1)
    standin.occupy(0)
    found = checks(gpuce.json("doctor", "--probe", "--wait-limit", "1s", status=1))
    assert "gave up after 1s, when job 1 is waiting" in found["probe"]["detail"]
    assert_nothing_is_left(gpuce)


def test_what_cannot_be_probed_is_named(gpuce):
    assert "add --probe" in gpuce.refusal("doctor", "--queue", "gpu")
    assert "--gpus" in gpuce.refusal("doctor", "--probe", "--gpus", "many")
    assert "leave out --server" in gpuce.refusal("--server", "https://127.0.0.1:1", "doctor", "--probe")
    found = checks(gpuce.json("doctor", "--probe", "--queue", "gpu", status=1))
    assert "cannot honour --queue" in found["probe"]["detail"] and gpuce.json("ls", "--all") == []


def test_under_the_system_daemon(folder, standin):
    with system.running(folder, environ=standin.environ) as site:
        found = checks(site.user("daemon").json("doctor", "--probe", status=None))
        assert [found[check]["status"] for check in ("probe", "current folder", "devices")] == ["ok"] * 3
