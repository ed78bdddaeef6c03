import pytest

from gpuce import Client
from gpuce.testing.driver import eventually
from tests.support import jobs

# Job n ends, with the status in the file `gate.n`, once that is there.
STAGE = "--", "sh", "-c", 'until [ -s gate.{n} ]; do sleep 0.1; done; exit "$(cat gate.{n})"'
ECHO = "--", "echo", "{n}"


def test_each_job_waits_for_the_one_at_its_place(gpuce):
    train = gpuce.sweep("--param", "n=1..3", *STAGE)
    test = gpuce.sweep("--param", "n=1..3", "--after-each", f"sweep:{train[0]}", *ECHO)
    reasons = [job["reason"] for job in gpuce.json("ls", f"sweep:{test[0]}")]
    assert reasons == [f"waits for job {job}" for job in train]
    gpuce.write("gate.2", "0")
    assert gpuce.output(test[1]) == "2\n"
    gpuce.kill_daemon()
    gpuce.write("gate.3", "1")
    assert f"job {train[2]}" in gpuce.finish(test[2])["reason"]
    assert gpuce.show(test[0])["state"] == "waiting"

    assert f"needs job {train[2]}" in gpuce.refusal("retry", test[2])
    (gpuce.folder / "gate.3").unlink()
    gpuce("retry", train[2], test[2])
    assert gpuce.show(test[2])["reason"] == f"waits for job {train[2]}"
    gpuce.write("gate.3", "0")
    assert gpuce.output(test[2]) == "3\n"


def test_it_goes_with_after_and_with_jobs_that_have_ended(gpuce):
    gpuce.write("gate.1", "0")
    gpuce.write("gate.2", "1")
    train = gpuce.sweep("--param", "n=1..3", *STAGE)
    eventually(lambda: jobs.states(gpuce)[:2] == ["succeeded", "failed"])
    common = gpuce.submit(*jobs.gated())
    test = gpuce.sweep("--param", "n=1..3", "--after-each", "1-3", "--after", common, *ECHO)
    assert jobs.states(gpuce, f"sweep:{test[0]}") == ["waiting", "cancelled", "waiting"]
    jobs.open_gate(gpuce)
    assert gpuce.output(test[0]) == "1\n"
    assert gpuce.show(test[2])["reason"] == f"waits for job {train[2]}"


@pytest.mark.parametrize("values", ["n=1..2", "n=1..4"])
def test_the_sweeps_must_be_of_one_size(gpuce, values):
    gpuce.sweep("--param", "n=1..3", *ECHO)
    assert "has 3 jobs" in gpuce.refusal("submit", "--param", values, "--after-each", "sweep:1", *ECHO)


def test_python_takes_a_sweeps_jobs(gpuce):
    client = Client(home=gpuce.home, pretend=2)
    try:
        first = client.sweep(["test", "{n}", "=", "2"], {"n": [1, 2]})
        second = client.sweep(["echo", "{n}"], {"n": [1, 2]}, after_each=first)
        assert [job.state for job in client.wait(second)] == ["cancelled", "succeeded"]
    finally:
        gpuce("--pretend", 2, "daemon", "stop")
