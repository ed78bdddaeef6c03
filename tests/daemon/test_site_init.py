"""`gpuce site init` on a machine with no systemd, and what `doctor` says of its work."""

import pytest

from tests.support import jobs, needs, sites

UNITS = "/etc/systemd/system"
SETTINGS = "/etc/gpuce/config.toml"
# Every file, link and folder that the namespace has added or changed, with its time.
CHANGES = (
    "find /run/.layers /var/lib /var/log -mindepth 1 -printf '%p %C@\\n' | grep -v ^/var/l../gpuce/ | sort"
)


@pytest.fixture(scope="module")
def venv():
    with sites.installed() as made:
        yield made


@pytest.fixture
def machine(venv, folder, standin):
    standin.resize(2)
    with sites.without_systemd(venv, folder, standin) as made:
        yield made


def actions(report):
    return {step["what"]: step["action"] for step in report["steps"]}


def refusal(machine, *options):
    """Nothing may have changed."""
    before = machine.sh(CHANGES)
    message = machine.root.refusal("site", "init", *options)
    assert machine.sh(CHANGES) == before
    return message


def use_copy(machine):
    """Root's gpuce becomes another installation, in /opt/venv."""
    layers = "lowerdir=$1,upperdir=/run/upper,workdir=/run/work"
    script = f"mkdir -p /run/upper /run/work /opt/venv; mount -t overlay -o {layers} overlay /opt/venv"
    machine.sh(script + '; sed -i "1s|$1|/opt/venv|" /opt/venv/bin/gpuce', machine.venv)
    machine.root.program = ["/opt/venv/bin/gpuce"]


def test_it_gives_every_user_one_queue_and_the_commands(machine):
    report = machine.init(umask=0o077)
    assert report["changed"] and not report["systemd"]
    assert ["will not survive a reboot" in warning for warning in report["warnings"]] == [True]
    alice, bob = machine.user("alice"), machine.user("bob")
    assert alice("run", "--", "sh", "-c", "echo $(id -u) $GPUCE_GPU_COUNT").stdout == "4242 1\n"
    assert [job["user"] for job in bob.json("ls")] == ["4242"]
    assert "usage" in bob.execute("glite-ce-job-submit", "--help").stdout.lower()
    findings = machine.findings()
    assert {findings[check]["status"] for check in ("installation", "units", "links", "site settings")} == {
        "ok"
    }


def test_a_second_run_changes_nothing_and_remembers_the_options(machine):
    machine.init("--name", "EXAMPLE-LCG2", *machine.make_certificate())
    before = machine.sh(CHANGES), machine.sh("cat /run/gpuce*.json")
    report = machine.root.json("site", "init")
    assert not report["changed"] and set(actions(report).values()) == {"unchanged", "running"}
    assert actions(report)["gpuce-serve.service"] == "running"
    assert (machine.sh(CHANGES), machine.sh("cat /run/gpuce*.json")) == before


def test_a_dry_run_changes_nothing_and_foretells_the_real_one(machine):
    options = "--name", "EXAMPLE-LCG2", *machine.make_certificate()
    before = machine.sh(CHANGES)
    foretold = machine.init("--dry-run", *options)
    assert f"would have created {UNITS}/gpuce.service\n" in machine.root("site", "init", "--dry-run").stdout
    assert machine.sh(CHANGES) == before
    assert machine.init(*options)["steps"] == foretold["steps"]


def test_edited_files_are_kept_and_the_others_follow_the_settings(machine):
    machine.init()
    unit, link = f"{UNITS}/gpuce.service", "/usr/local/bin/glite-ce-job-list"
    machine.sh(f"echo '# mine' >>{unit}; ln -sf /bin/true {link}")
    machine.sh(f"cat >>{SETTINGS}", input='[system]\nmax_overrun = "1h"\n[limits]\ngpus = 1\n')
    edited = machine.sh(f"cat {unit} {SETTINGS}; readlink {link}")
    assert "gpuce-jobs.service; run `gpuce site init`" in machine.findings()["units"]["detail"]
    report = machine.init("--path", "/usr/libexec")
    assert [what for what, action in actions(report).items() if action == "kept"] == [SETTINGS, unit, link]
    assert machine.sh(f"cat {unit} {SETTINGS}; readlink {link}") == edited
    assert "\nTimeoutStopSec=7260\n" in machine.sh(f"cat {UNITS}/gpuce-jobs.service")


def test_a_changed_option_restarts_the_queue_and_ends_no_job(machine):
    machine.init()
    alice = machine.user("alice")
    job, pid = alice.submit(*jobs.gated()), alice.daemon_pid()
    jobs.lines(alice, "started.1")
    assert actions(machine.init("--path", "/usr/libexec"))["gpuce.service"] == "restarted"
    assert alice.daemon_pid() not in (None, pid)
    jobs.open_gate(alice)
    assert (alice.finish(job)["state"], jobs.starts(alice, job)) == ("succeeded", 1)


def test_nothing_that_the_daemon_starts_inherits_its_readiness_socket(machine):
    machine.init()
    alice = machine.user("alice")
    alice.submit(*jobs.gated())
    jobs.lines(alice, "started.1")
    holders = machine.sh("grep -ls NOTIFY_SOCKET= /proc/[0-9]*/environ", status=None)
    assert holders == f"/proc/{alice.daemon_pid()}/environ\n"


def test_a_new_installation_takes_over_the_links_and_units(machine):
    machine.init()
    use_copy(machine)
    done = actions(machine.init())
    assert done["/usr/local/bin/glite-ce-job-list"] == done[f"{UNITS}/gpuce.service"] == "updated"
    assert "/opt/venv/bin/gpuce" in machine.sh(f"cat /proc/{machine.root.daemon_pid()}/cmdline")


def test_users_are_told_that_the_queue_is_down_and_get_none_of_their_own(machine):
    machine.init()
    machine.root("daemon", "stop")
    machine.sh("rm /run/gpuce")
    alice = machine.user("alice")
    assert (
        "this machine's queue is not running" in alice("submit", "--gpus", 0, "--", "true", status=1).stderr
    )
    assert not (alice.folder / ".local").exists()
    assert machine.findings()["daemon"]["status"] == "fault"
    assert actions(machine.root.json("site", "init"))["gpuce.service"] == "started"
    assert alice.submit("--", "true") == 1


def test_the_service_answers_at_once_on_both_kinds_of_address(machine):
    machine.init("--port", 9443, *machine.make_certificate())
    token = machine.user("alice")("token", "create").stdout.strip()
    program = """
import socket, ssl
for address in "127.0.0.1", "::1":
    context = ssl.create_default_context(cafile="/etc/grid-security/hostcert.pem")
    context.wrap_socket(socket.create_connection((address, 9443)), server_hostname="localhost").close()
"""
    machine.root.execute(machine.venv / "bin/python", "-c", program)
    remote = {"BEARER_TOKEN": token, "SSL_CERT_FILE": "/etc/grid-security/hostcert.pem"}
    assert (
        machine.user("bob")("--server", "https://localhost:9443", "gpus", env=remote).stdout.count("A100")
        == 2
    )


def test_a_service_that_cannot_start_is_reported_in_its_own_words(machine):
    program = (
        "import socket, sys; held = socket.create_server(('', 8443)); print(flush=True); sys.stdin.read()"
    )
    with machine.root.spawn(machine.venv / "bin/python", "-c", program) as other:
        other.stdout.readline()
        message = machine.root("site", "init", *machine.make_certificate(), status=1).stderr
    assert "gpuce-serve.service did not start" in message and "Address already in use" in message
    assert actions(machine.root.json("site", "init"))["gpuce-serve.service"] == "started"


def test_a_site_with_a_name_publishes_to_apel_and_its_bdii(machine):
    machine.sh("mkdir -p /var/lib/bdii/gip/provider")
    timer = f"{UNITS}/timers.target.wants/gpuce-apel.timer"
    assert timer not in actions(machine.init())
    assert actions(machine.init("--name", "EXAMPLE-LCG2"))[timer] == "created"
    assert "EXAMPLE-LCG2" in machine.user("bob").execute("/var/lib/bdii/gip/provider/gpuce").stdout


def test_a_batch_systems_commands_get_their_path_and_variables(machine):
    heard = machine.root.folder / "heard"
    script = f'#!/bin/sh\necho "$SITE_CELL" >>{heard}; exit 1\n'
    machine.sh(
        "mkdir /opt/batch; cd /opt/batch; cat >sinfo; chmod 755 sinfo; ln sinfo scontrol", input=script
    )
    options = "--path", "/opt/batch", "--env", "SITE_CELL=a b", "--shared-folder", "/opt/shared"
    assert len(machine.init("--on", "slurm", *options)["warnings"]) == 1
    assert machine.sh("stat --format=%U:%a /opt/shared") == "root:1777\n"
    machine.user("alice")("gpus", status=None)
    assert set(heard.read_text().splitlines()) == {"a b"}


def test_needrestart_is_told_to_leave_the_jobs_alone(machine):
    needs.programs("perl")
    machine.sh("mkdir -p /etc/needrestart/conf.d")
    machine.init()
    spared = "print grep { my $unit = $_; grep { $unit =~ $_ } keys %{$nrconf{override_rc}} } @ARGV"
    program = f"do '/etc/needrestart/conf.d/gpuce.conf'; {spared}"
    assert machine.sh('perl -e "$@"', program, "gpuce.service", "gpuce-jobs.service") == "gpuce-jobs.service"


def test_the_units_are_valid_whatever_their_values_hold(machine):
    needs.programs("systemd-analyze")
    odd = "--state", "/var/lib/100% gpuce", "--env", 'ODD=a "b" \\ %i $c'
    machine.init(*odd, *machine.make_certificate(folder="/etc/grid %n"))
    result = machine.root.execute("sh", "-c", f"systemd-analyze verify {UNITS}/gpuce*")
    assert result.stdout + result.stderr == ""


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ("chmod 700 /opt/venv", "users cannot run /opt/venv/bin/gpuce"),
        ("chmod 600 /opt/venv/lib/*/site-packages/gpuce/shepherd/local.py", "users cannot read"),
        (
            "chmod 666 /opt/venv/lib/*/site-packages/httpx/_api.py",
            "httpx/_api.py, and root's daemon would run",
        ),
        ("chown 4242 /opt/venv/bin", "a user can change /opt/venv/bin,"),
        ("chgrp 4242 /opt; chmod g+w /opt", "a user can change /opt,"),
    ],
)
def test_an_installation_that_users_cannot_run_or_can_change_is_refused(machine, damage, complaint):
    use_copy(machine)
    machine.sh(damage)
    message = refusal(machine)
    assert complaint in message and "python3 -m venv /opt/gpuce" in message


def test_bad_options_are_refused_before_anything_is_written(machine):
    _, certificate, _, key = machine.make_certificate()
    other_key = machine.make_certificate(folder="/etc/other")[3]
    for options, complaint in [
        (["--certificate", "/etc/absent.pem"], "cannot read the certificate /etc/absent.pem: No such file"),
        (["--certificate", key], "hostkey.pem is not a certificate"),
        (["--certificate", certificate], "name it with --key"),
        (["--certificate", certificate, "--key", other_key], f"{other_key} does not hold a usable key"),
        (["--port", 443], "give --certificate too"),
        (["--on", "slrum"], "did you mean slurm?"),
        (["--name", 'x"\n[limits]'], "--name takes letters"),
        (["--env", "A=b\nUser=nobody"], "all on one line"),
        (["--state", "/var/lib/a\nb"], "a unit cannot name"),
        (["--path", machine.root.folder], f"a user can change {machine.root.folder}"),
    ]:
        assert complaint in refusal(machine, *options)
    assert (
        "only root" in machine.user("alice").execute(*machine.root.program, "site", "init", status=2).stderr
    )


def test_the_state_folder_is_not_left_behind(machine):
    machine.init()
    assert "are in /var/lib/gpuce" in refusal(machine, "--state", "/var/lib/elsewhere")
    machine.user("alice")("run", "--", "true")
    machine.root("daemon", "stop")
    machine.sh("mv /var/lib/gpuce /var/lib/elsewhere")
    machine.init("--state", "/var/lib/elsewhere")
    assert jobs.states(machine.user("alice")) == ["succeeded"]


def test_doctor_finds_what_has_gone_wrong_with_the_set_up(machine):
    machine.init(*machine.make_certificate(days=10))
    assert "expires on" in machine.findings()["certificate"]["detail"]
    machine.make_certificate(days=-1)
    issuer = '[[serve.issuers]]\nurl = "https://iam.example"\naudience = ["ce"]\nvo = "dteam"\n'
    machine.sh(f"cat >>{SETTINGS}", input=issuer + 'account = "dteam[01-03]"\n')
    machine.sh(
        f"useradd dteam02; rm {UNITS}/gpuce-jobs.service /usr/local/bin/gpuce-blahp; chown 4242 {SETTINGS}"
    )
    faults = {check: one["detail"] for check, one in machine.findings().items() if one["status"] == "fault"}
    assert "gpuce-jobs.service" in faults["units"] and "gpuce-blahp" in faults["links"]
    assert f"a user can change {SETTINGS}" in faults["site settings"]
    assert "expired on" in faults["certificate"]
    assert "no account dteam01, dteam03;" in faults["pool accounts"]
    machine.sh("chmod 644 /etc/grid-security/hostkey.pem")
    assert "every user can open the key" in machine.findings()["certificate"]["detail"]


def test_an_option_that_edited_settings_do_not_have_is_refused_with_what_to_add(machine):
    machine.init()
    machine.sh(f"echo '[limits]' >>{SETTINGS}")
    # It would write its copy of the edited settings while the refusal is checked for changes.
    machine.root("daemon", "stop")
    lines = refusal(machine, "--on", "slurm", "--name", "EXAMPLE").splitlines()
    machine.sh(f'echo "$1" >>{SETTINGS}', "\n".join(lines[1:]))
    assert "[targets.slurm]" in lines and machine.init("--on", "slurm", "--name", "EXAMPLE")["changed"]
    machine.sh(f"sed -i /targets.slurm/d {SETTINGS}")
    found = machine.findings()["site settings"]
    assert found["status"] == "fault" and "[targets.slurm]" in found["detail"]


def test_a_mistake_in_the_settings_does_not_keep_a_stopped_queue_down(machine):
    machine.init()
    machine.sh(f"printf '[limits]\\ngpus = 1\\n' >>{SETTINGS}")
    machine.root("gpus")
    machine.root("daemon", "stop")
    machine.sh(f"echo 'gpu = 3' >>{SETTINGS}")
    machine.init()
    assert "1 GPU at once" in machine.user("alice").refusal("submit", "--gpus", 2, "--", "true")
    assert "limits.gpu" in machine.sh('cat "$1"', machine.root.json("daemon", "status")["log"])


def test_doctor_names_users_groups_and_vos_that_do_not_exist(machine):
    machine.init()
    names = '[system]\nadmins = ["root", "@root", "@wheeel"]\n[limits.users.alcie]\n[limits.vos.atlsa]'
    machine.sh(f'echo "$1" >>{SETTINGS}', names)
    detail = machine.findings()["site settings"]["detail"]
    assert detail.endswith("the group wheeel, the user alcie, the VO atlsa")
