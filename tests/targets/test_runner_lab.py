"""How often the real Slurm is asked, and which of its jobs gpuce takes for its own."""

from itertools import pairwise

import pytest

from gpuce.testing.driver import eventually
from tests.support import lab, system
from tests.targets.owned import end, start_gated

pytestmark = pytest.mark.lab

ON = "--on", "slurm"
INTERVAL = 3
SETTINGS = f'[targets.slurm]\npoll_interval = "{INTERVAL}s"\npatience = "2s"\n'


@pytest.fixture(scope="module")
def slurm():
    with lab.running("slurm") as running:
        yield running


@pytest.fixture
def gpuce(make_driver, slurm):
    driver = make_driver(prefix=slurm.user)
    driver.configure(SETTINGS)
    return driver


class Polls:
    """Under `environ`, the time of each squeue is noted."""

    def __init__(self, folder):
        (wrappers := folder / "wrappers").mkdir()
        self._log = wrappers / "calls"
        self._log.touch()
        (wrappers / "squeue").write_text(f'#!/bin/sh\ndate +%s.%N >>{self._log}\nexec /usr/bin/squeue "$@"\n')
        for path, mode in (wrappers, 0o755), (wrappers / "squeue", 0o755), (self._log, 0o666):
            path.chmod(mode)
        self.environ = {"PATH": f"{wrappers}:/usr/bin:/bin"}

    def shortest_gap(self):
        return min(later - earlier for earlier, later in pairwise(map(float, self._log.read_text().split())))


def test_short_jobs_do_not_bring_polls_forward(gpuce, folder):
    gpuce.environ |= (polls := Polls(folder)).environ
    jobs = gpuce.sweep(*ON, "--param", "n=1..24", "--", "echo", "{n}")
    assert [gpuce.finish(job)["state"] for job in jobs] == ["succeeded"] * 24
    last = gpuce.submit(*ON, "--", "true")
    assert gpuce.finish(last)["state"] == "succeeded"
    assert polls.shortest_gap() >= INTERVAL


def test_a_shared_site_polls_once_for_all_of_its_users(folder, slurm):
    polls = Polls(folder)
    with system.running(folder, SETTINGS, polls.environ, slurm.root) as site:
        users = [site.user(name) for name in ("daemon", "bin")]
        jobs = [start_gated(user, "slurm") for user in users]
        for status, (user, job) in enumerate(zip(users, jobs, strict=True)):
            user.reach(job, "running")
            end(user, job, status)
        assert [user.finish(job)["exit_code"] for user, job in zip(users, jobs, strict=True)] == [0, 1]
        assert polls.shortest_gap() >= INTERVAL


def test_after_a_cold_start_another_job_with_the_same_id_is_left_alone(gpuce, slurm):
    with slurm.changed("FirstJobId=500"):
        job = gpuce.submit(*ON, "--native=--begin=now+1hour", "--", "true")
        gpuce("daemon", "stop")
        slurm.restart("FirstJobId=500")
        other = gpuce.execute("sbatch", "--parsable", "--begin=now+1hour", "--wrap=true").stdout.strip()
        assert other == gpuce.show(job)["native_id"]
        gpuce("hold", job, status=None)
        gpuce("cancel", job, status=None)
        assert gpuce.finish(job)["state"] == "cancelled"
        assert slurm.admin("squeue", "--noheader", "--format=%i %T %r").split() == [
            other,
            "PENDING",
            "BeginTime",
        ]


def test_a_job_that_renames_itself_is_still_followed_and_cancelled(gpuce, slurm):
    job = gpuce.submit(*ON, "--native=--begin=now+1hour", "--", "true")
    native_id = gpuce.show(job)["native_id"]
    gpuce.execute("scontrol", "update", f"JobId={native_id}", "JobName=renamed")
    gpuce("hold", job)
    assert gpuce.show(job)["state"] == "held"
    gpuce("cancel", job)
    eventually(lambda: native_id not in slurm.admin("squeue", "--noheader", "--format=%i").split())
