"""0.1.1 fills a state folder, and this checkout takes it over while jobs wait and run."""

from pathlib import Path

import httpx
import pytest

from gpuce.testing.driver import eventually
from tests.support.jobs import open_gate
from tests.support.schedulers import pbs
from tests.support.service import serving

LOG = Path(__file__).parents[1] / "accounting/recorded/sacct.txt"
SETTINGS = '[site]\nname = "SITE"\nbenchmark = 10\n[targets.torque]\npoll_interval = "0.4s"\n'


def ending_with(status):
    return "--", "sh", "-c", f"echo began; until [ -e gate ]; do sleep 0.1; done; echo ended; exit {status}"


@pytest.fixture
def gpuce(make_driver, standin, folder):
    standin.resize(3)
    cluster = pbs.Torque(folder / "cluster")
    driver = make_driver(standin.environ | cluster.install())
    driver.configure(SETTINGS)
    yield driver
    driver.close()
    eventually(lambda: not cluster.busy(), "the scheduler's jobs to end")


@pytest.mark.slow
@pytest.mark.parametrize("daemon", ["running", "killed"])
def test_jobs_go_on_and_end_with_their_true_status(gpuce, released, daemon):
    current, gpuce.program = gpuce.program, released
    gpuce("drain", 2, "--reason", "fan")
    ended = gpuce.finish(gpuce.submit("--", "echo", "early"))
    running = [
        gpuce.submit(*ending_with(3)),
        gpuce.submit("--share", "--gpu-mem", "10G", *ending_with(0)),
        gpuce.submit("--on", "torque", "--gpus", 0, *ending_with(4)),
    ]
    for job in running:
        eventually(lambda job=job: gpuce("logs", job).stdout == "began\n")
    keyed = "--key", "k", "--gpus", 2, "--env", "N={n}", "--param", "n=1,2", "--", "printenv", "N"
    sweep = gpuce.sweep(*keyed)
    later = gpuce.submit("--on", "torque", "--gpus", 0, "--after", sweep[0], "--", "echo", "later")
    gpuce("hold", sweep[1])
    if daemon == "killed":
        gpuce.kill_daemon()

    gpuce.program = current
    assert gpuce.sweep(*keyed) == sweep
    assert [gpuce.reach(job, "running")["attempts"] for job in running] == [1, 1, 1]
    assert [card["state"] for card in gpuce.json("gpus")] == ["allocated", "allocated", "drained"]
    assert gpuce.show(ended["id"]).items() >= ended.items() and gpuce.output(ended["id"]) == "early\n"
    open_gate(gpuce)
    assert [gpuce.finish(job)["exit_code"] for job in running] == [3, 0, 4]
    assert {gpuce("logs", job).stdout for job in running} == {"began\nended\n"}
    assert (gpuce.output(sweep[0]), gpuce.output(later), gpuce.show(sweep[1])["state"]) == (
        "1\n",
        "later\n",
        "held",
    )
    gpuce("release", sweep[1])
    assert gpuce.output(sweep[1]) == "2\n"
    assert gpuce.submit("--", "true") == later + 1


def test_tokens_and_accounts_stay_and_nothing_is_counted_or_published_twice(gpuce, released):
    def publish():
        gpuce("apel", "--out", "spool", "--layout", "directory")
        return sum(path.read_text().count("LocalJobId") for path in (gpuce.folder / "spool").iterdir())

    current, gpuce.program = gpuce.program, released
    gpuce("run", "--", "true")
    token = gpuce("token", "create").stdout.strip()
    gpuce("usage", "import", LOG)
    total, published = gpuce.json("usage", "--since", "2000-01-01")["total"], publish()
    assert total["jobs"] > 1 and published > 1

    gpuce.program = current
    gpuce("usage", "import", LOG)
    assert gpuce.json("usage", "--since", "2000-01-01")["total"].items() >= total.items()
    assert publish() == published
    gpuce("run", "--", "true")
    assert publish() == published + 1
    with serving(gpuce) as url:
        reply = httpx.get(
            f"{url}/api/v1/jobs/1", headers={"Authorization": f"Bearer {token}"}, trust_env=False
        )
    assert reply.json()["state"] == "succeeded"
