"""The lid is closed: the laptop has no link and no daemon."""

import pytest

from gpuce.testing.driver import eventually
from tests.support.hosts import kill

pytestmark = pytest.mark.lab

# Its arguments are a folder that all machines share, and its name. The first attempts of 2, 4 and 6 fail.
JOB = """
until [ -e "$1/away" ]; do sleep 0.1; done
echo "$2 $GPUCE_ATTEMPT"
case "$2 $GPUCE_ATTEMPT" in [246]" 1") exit 1 ;; esac
echo "$(hostname)" >"made.$2"
echo "$2" >>"$1/done"
"""


@pytest.fixture
def hosts(real_hosts_and_slurm):
    real_hosts_and_slurm.laptop.write("job.sh", JOB)
    real_hosts_and_slurm.add("big", "login", on="slurm").there.configure(
        '[targets.slurm]\npoll_interval = "1s"\n'
    )
    real_hosts_and_slurm.add("box1")
    real_hosts_and_slurm.add("box2")
    return real_hosts_and_slurm


def submit(hosts, place, *options, name="{n}"):
    result = hosts.laptop("submit", "--on", place, *options, "--", "sh", "job.sh", hosts.shared, name)
    assert "must stay up" not in result.stderr
    return [int(line) for line in result.stdout.split()]


def while_away(hosts, count):
    """The names of so many jobs, in the order in which they succeeded."""
    hosts.cut()
    eventually(lambda: not kill(hosts.on_laptop()), "the laptop's processes to end")
    (done := hosts.shared / "done").touch()
    done.chmod(0o666)
    (hosts.shared / "away").touch()
    eventually(lambda: done.read_text().count("\n") >= count, "the jobs to finish", timeout=200)
    assert hosts.on_laptop() == []
    hosts.mend()
    return done.read_text().split()


@pytest.mark.parametrize("place", ["box2", "big"])
def test_a_sweep_with_retries_and_dependants_finishes(hosts, laptop, place):
    sweep = submit(hosts, place, "--param", "n=1..6", "--retries", 1)
    (plot,) = submit(hosts, place, "--after", f"sweep:{sweep[0]}", name="plot")
    (report,) = submit(hosts, place, "--after-any", plot, name="report")

    order = while_away(hosts, 8)
    assert (sorted(order[:6]), order[6:]) == (list("123456"), ["plot", "report"])

    laptop("wait", *sweep, plot, report)
    assert [job["attempts"] for job in laptop.json("ls", "--all")] == [1, 2, 1, 2, 1, 2, 1, 1]
    assert laptop("logs", sweep[3]).stdout == "4 1\n4 2\n"
    laptop("output", plot)
    assert (laptop.folder / "made.plot").exists()


def test_a_sweep_that_was_dealt_among_three_places_finishes(hosts, laptop):
    sweep = submit(hosts, "box1,box2,big", "--param", "n=1..20", "--retries", 1)

    assert sorted(map(int, while_away(hosts, 20))) == list(range(1, 21))

    laptop("wait", *sweep)
    jobs = laptop.json("ls", "--all")
    assert [job["attempts"] for job in jobs] == [1 + (n in (2, 4, 6)) for n in range(1, 21)]
    last_of = {job["target"]: job for job in jobs}
    for place, machine in ("box1", "box1"), ("box2", "box2"), ("big", "head"):
        laptop("output", last_of[place]["id"])
        assert (laptop.folder / f"made.{last_of[place]['params']['n']}").read_text() == f"{machine}\n"
