"""Jobs' cgroups under a real systemd, on either version. `test_confinement.py` has the rest, on this machine's own."""

import pytest

from tests.daemon.test_confinement import HOG
from tests.support import jobs, sites
from tests.support.containers import OPENABLE

pytestmark = [pytest.mark.lab, pytest.mark.timeout(900)]


@pytest.fixture(scope="module", params=[2, 1])
def site(nvml_library, request):
    with sites.installed() as venv, sites.under_systemd(venv, nvml_library, request.param) as machine:
        machine.sh("for n in 0 1; do mknod -m 666 /dev/nvidia$n c 60 $n; done")
        assert machine.sh("stat -f -c %T /sys/fs/cgroup") == {1: "tmpfs\n", 2: "cgroup2fs\n"}[request.param]
        machine.init()
        yield machine
        print(machine.sh("journalctl --unit='gpuce*'"))


def test_a_job_is_in_a_cgroup_of_the_jobs_unit_with_only_its_card(site):
    alice = site.user("alice")
    look = "--", "busybox", "sh", "-c", f"grep ^0:: /proc/self/cgroup; {OPENABLE}; true"
    for output in alice.output(alice.submit(*look)), alice("run", *look).stdout:
        cgroup, *cards = output.split()
        assert cgroup.startswith("0::/system.slice/gpuce-jobs.service/gpuce-") and cards == ["/dev/nvidia0"]


def test_memory_is_a_limit_for_one_job_and_not_for_the_next(site):
    alice, hog = site.user("alice"), ("--", site.venv / "bin/python", "-c", HOG, 300, 0)
    first = alice.submit("--mem", "100M", *hog)
    second = alice.submit("--after-any", first, *hog)
    assert (alice.finish(first)["reason_code"], alice.finish(second)["state"]) == ("oom", "succeeded")
    assert site.findings()["confinement"]["status"] == "ok"


def test_a_job_that_the_kernel_kills_for_the_machines_memory_ends_as_oom(site):
    alice = site.user("alice")
    site.sh("systemctl set-property --runtime gpuce-jobs MemoryMax=400M")
    try:
        ended = alice.finish(alice.submit("--", site.venv / "bin/python", "-c", HOG, 600, 0))
    finally:
        site.sh("systemctl set-property --runtime gpuce-jobs MemoryMax=infinity")
    assert ended["reason_code"] == "oom" and "machine ran out" in ended["reason"]
    assert site.sh("systemctl is-active gpuce-jobs") == "active\n"


def test_the_next_daemon_can_end_a_job_that_forks_and_stops_its_shepherd(site):
    alice = site.user("alice")
    script = (
        "trap '' TERM; echo >started; while :; do kill -STOP $PPID; setsid env -i sleep 900 & sleep 1; done"
    )
    job = alice.submit("--grace", "1s", "--", "sh", "-c", script)
    jobs.lines(alice, "started")
    site.sh("systemctl daemon-reload; systemctl restart gpuce")
    assert alice.show(job)["state"] == "running"
    site.root("cancel", job)
    assert alice.finish(job)["state"] == "cancelled"
    assert "sleep" not in site.sh("cat /proc/[0-9]*/comm || true").split()
