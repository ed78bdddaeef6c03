"""A command that is kept waiting says for what."""

import os
import socket
import threading

import psutil
import pytest

from gpuce.connections import delays
from gpuce.connections.local import SocketConnection
from gpuce.testing.driver import eventually
from tests.support.jobs import alive, gated, host_folder, open_gate, started


def stop(process):
    process.suspend()
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)


@pytest.fixture
def short_silence(monkeypatch):
    monkeypatch.setattr(delays, "SILENT_SECONDS", 0.05)
    monkeypatch.setattr(delays, "_said", set())


def test_a_stopped_daemon_is_named_and_daemon_stop_ends_it(gpuce):
    job = gpuce.submit(*gated(3))
    started(gpuce, job)
    stop(daemon := psutil.Process(gpuce.daemon_pid()))
    commands = [gpuce.start(*words.split()) for words in ("ls", "submit -- true", "daemon status")]
    for command in commands:
        assert f"(pid {daemon.pid}) is stopped" in command.communicate()[1] and command.returncode == 1

    assert f"stopped the daemon (pid {daemon.pid})" in gpuce("daemon", "stop").stdout
    assert not alive(daemon)
    open_gate(gpuce)
    assert gpuce.finish(job)["exit_code"] == 3
    assert [one["id"] for one in gpuce.json("ls", "--all")] == [job]


def test_a_command_under_way_names_a_stopped_daemon_and_outlasts_it(gpuce):
    with gpuce.start("run", *gated(3)) as run:
        started(gpuce, 1)
        stop(daemon := psutil.Process(gpuce.daemon_pid()))
        try:
            open_gate(gpuce)
            eventually(lambda: f"(pid {daemon.pid}) is stopped" in run.stderr.readline())
        finally:
            daemon.resume()
        assert run.wait() == 3 and "is stopped" not in run.stderr.read()


def test_a_slow_daemon_is_named_once(gpuce, short_silence, capsys):
    """This process stands in for the daemon, and answers each call only after two silences."""
    host_folder(gpuce).mkdir(parents=True)
    with socket.create_server(str(host_folder(gpuce) / "socket"), family=socket.AF_UNIX) as listener:
        asked, say_once = threading.Semaphore(0), delays.say_once

        def serve():
            with listener.accept()[0] as client, client.makefile("rb") as requests:
                for _ in requests:
                    asked.acquire(), asked.acquire()
                    client.sendall(b'{"result": "late"}\n')

        (server := threading.Thread(target=serve)).start()
        with SocketConnection(gpuce.environ) as connection, pytest.MonkeyPatch.context() as patch:
            patch.setattr(delays, "say_once", lambda message: (say_once(message), asked.release()))
            assert [connection.show(1), connection.show(1)] == ["late", "late"]
        server.join()
    assert capsys.readouterr().err.count(f"waiting for the daemon (pid {os.getpid()})") == 1


def test_the_time_that_a_wait_asks_for_is_no_delay(gpuce, capsys):
    job = gpuce.submit(*gated())
    with SocketConnection(gpuce.environ) as connection:
        connection.show(job)
        capsys.readouterr()
        assert not connection.wait([str(job)], delays.SILENT_SECONDS + 0.5)["done"]
    assert capsys.readouterr().err == ""


def test_a_state_folder_that_does_not_answer_is_named(gpuce):
    # Opening a pipe blocks as a stalled file server does.
    host_folder(gpuce).mkdir(parents=True)
    os.mkfifo(pipe := host_folder(gpuce) / "socket")
    with gpuce.start("ls") as ls:
        try:
            said = ls.stderr.readline()
        finally:
            with open(pipe, "w"):
                pipe.unlink()
        assert f"waiting for the file system of the state folder {gpuce.home}" in said
        assert ls.communicate()[0] == "no jobs\n"
