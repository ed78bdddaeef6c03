"""From `host add` to an upgrade, with the real OpenSSH and Slurm."""

import json

import pytest

from gpuce.testing.driver import eventually
from tests.hosts.test_installing import another_build

pytestmark = pytest.mark.lab


def test_hosts_are_added_and_then_upgraded_under_their_running_jobs(real_hosts_and_slurm):
    hosts, laptop, shared = real_hosts_and_slurm, real_hosts_and_slurm.laptop, real_hosts_and_slurm.shared
    added = json.loads(laptop("host", "add", "big", "alice@login", "--on", "slurm", "--json").stdout)
    assert added["installation"]["action"] == "installed"
    assert {device["target"] for device in added["devices"]} == {"slurm"}
    laptop("host", "add", "box2")

    script = f"echo before; echo >>{shared}/$GPUCE_JOB_ID; until [ -e {shared}/go ]; do sleep 0.1; done; echo after"
    jobs = [laptop.submit("--on", name, "--", "sh", "-c", script) for name in ("big", "box2")]
    for job in jobs:
        eventually(lambda job=job: laptop("logs", job).stdout == "before\n", "the job to run")

    laptop.program = another_build(shared, "9.0.0")
    laptop("ls")
    for host in hosts["login"], hosts["box2"]:
        eventually(
            lambda there=host.there: there("--version").stdout == "gpuce 9.0.0\n", "the daemon to upgrade it"
        )
    laptop("gpus", "--on", "big,box2")
    (shared / "go").touch()
    for job in jobs:
        assert laptop.output(job) == "before\nafter\n"
        assert (shared / str(job)).read_text() == "\n"
    assert laptop.output(laptop.submit("--on", "big", "echo", "later")) == "later\n"
