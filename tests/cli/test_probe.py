"""`gpuce doctor --probe` on this machine. tests/targets/test_nodes_lab.py has the batch systems."""

import signal

import pytest

from tests.support import system


def checks(findings):
    return {one["check"]: one for one in findings}


def test_a_sound_machine_passes_and_needs_no_settings(gpuce):
    gpuce.configure('[defaults]\nretries = 3\ntime = "2d"\nstdout = "all.log"\n')
    findings = gpuce.json("doctor", "--probe", "--gpus", 2)
    found = checks(findings)
    assert "8 x NVIDIA A100-SXM4-40GB (40G)" in found["driver"]["detail"]
    assert (
        "GPU 0, GPU 1" in found["devices"]["detail"]
        and str(gpuce.folder) in found["current folder"]["detail"]
    )
    assert not any("toml" in one for one in findings) and not list(gpuce.folder.glob(".gpuce-probe*"))
    (job,) = gpuce.json("ls", "--all")
    assert (job["state"], job["request"]["time"]) == ("succeeded", 300)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_it_says_why_it_waits_and_a_signal_cancels_its_job(gpuce, standin, number):
    standin.resize(1)
    standin.occupy(0)
    with gpuce.start("doctor", "--probe") as doctor:
        while "busy" not in (line := doctor.stderr.readline()):
            assert line
        doctor.send_signal(number)
        assert doctor.wait() == 128 + number
    assert [job["state"] for job in gpuce.json("ls", "--all")] == ["cancelled"]
    assert not list(gpuce.folder.glob(".gpuce-probe*"))


def test_it_gives_up_at_its_wait_limit(gpuce, standin):
    standin.resize(1)
    standin.occupy(0)
    found = checks(gpuce.json("doctor", "--probe", "--wait-limit", "1s", status=1))
    assert "gave up after 1s, when job 1 is waiting" in found["probe"]["detail"]
    assert gpuce.show(1)["state"] == "cancelled"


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
