import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

from gpuce import Client, Refused
from gpuce.testing.driver import eventually


@pytest.fixture
def client(gpuce, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GPUCE_", "CUDA_"))]:
        monkeypatch.delenv(name)
    for name, value in gpuce.environ.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(gpuce.folder)
    return Client()


def test_submit_wait_and_read(client, standin):
    standin.occupy(0)
    assert [gpu.state for gpu in client.gpus()] == ["busy"] + ["free"] * 7
    command = ["sh", "-c", "echo $0 $1 $RATE; echo trouble >&2; exit 3", Path("a/b"), 2]
    job = client.submit(command, gpus=2, time="1h", env={"RATE": 0.5}, name="first")
    (ended,) = client.wait(job)
    assert (ended.done, ended.state, ended.exit_code) == (True, "failed", 3)
    assert [gpu["index"] for gpu in ended.gpus] == [1, 2] and ended.usage.gpu_seconds > 0
    assert ended.ended_at - ended.submitted_at > timedelta(0)
    assert client.logs(job) == ("a/b 2 0.5\n", "trouble\n")
    assert client.jobs(name="first") == client.jobs(state="failed") == [ended]


def test_sweeps_dependencies_timeouts_and_cancels(client):
    blocker = client.submit(["sleep", 1000])
    jobs = client.sweep(["echo", "{a}", "{b}"], {"a": range(2), "b": ["x,y"]}, after_any=blocker)
    with pytest.raises(TimeoutError):
        client.wait(jobs, timeout=0.05)
    client.cancel(blocker)
    assert [client.logs(job).stdout for job in client.wait(reversed(jobs))] == ["1 x,y\n", "0 x,y\n"]
    assert client.job(blocker.id).state == "cancelled"
    assert client.wait([]) == []


def test_threads_share_a_client_that_outlives_its_daemon(client, gpuce):
    with ThreadPoolExecutor(4) as threads:
        jobs = list(threads.map(lambda n: client.submit(["echo", n]), range(8)))
    gpuce.kill_daemon()
    assert [client.logs(job).stdout for job in client.wait(jobs)] == [f"{n}\n" for n in range(8)]


@pytest.mark.slow
def test_wrong_calls_are_refused(client):
    for call, message in [
        (lambda: client.submit("python train.py"), "list of words"),
        (lambda: client.submit(Path("train.sh")), "list of words"),
        (lambda: client.submit(["true"], gpu_modell="a100"), "did you mean gpu_model"),
        (lambda: client.submit(["true"], time=60), "with a unit"),
        (lambda: client.submit(["true"], gpus=9), "this machine has"),
        (lambda: client.sweep(["echo", "{n}"], {"n": itertools.count()}), "at most 1,000,000"),
        (lambda: client.cancel(5), "no job 5"),
        (lambda: client.wait(5), "no job 5"),
        (lambda: client.wait("sweep:5"), "neither a Job nor"),
        (lambda: client.cancel(None), "neither a Job nor"),
        (lambda: client.cancel(1.9), "neither a Job nor"),
        (lambda: client.cancel(True), "neither a Job nor"),
        (lambda: client.wait([], timeout="1m"), "number of seconds"),
        (lambda: client.sweep(["echo", "{n}"], ["n=1,2"]), "params is a dictionary"),
        (lambda: client.purge(), "which jobs"),
        (lambda: client.purge(older_than=30), "with a unit"),
        (lambda: client.purge(older_than="soon"), "older_than"),
        (lambda: client.why(5), "no job 5"),
        (lambda: client.usage(by="colour"), "choose from"),
        (lambda: client.jobs(state=["failed", "lost"]), "state is one word"),
    ]:
        with pytest.raises(Refused, match=message):
            call()


def test_home_and_pretend_choose_the_queue(client, gpuce, monkeypatch):
    monkeypatch.setenv("GPUCE_HOME", "/nonexistent")
    try:
        assert [gpu.model for gpu in Client(home=gpuce.home, pretend=2).gpus()] == ["Pretend GPU"] * 2
    finally:
        gpuce("--pretend", 2, "daemon", "stop")


def test_every_control_and_why(client, standin):
    standin.resize(1)
    running, waiting = (client.submit(["sleep", 1000], priority=priority) for priority in (1, 0))
    eventually(lambda: client.job(running).state == "running")
    explained = client.why(waiting)
    assert explained.reason_code == "devices" and f"job {running.id}" in explained.details[0]

    both = [running, waiting]
    for control, states in [
        (client.hold, ["running", "held"]),
        (client.suspend, ["suspended", "held"]),
        (client.release, ["suspended", "waiting"]),
        (client.resume, ["running", "waiting"]),
    ]:
        assert control(both) == 1
        eventually(lambda states=states: [job.state for job in client.jobs()] == states)
    with pytest.raises(Refused, match="cannot retry job 1"):
        client.retry(running)
    assert client.retry([running]) == client.purge([]) == 0

    assert client.cancel(waiting) == client.retry(waiting) == 1
    events = client.job(waiting).events
    assert events[0] == (waiting.submitted_at, "submitted") and "retry" in [event for _, event in events]
    assert client.cancel(both) == 2
    client.wait(both)
    assert client.purge(both) == 2 and client.jobs() == []


def test_usage_and_purging_by_age(client, gpuce):
    first, _ = client.wait(client.sweep(["echo", "{n}"], {"n": range(2)}))
    report = client.usage(by=["model", "month"], since="1d")
    assert client.usage(by="model,month", since=first.submitted_at)["rows"] == report["rows"]
    printed = gpuce.json("usage", "--by", "model,month", "--since", "1d")
    assert (report["rows"], report["total"]) == (printed["rows"], printed["total"])
    assert report["total"]["jobs"] == 2 and client.usage(until="2001-01")["rows"] == []

    unfinished = client.submit(["sleep", 1000])
    assert client.purge(older_than="1h") == 0
    assert client.purge(older_than="0s") == 2
    assert [job.id for job in client.jobs()] == [unfinished.id]
