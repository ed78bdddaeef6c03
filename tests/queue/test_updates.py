"""What an `update` asks of a target that has the jobs already, and what outlasts a daemon."""

import json

import pytest

from gpuce.model.errors import GpuceError
from gpuce.model.life import Acknowledged, Held, Started, Tick, Timing
from gpuce.model.states import State
from gpuce.queue.controls import Control
from gpuce.queue.ledger import Ledger
from tests.support.queues import on_a_bench


class Change:
    def __init__(self, **changes):
        self.changes = changes

    async def __call__(self, job):
        return job.submission.revised(json.dumps({"fields": self.changes}))


async def update(bench, **changes):
    command = Control(bench.queue, "update", bench.selection(), 0, revise=Change(**changes))
    await command.carry_out()
    return command


async def handed_over(bench, **options):
    job = bench.queue.job((await bench.submit(**options))[0])
    bench.queue.begin(job, bench.target, {}).report(Acknowledged("7", "queued"))
    return job


async def give_all_back(attempts):
    return list(attempts)


@pytest.mark.parametrize(
    ("options", "changes", "taken_back"),
    [
        ({}, {"max_running": 2}, True),
        ({"max_running": 4}, {"max_running": 2}, True),
        ({"max_running": 4}, {"max_running": 8}, False),
        ({"stdout": "{name}.out"}, {"name": "new"}, True),
        ({"stdout": "{id}.out"}, {"name": "new"}, False),
    ],
)
def test_a_job_is_taken_back_only_if_it_would_not_run_as_changed(folder, options, changes, taken_back):
    async def test(bench):
        job = await handed_over(bench, **options)
        bench.target.take_back = give_all_back
        assert (await update(bench, **changes)).changed.words() == [str(job.id)]
        assert (job.life is None) == taken_back

    on_a_bench(folder, test)


def test_a_hold_after_a_failed_update_outlasts_the_next(folder):
    async def fail(attempts):
        raise GpuceError("the scheduler is down")

    async def hold(verb, attempts):
        attempts[0].report(Held("held on request"))

    async def test(bench):
        job = await handed_over(bench)
        bench.target.take_back, bench.target.control = fail, hold
        assert (await update(bench, gpus=2)).problems == ["the scheduler is down"]
        await bench.control("hold")
        bench.target.take_back = give_all_back
        await update(bench, gpus=2)
        assert (job.state, job.life, job.spec.gpus) == (State.HELD, None, 2)

    on_a_bench(folder, test)


def test_a_shared_site_stores_the_time_that_an_attempt_has_run(folder):
    async def test(bench):
        job, timing = await handed_over(bench), Timing(max_run=1000)
        ledger = Ledger(bench.store, str, shared=True)
        ledger.apply(job, Started({}, ago=500), timing)
        ledger.apply(job, Tick(), timing)
        stored = bench.store.database.value("SELECT life FROM jobs WHERE id = ?", job.id)
        assert min(json.loads(stored)["spent"]) >= 500

    on_a_bench(folder, test)
