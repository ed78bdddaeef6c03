"""A batch system's lab under the system daemon."""

import contextlib
import json
import time
from datetime import datetime

import pytest

from gpuce.testing.driver import Driver, eventually
from tests.support import lab, system


def assert_a_job_is_its_owners(folder, running_lab, target, *options, settings=""):
    """The job is followed while it runs, and the user's files are written by the user alone."""
    with site_on(folder, running_lab, target, settings) as site:
        alice = alice_of(site, running_lab)
        words = "--on", target, *options, "--env", "WORD=up", "--stdout", "out"
        job = alice.submit(*words, "--", "sh", "-c", "echo $WORD; exec sleep 900")
        alice.reach(job, "running")
        eventually(lambda: alice("logs", job).stdout == "up\n")
        # The ending of another takes a status call, which must list this one.
        assert alice.output(alice.submit("--on", target, *options, "--", "true")) == ""
        assert not alice.show(job)["stale"]
        alice("cancel", job)
        assert alice.finish(job)["state"] == "cancelled"
        assert (alice.folder / "out").stat().st_uid == lab.ALICE


@contextlib.contextmanager
def site_on(folder, running_lab, target, settings="", environ=None):
    """`settings` continue the target's table."""
    table = f'[targets.{target}]\npoll_interval = "1s"\n{settings}'
    with system.running(folder, table, environ, running_lab.root) as site:
        yield site


def alice_of(site, running_lab):
    """The lab's own user, whom every scheduler lets in."""
    own = site.folder / "alice"
    own.mkdir()
    own.chmod(0o777)
    alice = Driver(own, {"GPUCE_SYSTEM": str(site.state)}, running_lab.user)
    del alice.environ["GPUCE_HOME"]
    return alice


def start_gated(user, target, *options):
    """A job that runs until `end`, and then exits with the status that it is given."""
    script = 'touch "started.$GPUCE_JOB_ID"; until [ -s "end.$GPUCE_JOB_ID" ]; do sleep 0.1; done; '
    job = user.submit(
        "--on", target, *options, "--", "sh", "-c", script + 'exit "$(cat "end.$GPUCE_JOB_ID")"'
    )
    eventually((user.folder / f"started.{job}").exists, "the job to start")
    return job


def end(user, job, status):
    user.write(f"end.{job}", str(status))


def files_of(user, job, serial=1):
    return user.show(job)["stdout_path"].removesuffix("stdout") + str(serial)


def forge_receipt(user, job, **claims):
    """In a mark of the owner's own making, which the shepherd takes for another's and leaves alone."""
    receipt = {"started_at": time.time(), "ended_at": time.time(), "seconds": 0, "exit_code": 0, **claims}
    mark = f'{{"token": "mine"}}\n{json.dumps(receipt)}\n'
    user.execute("sh", "-c", 'cat >"$0"', files_of(user, job) + ".taken", input=mark)


def outlast_a_poll(user, target):
    """The ending of another job takes a status call, which comes after all that was done so far."""
    user.output(user.submit("--on", target, "--gpus", 0, "--", "true"))


def figures(user, job):
    """Its state, its start, and its seconds and GPUs in the accounts."""
    shown = user.finish(job)
    assert shown["started_at"], shown
    started_at = datetime.fromisoformat(shown["started_at"]).timestamp()
    seconds = datetime.fromisoformat(shown["ended_at"]).timestamp() - started_at
    assert shown["usage"]["gpu_seconds"] == pytest.approx(seconds * len(shown["gpus"]), abs=0.01)
    return shown["state"], started_at, seconds, len(shown["gpus"])
