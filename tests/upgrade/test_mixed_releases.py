"""A client of one release, and a daemon or a service of the other."""

import gpuce as package
from gpuce.testing.driver import eventually
from tests.support.jobs import gated, open_gate, started
from tests.support.service import serving


def test_a_run_of_the_last_release_outlasts_its_daemon_and_a_submit_is_told_why_it_fails(gpuce, released):
    current, gpuce.program = gpuce.program, released
    with gpuce.start("run", *gated(3)) as run:
        started(gpuce, 1)
        gpuce.program = current
        # The old `run` may start a daemon of its own release first, which the next command then replaces.
        eventually(lambda: gpuce("ls") and gpuce.json("daemon", "status")["version"] == package.__version__)
        refusal = gpuce.execute(*released, "submit", "--", "true", status=2).stderr
        open_gate(gpuce)
        assert run.wait() == 3
    assert "This client is gpuce 0.1.1" in refusal


def test_commands_work_against_a_service_of_the_last_release(gpuce, released):
    current, gpuce.program = gpuce.program, released
    token = gpuce("token", "create").stdout
    with serving(gpuce) as url:
        gpuce.program, remote = current, {"GPUCE_SERVER": url, "BEARER_TOKEN": token}
        gpuce.write("in", "sent\n")
        assert gpuce("run", "--input", "in", "--", "cat", "in", env=remote).stdout == "sent\n"
        for command in "ls", "show 1", "why 1", "gpus", "usage", "wait 1 --json", "wait --all", "purge 1":
            gpuce(*command.split(), env=remote)
        assert gpuce.json("ls", "--all", env=remote) == []
