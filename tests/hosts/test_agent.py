"""Calls to a host's queue through its agent, behind the stand-in for ssh."""

import io
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuce import __version__
from gpuce.agent.login import login_environ
from gpuce.api import calls
from gpuce.api.calls import Call, NoParams
from gpuce.connections.local import SocketConnection
from gpuce.connections.opening import open_host
from gpuce.connections.ssh.connection import SshConnection
from gpuce.connections.ssh.failures import AgentMissing
from gpuce.connections.ssh.messages import pack
from gpuce.connections.ssh.openssh import OpenSsh
from gpuce.connections.ssh.wire import MARKER
from gpuce.model.errors import NotFound, Unreachable
from gpuce.testing.driver import eventually
from tests.hosts.test_wire import frame
from tests.support import needs
from tests.support.service import serving

PATIENT = 120


@pytest.fixture
def box(hosts):
    return hosts.installed("box")


@pytest.fixture
def connection(box, laptop):
    with open_host(box.address, os.environ | laptop.environ, None, PATIENT, True, "far") as opened:
        yield opened


def test_the_daemons_calls_are_passed_on_with_the_hosts_own_variables(box, connection):
    (box.home / ".bashrc").write_text("echo Welcome; printf 'no end of line'")
    (box.home / ".profile").write_text("read answer; export CUDA_VISIBLE_DEVICES=1,2")
    devices = connection.call(calls.GPUS, {"target": None, "environ": {"TOKEN": "hush"}, "required": True})
    assert [device["index"] for device in devices] == [1, 2]
    assert b"hush" not in box.received
    assert connection.greeting()["release"] == __version__
    assert connection.greeting()["node"] == os.uname().nodename
    with pytest.raises(NotFound, match="77"):
        connection.show(77)
    with pytest.raises(Unreachable, match=r"gpuce on far .* has no `later`"):
        connection.call(Call[NoParams, None]("later", ""), {})
    with pytest.raises(Unreachable, match="far answers `status` in a way"):
        connection.call(Call[NoParams, list[int]]("status", ""), {})


def test_answers_logs_and_outputs_are_those_that_the_host_itself_gets(box, connection):
    script = "head -c 5000000 /dev/urandom | tee big.out; exit 1"
    name = os.fsdecode(b"caf\xe9")
    job = box.there.submit("--param", f"x={name}", "--output", "*.out", "--", "sh", "-c", script, "{x}")
    shown = box.there.finish(job)
    with SocketConnection(os.environ | box.there.environ) as there:
        for row, params in (
            (calls.SHOW, {"job": str(job)}),
            (calls.WHY, {"job": str(job)}),
            (calls.WHY_JOBS, {"ids": [str(job)]}),
            (calls.RECENT, {}),
            (calls.OUTPUTS, {"job": str(job)}),
            (calls.TARGETS, {"names": []}),
        ):
            assert connection.call(row, params) == there.call(row, params)
    with open(shown["stdout_path"], "rb") as file:
        written = file.read()
    for offset, end, expected in (0, None, written), (-9, None, written[-9:]), (9, 20, written[9:20]):
        sink = io.BytesIO()
        assert connection.copy_log(shown, "stdout", offset, sink, end) == (end or len(written))
        assert sink.getvalue() == expected
    connection.copy_output(job, "big.out", sink := io.BytesIO())
    assert sink.getvalue() == written


def test_calls_overlap_and_a_break_ends_them_but_not_the_daemon(box, connection):
    box.set(SSH_AUTH_SOCK="/gone", PYTHONPATH="/theirs")
    pid = connection.call(calls.STATUS, {})["pid"]
    (daemon,) = (process for process in box.running() if process.pid == pid)
    assert [name for name in daemon.environ() if name.startswith(("SSH_", "PYTHONPATH"))] == []
    job = box.there.submit("--", "sh", "-c", "until [ -e go ]; do sleep 0.05; done")
    following = box.there.submit("--after", job, "--", "touch", "done")

    def wait():
        while True:
            connection.wait([str(job)], 30)

    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(wait) for _ in range(3)]
        try:
            eventually(lambda: box.received.count(b'"wait"') >= 3, "the calls to arrive")
            assert connection.show(following)["state"] == "waiting"
        finally:
            box.cut(closing=True)
        for waiting in waits:
            assert isinstance(waiting.exception(), Unreachable)
    eventually(lambda: not box.running("stdio"), "the agent to end")
    (box.home / "go").touch()
    eventually((box.home / "done").exists, "the queue to go on")
    box.mend()
    assert connection.call(calls.STATUS, {})["pid"] == pid


def pretend_to_be_an_agent(host, release=__version__, node="node", then=""):
    (host.home / "greeting").write_bytes(MARKER + frame(pack({"release": release, "node": node}), number=0))
    script = f'case "$BASH_EXECUTION_STRING" in *stdio) cat greeting; {then}\nexec cat >/dev/null; esac'
    (host.home / ".bashrc").write_text(script)


def test_the_laptop_notices_a_silent_agent(hosts, laptop):
    pretend_to_be_an_agent(hosts["mute"])
    connection = open_host("ssh://mute", os.environ | laptop.environ, None, 0.2, True)
    with connection, pytest.raises(Unreachable, match=r"^mute is out of reach: it has not answered for"):
        connection.wait(["1"], 30)


def test_the_agent_ends_after_a_silence(gpuce):
    greeting = {"setup": {"setup": [], "folders": {}, "workdir": None}, "timeout": 0.01}
    with gpuce.start("stdio") as agent:
        agent.stdin.buffer.write(frame(pack(greeting), number=0))
        agent.stdin.flush()
        assert agent.wait() == 0
        assert agent.stdout.buffer.read().startswith(MARKER)


@pytest.mark.parametrize(("release", "is_upgraded"), [("0.1.9", True), ("10.0.0", False)])
def test_only_an_older_agent_is_upgraded_and_it_serves_if_that_fails(
    hosts, laptop, monkeypatch, release, is_upgraded
):
    tries = []

    def install(ssh):
        tries.append(ssh.name)
        raise Unreachable("the disk is full")

    monkeypatch.setattr("gpuce.connections.ssh.install.install", install)
    pretend_to_be_an_agent(hosts["other"], release)
    with open_host("ssh://other", os.environ | laptop.environ, None, PATIENT, True) as connection:
        assert connection.greeting()["release"] == release
    assert tries == ["other"] * is_upgraded


def test_one_refused_login_stops_all_unattended_ones_until_a_login_by_hand(box, laptop):
    environ = os.environ | laptop.environ
    box.cut(closing="alice@box: Permission denied (publickey,password).")

    def attempt(_):
        with open_host(box.address, environ, None, PATIENT, True, "far") as connection:
            with pytest.raises(Unreachable) as refusal:
                connection.greeting()
            return str(refusal.value)

    with ThreadPoolExecutor() as pool:
        (message,) = set(pool.map(attempt, range(4)))
    assert message.startswith("far refused the login") and message.endswith("run `gpuce host login far`")
    box.mend()
    assert attempt(None) == message == OpenSsh(box.address, environ).refusal()
    assert len(box.calls) == 1
    OpenSsh(box.address, environ).log_in()
    assert OpenSsh(box.address, environ, unattended=True).run("echo in").stdout == b"in\n"


def test_what_is_missing_is_named(hosts, laptop):
    environ = os.environ | laptop.environ
    with pytest.raises(AgentMissing, match="gpuce host add"):
        SshConnection(OpenSsh(hosts["bare"].address, environ, True, PATIENT), installs=False).greeting()
    with pytest.raises(Unreachable, match=r"Could not resolve hostname absent.*check the name"):
        open_host("ssh://absent", environ, None, PATIENT, True).call(calls.STATUS, {})
    with pytest.raises(Unreachable, match="install OpenSSH"):
        open_host("ssh://bare", environ | {"PATH": "/absent"}, None, PATIENT, True).call(calls.STATUS, {})


def test_a_hosts_words_cannot_drive_the_terminal(hosts, laptop):
    host = hosts["odd"]
    (host.home / "reply").write_bytes(frame(pack({"error": "\x1b[2Jno", "kind": "NotFound"})))
    script = f"until grep -qa status {host.folder}/received; do sleep 0.05; done; cat reply"
    pretend_to_be_an_agent(host, node="\x1b[2J", then=script)
    with open_host(host.address, os.environ | laptop.environ, None, PATIENT, True) as connection:
        assert connection.greeting()["node"] == "?[2J"
        with pytest.raises(NotFound, match=r"^\?\[2Jno$"):
            connection.call(calls.STATUS, {})


@pytest.mark.parametrize(
    ("shell", "file", "profile"),
    [
        ("bash", ".profile", "echo hello; read answer; export SET='a\nb'"),
        ("bash", ".profile", "export SET='a\nb'; exec tcsh"),
        ("tcsh", ".login", "set noclobber; setenv SET 'a\\\nb'"),
        ("fish", ".config/fish/config.fish", "status is-login; and set -x SET a\\nb"),
    ],
)
def test_the_login_shells_variables_are_found(tmp_path, shell, file, profile):
    needs.programs(shell, "tcsh")
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(profile + "\n")
    # Otherwise fish starts making completions in the background.
    (tmp_path / ".local/share/fish/generated_completions").mkdir(parents=True)
    given = {"HOME": str(tmp_path), "SHELL": shell, "PATH": os.environ["PATH"], "SSH_TTY": "x"}
    found = login_environ(given, PATIENT)
    assert found["SET"] == "a\nb"
    assert not {"SSH_TTY", "GPUCE_DUMP", "PWD"} & found.keys()


def test_a_profile_that_hangs_is_done_without(tmp_path, capsys):
    (tmp_path / ".profile").write_text("export SET=1; sleep 900")
    given = {"HOME": str(tmp_path), "SHELL": "/bin/bash"}
    assert login_environ(given, 0.2) == given
    assert "login shell" in capsys.readouterr().err


def test_the_agent_leaves_no_profile_running(box, connection):
    (box.home / ".profile").write_text("sleep 900")
    with ThreadPoolExecutor() as pool:
        pool.submit(connection.call, calls.STATUS, {})
        eventually(lambda: box.running("sleep 900"), "the profile to start")
        connection.close()
    eventually(lambda: not box.running("sleep 900"), "the profile to be ended")


def test_a_service_is_a_host_on_the_same_terms(gpuce):
    (token := gpuce.folder / "token").write_text("wrong")
    with serving(gpuce) as url:
        connection = open_host(url, gpuce.environ, None, PATIENT, True, token_file=str(token))
        with pytest.raises(Unreachable, match="token"):
            connection.call(calls.RECENT, {})
        token.write_text(gpuce("token", "create").stdout)
        assert connection.call(calls.RECENT, {})["jobs"] == []
        with pytest.raises(NotFound):
            connection.show(77)
    with connection, pytest.raises(Unreachable, match="no answer"):
        connection.call(calls.RECENT, {})


def test_names_keep_their_bytes_on_a_host_with_a_legacy_locale(hosts, laptop, folder):
    needs.programs("localedef")
    subprocess.run(["localedef", "-i", "en_US", "-f", "ISO-8859-1", folder / "latin"], check=True)
    hosts.add("box").set(LOCPATH=str(folder), LC_ALL="latin")
    (laptop.folder / "résumé-日本").write_text("sent\n")
    assert laptop.output(laptop.submit("--on", "box", "cat", "résumé-日本")) == "sent\n"
