"""A site that `gpuce site init` has set up under a real systemd. The tests share one guest, which is slow."""

import pytest

from tests.support import jobs, lab, sites

pytestmark = [pytest.mark.lab, pytest.mark.timeout(900)]

SERVICES = "gpuce-jobs gpuce gpuce-serve"
# A child that is spawned opens the queue's semaphores by name.
MULTIPROCESSING = """
import multiprocessing, os, time
if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    print(file=open("started", "w"), flush=True)
    while not os.path.exists("gate"):
        time.sleep(0.5)
    child = context.Process(target=queue.put, args=("heard",))
    child.start()
    child.join()
    print(queue.get(timeout=1))
"""
# Stand-ins for a network manager and a file server, which stop when the real ones would.
NETWORK_AND_MOUNT = """
    mkdir -p /srv/data; cd /run/systemd/system
    printf '%s\\n' '[Unit]' 'Before=network.target' 'Wants=network.target' '[Service]' Type=oneshot \\
        RemainAfterExit=yes 'ExecStart=ip addr add 192.0.2.200/32 dev lo' \\
        'ExecStop=ip addr del 192.0.2.200/32 dev lo' >uplink.service
    printf '%s\\n' '[Unit]' 'Wants=remote-fs.target' '[Mount]' What=tmpfs Where=/srv/data Type=tmpfs \\
        Options=_netdev >srv-data.mount
    systemctl daemon-reload; systemctl start uplink srv-data.mount; echo mounted >/srv/data/file
"""
# It takes its time over a checkpoint.
SAVES = """
    trap 'sleep 10; { cat /srv/data/file; ip -o addr | grep -o 192.0.2.200; } >saved; exit 1' TERM
    echo >started; while :; do sleep 1; done
"""


@pytest.fixture(scope="module")
def site(nvml_library):
    with sites.installed() as venv, sites.under_systemd(venv, nvml_library) as machine:
        machine.sh("systemctl unmask timers.target")
        machine.first_run = machine.init("--name", "EXAMPLE-LCG2", *machine.make_certificate())
        yield machine
        print(machine.sh("journalctl --unit='gpuce*'"))


def invocations(site):
    return site.sh(f"systemctl show --property=InvocationID --value {SERVICES}").split()


def test_it_passes_doctor_and_certify(site):
    assert (site.first_run["systemd"], site.first_run["warnings"]) == (True, [])
    assert [one for one in site.findings().values() if one["status"] != "ok"] == []
    token = site.user("bob")("token", "create").stdout.strip()
    remote = {"GPUCE_SERVER": "https://localhost:8443", "SSL_CERT_FILE": "/etc/grid-security/hostcert.pem"}
    for report in site.root.json("certify"), site.root.json("certify", env={**remote, "BEARER_TOKEN": token}):
        assert sum(one["status"] == "passed" for one in report) >= 8, report


def test_a_second_run_changes_nothing(site):
    before = invocations(site)
    assert not site.root.json("site", "init")["changed"]
    assert invocations(site) == before


def test_the_timer_publishes_to_apel(site):
    assert "gpuce-apel.service" in site.sh("systemctl list-timers gpuce-apel.timer")
    site.user("bob")("run", "--", "true")
    site.sh("""sed -i '/^name = /a publish_vos = ["*"]' /etc/gpuce/config.toml; systemctl start gpuce-apel""")
    assert "Site: EXAMPLE-LCG2\n" in site.sh("cat /var/spool/apel/outgoing/*/*")


def test_no_job_ends_at_a_restart_a_stop_or_a_change_of_the_units(site):
    alice = site.user("alice")
    job = alice.submit(*jobs.gated())
    jobs.lines(alice, f"started.{job}")
    before = invocations(site)
    site.sh("systemctl restart gpuce; systemctl stop gpuce")
    site.sh("cat >>/etc/gpuce/config.toml", input='[system]\nmax_overrun = "11m"\n')
    done = {step["what"]: step["action"] for step in site.init()["steps"]}
    assert (done["/etc/systemd/system/gpuce-jobs.service"], done["gpuce.service"]) == ("updated", "started")
    assert site.sh("systemctl show --property=TimeoutStopUSec --value gpuce-jobs") == "23min\n"
    assert invocations(site)[0] == before[0]
    jobs.open_gate(alice)
    assert (alice.finish(job)["state"], jobs.starts(alice, job)) == ("succeeded", 1)


def test_a_job_keeps_its_semaphores_when_its_owner_logs_out(site):
    alice = site.user("alice")
    job = alice.submit("--", site.venv / "bin/python", alice.write("job.py", MULTIPROCESSING))
    jobs.lines(alice, "started")
    # logind removes a user's record after their semaphores, so this waits for the end of a whole login.
    alice.execute("test", "-e", record := f"/run/systemd/users/{lab.ALICE}")
    site.sh(f"while [ -e {record} ]; do sleep 1; done")
    jobs.open_gate(alice)
    assert alice.output(job) == "heard\n"


def test_a_unit_is_started_only_once_it_answers(site):
    connect = f"{site.venv}/bin/python -Ic \"import socket; socket.create_connection(('localhost', 8443))\""
    site.sh(
        "systemctl stop gpuce-serve gpuce; rm /run/gpuce; systemctl start gpuce; test -S /run/gpuce/*/*/socket"
    )
    site.sh(f"systemctl start gpuce-serve; {connect}")


def test_the_service_has_no_rights_and_still_takes_up_a_renewed_certificate(site):
    before = invocations(site)
    _, certificate, *_ = site.make_certificate()
    client = f"openssl s_client -connect localhost:8443 -CAfile {certificate} -verify_return_error"
    site.sh(f"timeout 60 sh -c 'until {client}; do sleep 1; done'")
    assert invocations(site) == before
    assert (
        site.sh("ps -o user:20= $(systemctl show --property=MainPID --value gpuce-serve)") == "gpuce-serve\n"
    )


def test_a_missing_certificate_is_named_and_not_tried_again(site):
    certificate = "/etc/grid-security/hostcert.pem"
    site.sh(f"systemctl stop gpuce-serve; mv {certificate} /etc/away")
    try:
        site.sh("systemctl start gpuce-serve", status=1)
        assert certificate in site.sh("journalctl --sync; systemctl status gpuce-serve", status=3)
        assert site.sh("systemctl show --property=SubState --value gpuce-serve") == "failed\n"
        findings = site.findings()
        assert certificate in findings["certificate"]["detail"] and findings["services"]["status"] == "fault"
    finally:
        site.sh(f"mv /etc/away {certificate}; systemctl start gpuce-serve")


def test_at_a_reboot_jobs_get_their_grace_first_and_the_site_comes_back(site):
    site.sh(NETWORK_AND_MOUNT)
    alice = site.user("alice")
    running = alice.submit("--gpus", 2, "--grace", "2m", "--", "sh", "-c", SAVES)
    jobs.lines(alice, "started")
    waiting = alice.submit("--", "echo", "after the reboot")
    site.reboot()
    assert (alice.folder / "saved").read_text() == "mounted\n192.0.2.200\n"
    assert site.sh(f"systemctl is-active {SERVICES} gpuce-apel.timer") == "active\n" * 4
    assert alice.output(waiting) == "after the reboot\n"
    assert alice.show(running)["state"] not in ("running", "lost", "succeeded")
