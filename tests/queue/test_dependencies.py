"""The work that dependencies cost grows in step with their number. It is counted in SQLite's own steps."""

import pytest

from gpuce.model.life import Ended
from gpuce.queue.dependencies import After
from gpuce.store.jobs import Whose
from tests.support.queues import on_a_bench


async def one_after_a_sweep(bench, size):
    sweep = await bench.submit(size)
    await bench.submit(after=[After(sweep.start, sweep.stop, True)])
    return sweep


async def a_sweep_after_a_sweep(bench, size):
    sweep = await bench.submit(size)
    await bench.submit(size, [After(sweep.start, sweep.stop, True)])
    return sweep


async def many_after_one(bench, size):
    first = await bench.submit()
    for _ in range(size):
        await bench.submit(after=[After(first.start, first.stop, True)])
    return first


async def one_after_each(bench, size):
    sweep = await bench.submit(size)
    for job in sweep:
        await bench.submit(after=[After(job, job + 1, True)])
    return sweep


async def a_chain(bench, size):
    last = first = await bench.submit()
    for _ in range(size):
        last = await bench.submit(after=[After(last.start, last.stop, True)])
    return first


async def cancel(bench, ids):
    await bench.control("cancel", ids)


async def succeed(bench, ids):
    while line := bench.queue.line(bench.target, 1):
        bench.queue.begin(line[0], bench.target, {}).report(Ended({"exit_code": 0}))
        await bench.queue.prerequisites.settled()


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "state"), [(cancel, "cancelled"), (succeed, "succeeded")])
@pytest.mark.parametrize(
    "shape", [one_after_a_sweep, a_sweep_after_a_sweep, many_after_one, one_after_each, a_chain]
)
def test_ten_times_the_jobs_cost_about_ten_times_the_work(tmp_path, shape, ending, state):
    steps = {}

    async def measure(bench):
        ids, counted = await shape(bench, size), []
        bench.store.database._connection.set_progress_handler(lambda: counted.append(None), 20)
        await ending(bench, ids)
        await bench.queue.prerequisites.settled()
        steps[size] = len(counted)
        assert set(bench.store.tallies.total(Whose())) == {state}

    for size in 60, 600:
        on_a_bench(tmp_path / str(size), measure)
    assert steps[600] < 15 * steps[60]


def test_a_prerequisite_that_is_purged_during_the_submission_is_not_taken_to_have_succeeded(tmp_path):
    async def test(bench):
        sweep = await bench.submit(3)
        for verb in "cancel", "purge":
            await bench.control(verb, sweep[1:2])
        needs_success, needs_an_end = [
            (await bench.submit(after=[After(sweep[1], sweep[2], needed)]))[0] for needed in (True, False)
        ]
        assert bench.queue.job(needs_success).reason_code == "dependency"
        assert bench.queue.job(needs_an_end).ready

    on_a_bench(tmp_path, test)
