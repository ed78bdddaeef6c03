"""Logging out under a real systemd. Each command of alice's is a login of its own, through sshd and PAM."""

import pytest

from gpuce.testing.driver import Driver, eventually
from tests.support import jobs, lab

pytestmark = pytest.mark.lab

ALICE = f"user@{lab.ALICE}.service"


@pytest.fixture(scope="module")
def machine():
    with lab.running("systemd") as running:
        yield running


@pytest.fixture
def gpuce(machine):
    folder = machine.shared_folder()
    yield Driver(folder, {"GPUCE_HOME": f"/home/alice/{folder.name}", "GPUCE_PRETEND": "1"}, machine.user)
    script = f"loginctl disable-linger alice; systemctl unmask {ALICE}; loginctl terminate-user alice"
    machine.admin("sh", "-c", script + "; pkill -KILL -u alice", check=False)
    eventually(lambda: not processes(machine), "alice's processes to end")


def configure(machine, *settings):
    script = """
        mkdir -p /etc/systemd/logind.conf.d
        printf '%s\\n' '[Login]' UserStopDelaySec=0 "$@" >/etc/systemd/logind.conf.d/site.conf
        systemctl restart systemd-logind
    """
    machine.admin("sh", "-ec", script, "-", *settings)


def processes(machine):
    return machine.admin("pgrep", "-u", "alice", check=False)


def logged_out(machine):
    eventually(
        lambda: "alice" not in machine.admin("loginctl", "list-sessions"), "the login to be cleared away"
    )


def logout_findings(gpuce):
    return [one["detail"] for one in gpuce.json("doctor", status=None) if one["check"] == "logout"]


def test_a_job_outlasts_the_logout_of_a_user_who_lingers(machine, gpuce):
    configure(machine, "KillUserProcesses=yes")
    machine.admin("loginctl", "enable-linger", "alice")
    submitted = gpuce("submit", *jobs.gated())
    assert "logout" not in submitted.stderr
    jobs.lines(gpuce, "started.1")
    logged_out(machine)
    assert not logout_findings(gpuce)
    jobs.open_gate(gpuce)
    assert (gpuce.finish(1)["state"], jobs.starts(gpuce, 1)) == ("succeeded", 1)


def test_submit_and_doctor_warn_of_a_logout_that_ends_jobs(machine, gpuce):
    configure(machine, "KillUserProcesses=yes")
    assert "will end your jobs at your last logout" in gpuce("submit", *jobs.gated()).stderr
    eventually(lambda: not processes(machine), "the logout to end the job")
    assert "loginctl enable-linger" in logout_findings(gpuce)[0]


def test_the_remedy_saves_a_job_that_is_running_already(machine, gpuce):
    configure(machine, "KillUserProcesses=yes")
    with gpuce.spawn(
        "sh", "-c", '"$@" >/dev/null; echo; cat', "-", *gpuce.program, "submit", *jobs.gated()
    ) as login:
        login.stdout.readline()
        jobs.lines(gpuce, "started.1")
        machine.admin("loginctl", "enable-linger", "alice")
        assert "loginctl enable-linger alice" in login.communicate()[1]
    logged_out(machine)
    assert "logout" not in gpuce("submit", "--", "true").stderr
    jobs.open_gate(gpuce)
    assert gpuce.finish(1)["state"] == "succeeded"


def test_a_user_with_no_systemd_of_their_own_is_told_what_to_ask_for(machine, gpuce):
    configure(machine, "KillUserProcesses=yes")
    machine.admin("systemctl", "mask", ALICE)
    assert "add alice to KillExcludeUsers" in gpuce("submit", "--", "true").stderr


@pytest.mark.parametrize(
    "settings",
    [["KillUserProcesses=no"], ["KillUserProcesses=yes", "KillExcludeUsers=alice"], ["KillOnlyUsers=bob"]],
    ids=" ".join,
)
def test_nothing_is_said_where_a_logout_ends_nothing(machine, gpuce, settings):
    configure(machine, *settings)
    assert "logout" not in gpuce("submit", *jobs.gated()).stderr
    jobs.lines(gpuce, "started.1")
    eventually(lambda: "closing" in machine.admin("loginctl", "show-user", "alice"), "the logout")
    assert not logout_findings(gpuce)
    jobs.open_gate(gpuce)
    assert gpuce.finish(1)["state"] == "succeeded"
