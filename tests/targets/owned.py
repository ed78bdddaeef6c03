"""A batch system's lab under the system daemon."""

from gpuce.testing.driver import Driver, eventually
from tests.support import lab, system


def assert_a_job_is_its_owners(folder, running_lab, target, *options):
    """The job is followed while it runs, and the user's files are written by the user alone."""
    settings = f'[targets.{target}]\npoll_interval = "1s"\n'
    with system.running(folder, settings, prefix=running_lab.root) as site:
        own = folder / "alice"
        own.mkdir()
        own.chmod(0o777)
        alice = Driver(own, {"GPUCE_SYSTEM": str(site.state)}, running_lab.user)
        del alice.environ["GPUCE_HOME"]
        words = "--on", target, *options, "--env", "WORD=up", "--stdout", "out"
        job = alice.submit(*words, "--", "sh", "-c", "echo $WORD; exec sleep 900")
        alice.reach(job, "running")
        eventually(lambda: alice("logs", job).stdout == "up\n")
        # The ending of another takes a status call, which must list this one.
        assert alice.output(alice.submit("--on", target, *options, "--", "true")) == ""
        assert not alice.show(job)["stale"]
        alice("cancel", job)
        assert alice.finish(job)["state"] == "cancelled"
        assert (own / "out").stat().st_uid == lab.ALICE
