import time

import pytest

from gpuce.model.life import Ended
from gpuce.model.states import State
from tests.support.queues import on_a_bench


def pauses(bench, job, receipts):
    """Ends an attempt with each receipt, and gives the pause that followed it."""
    found = []
    for receipt in receipts:
        bench.queue.begin(job, bench.target, {}).report(Ended(receipt))
        found.append(round(job.due_at - time.time()) if job.due_at else 0)
        if job.due_at:
            assert bench.line() == [] and bench.queue.explain(job).code == "backoff"
            bench.queue.ledger.end_pause(job)
    return found


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0, [0, 2, 4, 8, 16, 32, 64, 128, 256, 300, 0]), (100, [0] * 7 + [28, 156, 200, 0])],
)
def test_quick_failures_are_tried_again_ever_further_apart(folder, monkeypatch, seconds, expected):
    monkeypatch.setattr(time, "time", lambda: 1.8e9)

    async def test(bench):
        job = bench.queue.job((await bench.submit(retries=10))[0])
        assert pauses(bench, job, [{"exit_code": 1, "seconds": seconds}] * 11) == expected
        assert job.state is State.FAILED

    on_a_bench(folder, test)


@pytest.mark.parametrize("jump", [10, -10_000])
def test_a_pause_outlives_the_daemon_and_ends_also_if_the_clock_is_set_back(folder, monkeypatch, jump):
    now = [1.8e9]
    monkeypatch.setattr(time, "time", lambda: now[0])

    async def test(bench):
        job = bench.queue.job((await bench.submit(retries=5))[0])
        for _ in range(2):
            bench.queue.begin(job, bench.target, {}).report(Ended({"exit_code": 1}))
        await bench.restart()
        assert bench.line() == []
        now[0] += jump
        await bench.queue.changes.after(bench.queue.changes.cursor, timeout=60)
        assert bench.line() == [job.id]

    on_a_bench(folder, test)


def test_resumes_are_counted_apart_from_retries(folder):
    async def test(bench):
        job = bench.queue.job((await bench.submit(retries=1, resume_on=("timeout",), max_resumes=2))[0])
        timeout, crash = {"cause": "timeout", "message": "late"}, {"exit_code": 1}
        assert pauses(bench, job, [timeout, crash, timeout]) == [0, 0, 0]
        assert job.state is State.WAITING
        pauses(bench, job, [timeout])
        assert (job.state, job.reason_code, job.attempts) == (State.FAILED, "timeout", 4)

    on_a_bench(folder, test)
