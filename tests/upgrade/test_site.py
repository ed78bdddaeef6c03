"""`site init` at a site that was set up by the manual of 0.1.1."""

import subprocess

from gpuce.testing.driver import eventually
from tests.support import jobs, sites
from tests.upgrade.conftest import HISTORY, RELEASE

UNITS = "/etc/systemd/system/gpuce.service", "/etc/systemd/system/gpuce-serve.service"


def test_it_updates_the_units_and_takes_over_the_queue_with_its_running_job(released, folder, standin):
    with sites.installed() as venv, sites.without_systemd(venv, folder, standin) as machine:
        for path in UNITS:
            name = f"{RELEASE}:systemd/{path.rpartition('/')[2]}"
            shipped = subprocess.check_output(["git", "-C", HISTORY, "show", name], text=True)
            machine.sh(f"cat >{path}", input=shipped)
        machine.sh("mkdir /etc/gpuce; printf '[limits]\\ngpus = 1\\n' >/etc/gpuce/config.toml")
        old_daemon = *released, "daemon", "system", "--state", "/var/lib/older"
        machine.sh('setsid "$@" >/dev/null 2>&1 </dev/null &', *old_daemon, env=standin.environ)
        eventually(lambda: machine.sh("readlink /run/gpuce", status=None), "the old daemon")
        alice = machine.user("alice")
        job = int(alice.execute(*released, "submit", *jobs.gated()).stdout)
        jobs.lines(alice, "started.1")

        done = {step["what"]: step["action"] for step in machine.init()["steps"]}
        assert [done[path] for path in UNITS] == ["updated", "updated"]
        assert (done["/etc/gpuce/config.toml"], done["gpuce.service"]) == ("kept", "restarted")
        assert "gpuce-serve.service" not in done
        assert alice.json("daemon", "status")["version"] != "0.1.1"
        jobs.open_gate(alice)
        assert (alice.finish(job)["state"], jobs.starts(alice, job)) == ("succeeded", 1)
