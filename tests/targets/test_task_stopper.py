"""A plug-in's `task_stopper`, however its command behaves."""

import os
import sys

import pytest

from gpuce.testing.driver import eventually

PLUG_IN = """
    task_stopper = "starter", 'cd "$HERE"; . ./stopper'
    def render(self, batch):
        return Handover(batch.script([]), ["sh", "-c", "(sh script; touch $HERE/over) >log.1 2>&1 </dev/null & echo 1"])
"""
STATUS = 'Status("ended" if __import__("os").path.exists(shell.environ["HERE"] + "/over") else "running")'
# SIGUSR1 stands for its tasks' end.
PROGRAM = """\
import os, signal
ends = {signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, ends)
os.write(1, b"up\\n")
os.write(1, signal.sigwait(ends).name.encode())
"""
FOUND = 'echo "$@"'


@pytest.mark.parametrize(
    ("program", "stopper", "grace", "heard"),
    [
        pytest.param("starter", f'{FOUND}; kill -USR1 "$@"', "10m", "SIGUSR1", id="the tasks end"),
        pytest.param("starter", FOUND, "1s", "SIGTERM", id="the tasks outlast the grace"),
        pytest.param("starter", "exit 1", "10m", "SIGTERM", id="the command fails"),
        pytest.param("starter", "until [ -e over ]; do sleep 0.1; done", "1s", "SIGTERM", id="it hangs"),
        pytest.param("other", "touch asked", "10m", "SIGTERM", id="there is no starter"),
    ],
)
def test_a_starter_gets_sigterm_only_if_its_tasks_cannot_be_stopped(draft, program, stopper, grace, heard):
    gpuce = draft(STATUS, PLUG_IN)
    gpuce.environ["HERE"] = str(gpuce.folder)
    gpuce.write("stopper", stopper)
    (gpuce.folder / program).symlink_to(os.path.realpath(sys.executable))
    job = gpuce.submit("--on", "draft", "--gpus", 0, "--grace", grace, "--", f"./{program}", "-c", PROGRAM)
    eventually(lambda: gpuce("logs", job).stdout == "up\n")
    gpuce("cancel", job)
    assert gpuce.finish(job)["state"] == "cancelled"
    assert gpuce("logs", job).stdout == f"up\n{heard}" and not (gpuce.folder / "asked").exists()
