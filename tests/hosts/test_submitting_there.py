"""The agent makes a job of what has travelled."""

import os

import pytest

from gpuce.agent.setup import after_setup
from gpuce.api import calls
from gpuce.api.agent import PREVIEW_THERE, SUBMIT_THERE
from gpuce.connections.opening import open_host
from gpuce.connections.travel import live
from gpuce.model.errors import Refused
from gpuce.submitting import submission
from tests.support.travel import files_in, write

LOGIN = {"PATH": "/usr/bin:/bin", "HOME": "/"}


def travelling(sent, command, **fields):
    nothing = dict.fromkeys(["table", "lines", "sandbox", "script", "vo", "commit", "batch"])
    job = {"copy": sent.copy, "folder": sent.folder, "command": command, "options": {"gpus": 0}, "params": {}}
    return job | nothing | {"variables": [], "foreground": False, "nonce": "n" * 32} | fields


@pytest.fixture
def connect(hosts, monkeypatch):
    host = hosts.installed("box")
    monkeypatch.chdir(hosts.laptop.folder)
    environ = os.environ | hosts.laptop.environ | {"ONLY_HERE": "laptop"}
    return lambda *lines: open_host(
        host.address, environ, {"setup": list(lines), "folders": {}, "workdir": None}, 60, True
    )


def send(connection, command, **options):
    return live.send_project(connection, submission(connection.environ, command=command, options=options))


def ended(connection, number):
    while not connection.wait([str(number)], 30)["done"]:
        pass
    return connection.show(number)


def test_a_sweep_runs_in_the_copy_with_the_hosts_variables(connect, laptop):
    write(laptop.folder, {"in": "sent"})
    command = ["sh", "-c", "echo $(cat ../../in) $A $B $ONLY_HERE > out"]
    with connect("echo noise; read line || true", "export A=set-up") as connection:
        sent = send(connection, command, cwd="runs/{n}")
        job = travelling(sent, command, params={"n": "1,2"}, options={"gpus": 0, "env": ["B=named"]})
        first = connection.call(SUBMIT_THERE, job)["id"]
        jobs = [ended(connection, first + place) for place in (0, 1)]
        assert len(live.fetch_results(connection, jobs[0]).paths) == 2
        assert files_in(laptop.folder / "runs") == dict.fromkeys(["1/out", "2/out"], "sent set-up named\n")
        for one in jobs:
            assert os.path.isdir(one["cwd"])
            connection.control("purge", calls.job_filter([str(one["id"])]))
            live.forget(connection, one)
        assert not os.path.exists(jobs[0]["cwd"])


def test_a_failing_setup_line_refuses_a_job_but_not_a_repeat(connect):
    with connect() as connection:
        sent = send(connection, ["true"])
        first = connection.call(SUBMIT_THERE, travelling(sent, ["true"]))
    with connect("true", "echo no such module >&2; false") as connection:
        assert connection.call(SUBMIT_THERE, travelling(sent, ["true"]))["id"] == first["id"]
        for row in SUBMIT_THERE, PREVIEW_THERE:
            with pytest.raises(Refused, match="false` failed with status 1: no such module"):
                connection.call(row, travelling(sent, ["true"], nonce="m" * 32))


def test_a_job_from_the_home_folder_has_an_empty_copy_and_a_folder_of_its_own(connect, laptop, monkeypatch):
    write(laptop.user_home, {"diary": "private"})
    monkeypatch.chdir(laptop.user_home)
    command = ["sh", "-c", "ls -A > ../list; mv ../list ."]
    with connect() as connection:
        sent = send(connection, command)
        assert "runs in an empty folder" in sent.warnings[0]
        job = ended(connection, connection.call(SUBMIT_THERE, travelling(sent, command))["id"])
        live.fetch_results(connection, job)
    assert files_in(laptop.user_home / f"job-{job['id']}") == {"list": ""}


def test_setup_lines_share_one_shell_and_need_not_wait_for_what_they_start(tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    variables = after_setup(['f() { export A="it\'s $1"; } # comment', "f here", f"cat {gate} &"], LOGIN)
    gate.write_text("")
    assert variables["A"] == "it's here"


@pytest.mark.parametrize(
    ("line", "seconds", "words"),
    [
        ("sleep 600", 0.2, "had not ended"),
        ("exit", 60, "`exit` ended the shell"),
        ("if", 60, "`if` failed.*syntax"),
    ],
)
def test_a_setup_line_that_does_not_come_back_is_refused(line, seconds, words):
    with pytest.raises(Refused, match=words):
        after_setup([line], LOGIN, seconds)
