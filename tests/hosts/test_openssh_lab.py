"""Logging in and staying connected, with the real OpenSSH at both ends."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.keyboard import at_keyboard

pytestmark = pytest.mark.lab
CALLER = (Path(__file__).parents[1] / "support/caller.py").read_text()
# Like a user's, and unlike a test's, this terminal belongs to a process inside the lab.
OWN_TERMINAL = sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"
PATIENT = 120
PASSWORD = "open sesame"
ONLY_PASSWORDS = "PubkeyAuthentication no\nPasswordAuthentication yes\nLogLevel VERBOSE"


def caller(host, timeout=PATIENT, manner="unattended"):
    return sys.executable, "-c", CALLER, f"ssh://{host}", timeout, manner


@contextlib.contextmanager
def calling(hosts, host, timeout=PATIENT, manner="unattended"):
    """Gives a function that takes a step, and returns its result or its error."""
    with hosts.laptop.spawn(*caller(host, timeout, manner), stderr=None, start_new_session=True) as process:

        def step(name):
            print(name, file=process.stdin, flush=True)
            (outcome,) = json.loads(process.stdout.readline()).values()
            return outcome

        yield step


def once(hosts, host, name, **options):
    with calling(hosts, host, **options) as step:
        return step(name)


def configure_ssh(hosts, settings):
    (hosts.laptop.user_home / ".ssh/config").write_text(settings + "\n")


def logged(host, words):
    return (host.folder / "log/sshd.log").read_text().count(words)


@contextlib.contextmanager
def sshd_with(host, settings):
    def restart():
        starts = logged(host, "Server listening on 0.0.0.0")
        host.lab.admin("sh", "-c", "kill -HUP $(cat /run/sshd.pid)")
        eventually(lambda: logged(host, "Server listening on 0.0.0.0") > starts, "sshd to restart")

    (file := host.folder / "sshd.d/test.conf").write_text(settings + "\n")
    try:
        restart()
        yield
    finally:
        file.unlink()
        restart()


@contextlib.contextmanager
def account_with(host, password="x", shell="/bin/bash"):
    before = (passwd := host.folder / "passwd").read_text()
    passwd.write_text(
        before.replace("alice:x:", f"alice:{password}:").replace("home:/bin/bash", f"home:{shell}")
    )
    try:
        yield
    finally:
        passwd.write_text(before)


@contextlib.contextmanager
def pam_with(host, rules, settings=""):
    (file := host.folder / "pam").write_text(f"{rules}\nsession required pam_permit.so\n")
    host.lab.admin("mount", "--bind", file, "/etc/pam.d/sshd")
    try:
        with sshd_with(host, f"UsePAM yes\nLogLevel VERBOSE\n{settings}"):
            yield
    finally:
        host.lab.admin("umount", "/etc/pam.d/sshd")


@pytest.fixture
def guarded(real_hosts):
    """box1, which takes only a password."""
    needs.programs("openssl")
    hashed = subprocess.check_output(["openssl", "passwd", "-6", PASSWORD], text=True).strip()
    with account_with(box1 := real_hosts["box1"], hashed), sshd_with(box1, ONLY_PASSWORDS):
        yield box1


def test_the_users_settings_shells_and_banners_do_not_get_in_the_way(real_hosts):
    needs.programs("tcsh", "fish")
    box2 = real_hosts["box2"]
    configure_ssh(
        real_hosts,
        "Host box2\nProxyJump box1\nRemoteCommand tmux\nRequestTTY force\nSessionType none\nStdinNull yes\n"
        "LocalForward 22 localhost:22\nExitOnForwardFailure yes\nForkAfterAuthentication yes\nLogLevel QUIET",
    )
    box2.there.execute("sh", "-c", "echo 'echo -n Welcome' >.tcshrc")
    pid = once(real_hosts, "alice@box2:22", "pid")
    assert isinstance(pid, int), pid
    for shell in "/usr/bin/tcsh", "/usr/bin/fish":
        with account_with(box2, shell=shell):
            assert once(real_hosts, "alice@box2:22", "logout") is None
            assert once(real_hosts, "alice@box2:22", "pid") == pid
    eventually(lambda: not box2.running("stdio"), "the agents to end")


def test_a_cut_link_is_noticed_and_the_connection_comes_back(real_hosts):
    box1 = real_hosts.installed("box1")
    assert once(real_hosts, "box1", "logout") is None
    with calling(real_hosts, "box1", timeout=2) as step:
        pid = eventually(lambda: isinstance(outcome := step("pid"), int) and outcome, "an answer")
        eventually(lambda: step("pid") == pid and real_hosts.on_laptop("gpuce-ssh-"), "a master")
        box1.cut()
        assert "box1" in step("pid")
        eventually(lambda: not box1.running("stdio"), "the agent to give up")
        eventually(lambda: not real_hosts.on_laptop("gpuce-ssh-"), "the master to give up")
        box1.mend()
        eventually(lambda: step("pid") == pid, "the same daemon to answer")


@pytest.mark.parametrize("way", ["", "ProxyJump box1", "ProxyCommand ssh -W %h:%p box1"])
def test_a_password_costs_no_failed_login_and_is_asked_for_once(real_hosts, guarded, way):
    host = "box2" if way else "box1"
    configure_ssh(real_hosts, f"Host box2\n{way}")
    connections, failures = logged(guarded, "Connection from"), logged(guarded, "Failed password")
    for _ in range(2):
        assert once(real_hosts, host, "run").endswith(f"run `gpuce host login ssh://{host}`")
    assert logged(guarded, "Connection from") == connections + 1

    running = "sh", "-c", '(echo run; sleep 900) | "$@"', "sh"
    with at_keyboard(
        real_hosts.laptop, *OWN_TERMINAL, *running, *caller(host, manner="attended")
    ) as keyboard:
        keyboard.expect("password:")
        keyboard.type(PASSWORD + "\n")
        keyboard.expect('"}')
        assert '"result": "in"' in keyboard.shown()
        assert "debug1" not in keyboard.shown()
        keyboard.type("\x03")
        keyboard.status()
    assert once(real_hosts, host, "run") == "in"
    assert logged(guarded, "Connection from") == connections + 2
    assert logged(guarded, "Failed password") == failures


def test_one_login_with_a_one_time_code_serves_the_daemon(real_hosts):
    box1, laptop = real_hosts.add("box1"), real_hosts.laptop
    assert once(real_hosts, "box1", "logout") is None
    (code := box1.folder / "code").write_text("314159")
    (check := box1.folder / "check").write_text(f"tr -d '\\0' | cmp - {code} && rm {code}")
    rules = (
        f"auth requisite pam_exec.so quiet expose_authtok /bin/sh {check}\n"
        "auth required pam_permit.so\naccount required pam_permit.so"
    )
    both = "KbdInteractiveAuthentication yes\nAuthenticationMethods publickey,keyboard-interactive"
    with pam_with(box1, rules, both):
        connections = logged(box1, "Connection from")
        job = laptop.submit("--on", "box1", "echo", "hello")
        eventually(lambda: "run `gpuce host login box1`" in laptop("why", job).stdout, "the refusal")
        with at_keyboard(laptop, *OWN_TERMINAL, *laptop.program, "host", "login", "box1") as keyboard:
            keyboard.expect("Password:")
            keyboard.type("314159\n")
            keyboard.expect("logged in to box1")
            assert "debug1" not in keyboard.shown()
        assert laptop.output(job) == "hello\n"
        assert not code.exists() and logged(box1, "Connection from") == connections + 2


@pytest.mark.parametrize("host", ["box1", "box2"])
def test_a_host_or_a_jump_host_that_drops_a_login_has_refused_it(real_hosts, host):
    box1 = real_hosts["box1"]
    for server, words in (
        (pam_with(box1, "account required pam_deny.so"), "Connection closed by"),
        (sshd_with(box1, "MaxAuthTries 0\nLogLevel VERBOSE"), "Too many authentication failures"),
    ):
        with server, calling(real_hosts, host) as step:
            assert step("logout") is None
            connections = logged(box1, "Connection from")
            for said in step("run"), once(real_hosts, host, "run"):
                assert said.startswith(f"{host} refused the login ({words}")
            assert logged(box1, "Connection from") == connections + 1


def test_a_host_that_is_down_or_booting_has_refused_nothing(real_hosts):
    assert once(real_hosts, "box2", "logout") is None
    with sshd_with(real_hosts["box2"], "ListenAddress 0.0.0.0:2222"):
        assert once(real_hosts, "box2", "run").startswith("box2 is out of reach: ")
    (notice := real_hosts.shared / "nologin").write_text("System is booting up. See pam_nologin(8)\n")
    with pam_with(real_hosts["box2"], f"account required pam_nologin.so file={notice}"):
        assert once(real_hosts, "box2", "run") == "box2 is out of reach: the system is booting up"
    assert once(real_hosts, "box2", "run") == "in"


def test_a_changed_or_unknown_host_key_is_refused(real_hosts):
    known = real_hosts.laptop.user_home / ".ssh/known_hosts"
    keys = dict(line.split(" ", 1) for line in known.read_text().splitlines())
    known.write_text(f"box1 {keys['box1']}\n")
    assert "the host key of box2 is not known" in once(real_hosts, "box2", "run")
    known.write_text(f"box1 {keys['box2']}\nbox2 {keys['box2']}\n")
    assert "`ssh-keygen -R 'box1'`" in once(real_hosts, "box2", "run")
    configure_ssh(real_hosts, "StrictHostKeyChecking no")
    assert "the host key of box1 has changed" in once(real_hosts, "box1", "run", manner="attended")


def test_the_users_master_is_used_until_it_is_full(real_hosts):
    box1 = real_hosts.installed("box1")
    assert once(real_hosts, "box1", "logout") is None
    configure_ssh(real_hosts, "ControlMaster auto\nControlPath ~/.ssh/%r@%h")
    with sshd_with(box1, "MaxSessions 1"), contextlib.ExitStack() as stack:
        real_hosts.laptop.execute("sh", "-c", "ssh -Nf box1 >/dev/null 2>&1")
        logins = logged(box1, "Accepted publickey")
        for more in range(3):
            assert stack.enter_context(calling(real_hosts, "box1"))("node") == "box1"
            assert logged(box1, "Accepted publickey") == logins + more
