"""Commands that work in slices, with something else happening between two of them."""

import asyncio

import pytest

from gpuce.model.life import Ended
from gpuce.model.states import State
from gpuce.queue.dependencies import After
from gpuce.store.jobs import Whose
from gpuce.system import slices
from tests.support.queues import on_a_bench


@pytest.fixture(autouse=True)
def _thinnest_slices(monkeypatch):
    monkeypatch.setattr(slices, "_SLICE_SECONDS", -1)


async def after_turns(count, work):
    for _ in range(count):
        await asyncio.sleep(0)
    return await work


def fail(bench, job_id):
    bench.queue.begin(bench.queue.job(job_id), bench.target, {}).report(Ended({"exit_code": 1}))


def test_a_job_that_is_retried_during_a_purge_is_kept(tmp_path):
    async def test(bench):
        ids = await bench.submit(40)
        await bench.control("cancel")
        purge, retry = await asyncio.gather(
            bench.control("purge"), after_turns(10, bench.control("retry", ids[:1]))
        )
        assert (retry.changed.words(), purge.changed.words(), bench.line()) == (["1"], ["2-40"], [1])

    on_a_bench(tmp_path, test)


def test_a_job_that_another_purge_has_removed_meanwhile_is_passed_over(tmp_path):
    async def test(bench):
        await bench.submit()
        await bench.control("cancel")
        chosen = bench.jobs()
        await bench.control("purge")
        assert (await bench.queue.cleaner.purge(chosen)).jobs == []

    on_a_bench(tmp_path, test)


def test_no_job_waits_for_ever_for_one_that_fails_again_while_it_is_retried(tmp_path):
    async def test(bench):
        first = await bench.submit()
        sweep = await bench.submit(40, [After(first.start, first.stop, True)])
        fail(bench, *first)
        await bench.queue.prerequisites.settled()
        retry = asyncio.create_task(bench.control("retry"))
        while bench.queue.job(sweep[0]).state is not State.WAITING:
            await asyncio.sleep(0)
        fail(bench, *first)
        problems = (await retry).problems
        await bench.queue.prerequisites.settled()
        assert bench.store.tallies.total(Whose()) == {"failed": 1, "cancelled": 40}
        assert "needs job 1 to succeed" in problems[0]

    on_a_bench(tmp_path, test)
