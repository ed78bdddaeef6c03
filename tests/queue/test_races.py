"""Commands that work in slices, with something else happening between two of them."""

import asyncio

import pytest

from gpuce.system import slices
from tests.support.queues import on_a_bench


@pytest.fixture(autouse=True)
def _thinnest_slices(monkeypatch):
    monkeypatch.setattr(slices, "_SLICE_SECONDS", -1)


async def after_turns(count, work):
    for _ in range(count):
        await asyncio.sleep(0)
    return await work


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
        assert await bench.queue.cleaner.purge(chosen) == []

    on_a_bench(tmp_path, test)
