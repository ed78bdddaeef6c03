"""Which jobs are offered, and why the others wait."""

import asyncio

from gpuce.model.life import Ended, Started
from gpuce.settings import Settings
from gpuce.settings.limits import Limits
from tests.support.queues import on_a_bench


def start(bench, job_id):
    attempt = bench.queue.begin(bench.queue.job(job_id), bench.target, {})
    attempt.report(Started({}))
    return attempt


def why(bench, job_id):
    return bench.queue.explain(bench.queue.job(job_id)).code


def test_a_job_is_offered_exactly_when_no_reason_is_given_for_its_wait(tmp_path):
    async def test(bench):
        bench.queue.targets.configure(Settings(limits=Limits(gpus=3)))
        throttled, large, other = (
            await bench.submit(2, max_running=1),
            await bench.submit(gpus=3),
            await bench.submit(uid=7),
        )
        first = start(bench, throttled[0])
        assert [why(bench, job) for job in (throttled[1], *large, *other)] == [
            "throttled",
            "limit",
            "offered",
        ]
        assert bench.line() == [*other]

        bench.queue.drain("paper", "repairs")
        assert (bench.line(), why(bench, *other)) == ([], "drained")
        bench.queue.drain("paper", None)
        first.report(Ended({"exit_code": 0}))
        # The large one would fit alone, but not beside the one ahead of it.
        assert bench.line() == [throttled[1], *other]

    on_a_bench(tmp_path, test)


def test_thousands_of_distinct_requests_are_offered_a_few_at_a_time_and_hide_no_other_kind(tmp_path):
    async def test(bench):
        for seconds in range(1, 2001):
            await bench.submit(gpu_mem=80 << 30, time=seconds)
        small, urgent = await bench.submit(gpu_mem=8 << 30), await bench.submit(gpu_mem=80 << 30, priority=1)
        assert bench.line() == [*urgent, *range(1, 16), *small]
        await bench.control("cancel", range(1, 1996))
        await bench.restart()
        assert bench.line() == [*urgent, *range(1996, 2001), *small]

    on_a_bench(tmp_path, test)


def test_sweeps_that_are_throttled_hide_no_later_job(tmp_path):
    async def test(bench):
        for _ in range(40):
            start(bench, (await bench.submit(2, max_running=1))[0])
        last = await bench.submit()
        assert bench.line() == [*last]

    on_a_bench(tmp_path, test)


def test_while_a_sweep_is_stored_or_cancelled_others_go_on_and_none_of_it_is_offered(tmp_path):
    async def offered_during(bench, work):
        task, offered = asyncio.create_task(work), []
        while await asyncio.sleep(0) or not task.done():
            offered.append(bench.line())
        task.result()
        return offered

    async def test(bench):
        other = await bench.submit(uid=7)
        storing = await offered_during(bench, bench.submit(5000))
        start(bench, 5001)
        cancelling = asyncio.create_task(offered_during(bench, bench.control("cancel", range(2, 5002))))
        while not bench.target.stopped:
            await asyncio.sleep(0)
        assert bench.queue.job(5000).state == "waiting", "the running job hears first"
        for offered in storing, await cancelling:
            assert len(offered) > 1 and all(line == [*other] for line in offered)

    on_a_bench(tmp_path, test)
