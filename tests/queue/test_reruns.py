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


@pytest.mark.parametrize(("snapshot", "state"), [(True, State.FAILED), (False, State.WAITING)])
def test_work_is_not_done_again_because_a_snapshots_files_could_not_come_back(folder, snapshot, state):
    async def test(bench):
        job = bench.queue.job((await bench.submit(retries=1, snapshot=snapshot))[0])
        pauses(bench, job, [{"exit_code": 0, "cause": "transfer", "message": "the disk is full"}])
        assert job.state is state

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


WARNED, DONE, LATE = {"warned": True}, {"done": True}, {"cause": "timeout", "message": "late"}


def test_the_warning_the_done_file_and_the_cause_decide_what_follows(folder):
    resumed, succeeded = ("waiting", None, 1), ("succeeded", None, 0)
    cases = [
        ({"exit_code": 0}, succeeded),
        ({"exit_code": 1}, ("failed", "exit_code", 0)),
        ({"exit_code": 0, **WARNED}, resumed),
        ({"exit_code": 1, **WARNED}, resumed),
        ({"signal": 10, **WARNED}, resumed),
        ({"cause": "terminated", **WARNED}, resumed),
        ({"cause": "oom", **WARNED}, ("failed", "oom", 0)),
        ({"cause": "cancelled", **WARNED}, ("cancelled", "cancelled", 0)),
        ({"cause": "node_failure", **WARNED}, ("failed", "node_failure", 0)),
        ({"exit_code": 0, **WARNED, **DONE}, succeeded),
        ({"exit_code": 1, **WARNED, **DONE}, ("failed", "exit_code", 0)),
        ({"exit_code": 0, **LATE}, resumed),
        ({"exit_code": 0, "cause": "preempted"}, resumed),
        ({"exit_code": 0, **LATE, **DONE}, succeeded),
        ({"signal": 15, **LATE, **DONE}, ("failed", "timeout", 0)),
        ({"exit_code": 0, "cause": "transfer", **DONE}, ("failed", "transfer", 0)),
    ]

    async def test(bench):
        async def after(receipt, **options):
            job = bench.queue.job((await bench.submit(**options))[0])
            bench.queue.begin(job, bench.target, {}).report(Ended(receipt))
            return job

        for receipt, expected in cases:
            job = await after(receipt, resume_on=("timeout", "preempted"))
            assert (job.state, job.reason_code, job.resumes) == expected, receipt
        assert (await after({"exit_code": 0, **WARNED})).state is State.SUCCEEDED
        assert (await after({"exit_code": 0, **LATE, **DONE})).state is State.FAILED
        spent = await after(LATE, resume_on=("timeout",), max_resumes=0)
        assert spent.reason == "late; it has had all of its --max-resumes (0)"

    on_a_bench(folder, test)
