"""The listing in which a sweep is one row, on the real queue and store."""

import asyncio
import time

import pytest

from gpuce.api import calls
from gpuce.daemon.access import Caller
from gpuce.daemon.jobreader import JobReader
from gpuce.daemon.listing import Lister
from gpuce.daemon.sweepview import time_to_finish
from gpuce.model.errors import Refused
from gpuce.model.job import Principal
from gpuce.model.life import Ended, Started
from tests.support.queues import on_a_bench

ANN, BOB = 1001, 1002


def caller(uid=0, subject=None):
    return Caller(Principal(uid, subject), 0, ("", False, ""), admin=uid == 0)


async def listing(bench, by=None, others=(), **params):
    readers = [JobReader(one.store, one.home, "here", one.queue.explain) for one in (bench, *others)]
    return await Lister(readers, by or caller(), {**calls.listing_params(), **params}).page(bench.queue)


async def ids(bench, by=None, **params):
    """Of every page."""
    found, page = [], params.pop("page", None)
    while True:
        answer = await listing(bench, by, page=page, **params)
        found += [row["id"] for row in answer["rows"]]
        if (page := answer["next"]) is None:
            return found


def start(bench, job_id, ago=0):
    job = bench.queue.job(job_id)
    bench.queue.begin(job, bench.target, {})
    bench.queue.report(job, Started({"started_at": time.time() - ago}))
    return job


def run(bench, job_id, seconds=1, status=0, **more):
    now = time.time()
    receipt = {"started_at": now - seconds, "ended_at": now, "exit_code": status, **more}
    bench.queue.report(start(bench, job_id, seconds), Ended(receipt))


def on_bench(test):
    def run_it(folder):
        on_a_bench(folder, test)

    return run_it


@on_bench
async def test_what_runs_comes_first_then_what_waits_and_then_the_newest(bench):
    old, waiting, new, sweep, running, held = [(await bench.submit(n))[0] for n in (1, 1, 3, 4, 1, 1)]
    for job in old, new, new + 1, new + 2, sweep:
        run(bench, job)
    start(bench, running), start(bench, sweep + 1)
    await bench.control("hold", range(held, held + 1))
    answer = await listing(bench)
    assert [(row["id"], row["group"], bool(row["sweep"]), bool(row["job"])) for row in answer["rows"]] == [
        (sweep, "running", True, False),
        (running, "running", False, True),
        (waiting, "waiting", False, True),
        (held, "waiting", False, True),
        (new, "ended", True, False),
        (old, "ended", False, True),
    ]
    assert answer["counts"] == {"waiting": 3, "held": 1, "running": 2, "succeeded": 5}
    for limit in 1, 2, 5, 6:
        assert await ids(bench, limit=limit) == [sweep, running, waiting, held, new, old]
    assert await ids(bench, page="ended") == [new, old]
    assert answer["rows"][4]["sweep"]["ended_at"] and not answer["rows"][0]["sweep"]["ended_at"]


@on_bench
async def test_jobs_that_come_and_go_do_not_shift_the_next_page(bench):
    for _ in range(6):
        run(bench, (await bench.submit())[0])
    first = await listing(bench, limit=3)
    run(bench, (await bench.submit())[0])
    await bench.control("purge", range(4, 6))
    assert [row["id"] for row in first["rows"]] == [6, 5, 4]
    assert await ids(bench, page=first["next"]) == [3, 2, 1]
    for page in "jobs.3", "ended.x", "":
        with pytest.raises(Refused, match="is not a page of this listing"):
            await listing(bench, page=page)


@on_bench
async def test_a_sweeps_row_has_its_counts_why_it_waits_and_the_time_left(bench):
    await bench.submit(10, name="n-{n}", gpus=2, nodes=2, max_running=2, time=3600)
    start(bench, 1, ago=600), start(bench, 2, ago=600)
    sweep = (await listing(bench))["rows"][0]["sweep"]
    assert sweep["left_at_most"] and sweep["seconds_left"] == pytest.approx(3000 + 4 * 3600, abs=100)
    for job in 1, 2:
        ended = {"started_at": time.time() - 1000, "ended_at": time.time(), "exit_code": job - 1}
        bench.queue.report(bench.queue.job(job), Ended(ended))
    assert (await listing(bench))["rows"][0]["sweep"]["seconds_left"] is None
    start(bench, 3, ago=400), start(bench, 4, ago=400)
    (row,) = (await listing(bench))["rows"]
    sweep = row["sweep"]
    assert list(sweep["counts"].items()) == [("running", 2), ("waiting", 6), ("failed", 1), ("succeeded", 1)]
    assert sweep["state"] == "running"
    assert (sweep["name"], sweep["params"], sweep["count"], sweep["gpus_running"]) == ("n-{n}", ["n"], 10, 8)
    assert (sweep["reason_code"], sweep["left_at_most"]) == ("throttled", False)
    assert sweep["seconds_left"] == pytest.approx(600 + 3 * 1000, abs=100)
    assert row["seconds"] == pytest.approx(1000, abs=100)


@pytest.mark.parametrize(
    ("elapsed", "waiting", "left"),
    [([10, 70], 0, 90), ([10, 70], 1, 130), ([10, 70], 2, 190), ([10, 70], 3, 230), ([150], 0, None)],
)
def test_the_time_left_is_that_of_the_last_job_to_start(elapsed, waiting, left):
    assert time_to_finish(100, elapsed, len(elapsed), waiting) == left


def test_the_time_left_grows_while_jobs_overrun():
    assert time_to_finish(17, [300, 300], 2, waiting=2) == 283 + 583
    assert time_to_finish(17, [300, 300], 2, waiting=2, limit=400) == 100 + 400
    assert time_to_finish(17, [300, 1], 2, waiting=0) == 283
    # One straggler does not slow down a thousand others.
    assert time_to_finish(10, [5, 5, 5, 900], 4, waiting=1000) == 250 * 10 + 10


@on_bench
async def test_a_few_failures_among_thousands_are_found(bench):
    await bench.submit(4500, name="Run-{n}")
    for _ in range(120):
        await bench.submit(name="other")
    for job in (failed := [7, 2500, 4499, 4610]):
        run(bench, job, status=1)
    assert await ids(bench, states=["failed"]) == [1, 4610]
    assert await ids(bench, states=["failed"], flat=True, limit=3) == failed
    opened = await listing(bench, ids=["sweep:1"], states=["failed"])
    assert [row["job"]["id"] for row in opened["rows"]] == failed[:3]
    assert opened["sweep"]["counts"] == {"waiting": 4497, "failed": 3}
    assert await ids(bench, search="rUN-4498") == await ids(bench, name="Run-4498") == [1]
    assert await ids(bench, search="run-4497", states=["failed"]) == await ids(bench, name="Run") == []
    assert len(await ids(bench, search="THE", target="paper")) == 120
    assert await ids(bench, target="local") == await ids(bench, target="local", flat=True) == []


@on_bench
async def test_others_names_parameters_and_results_show_nowhere(bench):
    await bench.submit(3, uid=ANN, name="secret-{n}")
    await bench.submit(2, uid=BOB)
    run(bench, 2, result={"hidden": 1})
    bob = caller(BOB)
    assert "secret" not in str(answer := await listing(bench, bob, ids=["sweep:1"])) and "hidden" not in str(
        answer
    )
    assert (answer["sweep"]["params"], answer["sweep"]["count"]) == ([], 3)
    assert await ids(bench, bob, search="secret") == []
    assert await ids(bench, search="secret") == await ids(bench, caller(ANN), search="secret") == [1]
    assert await ids(bench, bob, sort="-n") == [5, 4, 1, 2, 3]
    with pytest.raises(Refused, match=r"they have 'n'$"):
        await listing(bench, bob, sort="hidden")
    mine = await listing(bench, bob, mine=True)
    assert ([row["id"] for row in mine["rows"]], mine["counts"]) == ([4], {"waiting": 2})


@on_bench
async def test_a_subject_learns_nothing_of_another_on_its_account(bench):
    await bench.submit(2, uid=ANN, subject="ann")
    await bench.submit(3, uid=ANN, subject="bob")
    run(bench, 3), run(bench, 4)
    await bench.control("purge", range(4, 5))
    bob = caller(ANN, "bob")
    answer = await listing(bench, bob)
    assert ([row["id"] for row in answer["rows"]], answer["counts"]) == ([3], {"waiting": 1, "succeeded": 1})
    answer = await listing(bench, bob, ids=["sweep:1"])
    assert (answer["rows"], answer["sweep"]) == ([], None)
    answer = await listing(bench, bob, user="root")
    assert (answer["rows"], answer["counts"]) == ([], {})


@on_bench
async def test_sorted_pages_follow_each_other(bench):
    await bench.submit(12)
    for job, acc in {2: 0.5, 3: 10, 4: 0.5, 5: -1, 6: None, 7: "none"}.items():
        run(bench, job, result={"val": {"acc": acc}})
    rest = [7, 1, 6, 8, 9, 10, 11, 12]
    assert await ids(bench, sort="val.acc", limit=2) == [5, 2, 4, 3, *rest]
    assert await ids(bench, sort="-val.acc", limit=2) == [3, 2, 4, 5, *rest]
    assert await ids(bench, sort="-n", limit=5) == list(range(12, 0, -1))


@on_bench
async def test_a_jobs_time_is_that_of_all_its_attempts(bench):
    await bench.submit()
    run(bench, 1, seconds=100, status=1)
    await bench.control("retry")
    run(bench, 1, seconds=20)
    assert (await listing(bench))["rows"][0]["seconds"] == pytest.approx(120)


@on_bench
async def test_a_submission_that_two_hosts_have_is_listed_once(bench):
    other = type(bench)(bench.home.base + "/other")
    try:
        await asyncio.gather(bench.submit(), other.submit())
        await other.submit(2)
        assert await ids(bench, others=[other], limit=1) == [1, 2]
        assert await ids(bench, others=[other], flat=True, limit=1) == [1, 2, 3]
    finally:
        await other.close()
