"""`attach` and `forward` for a job on a host."""

import sys

from gpuce.testing.driver import eventually
from tests.support import needs, notlinux
from tests.support.service import serving
from tests.support.visiting import address_of, answer_for, echoing, greeted, started, use_a_shell


def test_a_job_that_was_handed_over_is_entered_by_its_id_here(hosts, laptop):
    box = hosts.add("box1")
    hosts.connect("box1")
    box.there.submit("--", "true")
    job = laptop.submit("--on", "box1", "--env", "SHELL=/bin/sh", *echoing())
    script = "echo $GPUCE_JOB_ID $GPUCE_GPU_UUIDS; pwd; cat; exit 3"
    seen = laptop("attach", "--wait", job, "--", "sh", "-c", script, input="typed", status=3).stdout.split()
    there = box.there.show(job + 1)
    assert seen == [str(job), there["gpus"][0]["uuid"], there["cwd"], "typed"]
    use_a_shell(laptop, "attach", job)

    with started(laptop, "forward", job, "--json") as forward:
        address = address_of(forward)
        assert answer_for(laptop, address["port"]) == "1hello"
        eventually(lambda: laptop.show(job)["port"] == address["job_port"], "its port to be known here")
        # A break costs the connections that are open, and nothing more.
        with greeted(address["port"]) as connection:
            box.kill("stdio")
            assert connection.recv(1) == b""
        assert any("open connections are lost" in line for line in forward.stderr)
        eventually(lambda: answer_for(laptop, address["port"]) == "1hello", "the port to answer again")
        laptop("cancel", job)
        assert forward.wait() == 0


def test_a_mac_needs_no_daemon_and_its_port_is_its_users_alone(hosts, laptop, make_driver):
    needs.programs("lsof")
    box, stranger = hosts.installed("box"), make_driver(prefix=needs.as_user(1))
    laptop.program = [sys.executable, notlinux.__file__]
    laptop.environ["GPUCE_SERVER"] = box.address
    job = box.there.submit("--env", "SHELL=/bin/sh", *echoing())
    eventually(lambda: box.there.show(job)["port"], "the job to start")
    use_a_shell(laptop, "attach", job)
    # The stand-in host has the laptop's loopback, on which the job's own number must stay the job's.
    with started(laptop, "forward", job, "--port", 0, "--json") as forward:
        port = address_of(forward)["port"]
        assert (answer_for(laptop, port), answer_for(stranger, port)) == ("1hello", "")

    with started(laptop, "attach", job, "--", "sh", "-c", "echo ready; exec sleep 901") as attached:
        assert attached.stdout.readline() == "ready\n"
        box.kill("stdio")
        assert attached.wait() == 125
    eventually(lambda: not box.running("sleep 901"), "the command to be hung up on")


def test_a_token_does_not_get_into_a_job(hosts, laptop):
    there = hosts["ce"].there
    job = there.submit("--", "sleep", 900)
    with serving(there) as url:
        remote = {"GPUCE_SERVER": url, "BEARER_TOKEN": there("token", "create").stdout.strip()}
        for command in "attach", "forward":
            assert "cannot be entered through a service" in laptop.refusal(command, job, env=remote)
