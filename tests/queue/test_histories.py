"""The queue under random histories, with restarts, against a plain account of what must hold."""

import random
import time
from collections import Counter

import msgspec
import pytest

from gpuce.model.life import Ended, NeverStarted, Started
from gpuce.model.states import FINAL, VERBS, State
from gpuce.queue import dependencies
from gpuce.queue.dependencies import After
from gpuce.store.jobs import Whose
from tests.support.marks import slow_after
from tests.support.queues import on_a_bench

ENDINGS = {"succeed": {"exit_code": 0}, "fail": {"exit_code": 1}, "lose": {"cause": "lost"}}
STEPS = [
    *["add", "begin", "succeed", "fail"] * 3,
    "lose",
    "void",
    "end_pause",
    "cancel",
    "hold",
    "release",
    "retry",
    "purge",
]


class History:
    """Applies each step to a job for which it has a meaning."""

    def __init__(self, bench):
        self.bench = bench
        self.after, self.allowance, self.attempts = {}, {}, {}
        self.ended, self.succeeded, self.tokens = set(), set(), set()

    async def apply(self, step, choice):
        if step == "add":
            await self.add(choice)
        elif suitable := [job for job in self.bench.jobs() if self.suits(step, job)]:
            await self.act(step, suitable[choice % len(suitable)])

    async def add(self, choice):
        after = {job.id: choice % 5 < 3 for job in self.bench.jobs()[choice % 7 :][:2]}
        ranges = [After(upon, upon + 1, needs_success) for upon, needs_success in after.items()]
        retries = choice % 3
        for job in await self.bench.submit(1 + choice % 2, ranges, retries=retries, priority=choice % 4):
            self.after[job], self.allowance[job], self.attempts[job] = after, 1 + retries, 0

    @staticmethod
    def suits(step, job):
        if step == "end_pause":
            return job.due_at
        return job.state in VERBS[step] if step in VERBS else job.ready if step == "begin" else job.life

    async def act(self, step, job):
        bench = self.bench
        if step == "begin":
            for upon, needs_success in self.after[job.id].items():
                assert upon in (self.succeeded if needs_success else self.ended)
            bench.queue.begin(job, bench.target, {}).report(Started({"started_at": 1}))
            assert job.token not in self.tokens
            self.tokens.add(job.token)
            self.attempts[job.id] += 1
        elif step == "end_pause":
            bench.queue.ledger.end_pause(job)
        elif step == "void":
            bench.target.attempts[job.id].report(NeverStarted())
            self.attempts[job.id] -= 1
        elif step in ENDINGS:
            may_repeat = step == "fail" and not job.cancelling and job.attempts < self.allowance[job.id]
            bench.target.attempts[job.id].report(Ended(ENDINGS[step]))
            assert (job.state is State.WAITING) == may_repeat
            assert (job.state is State.SUCCEEDED) == (step == "succeed")
            self.succeeded |= {job.id} if step == "succeed" else set()
        elif (await bench.control(step, range(job.id, job.id + 1))).changed and step == "retry":
            self.allowance[job.id] = job.attempts + 1 + job.spec.retries

    async def check(self):
        bench = self.bench
        await bench.queue.prerequisites.settled()
        jobs = {job.id: job for job in bench.jobs()}
        self.ended |= {job.id for job in jobs.values() if job.state in FINAL}
        for job in jobs.values():
            assert job.attempts == self.attempts[job.id] == len(bench.store.history.receipts(job))
            assert bool(job.life) == (job.state is State.RUNNING) == (job.id in bench.target.attempts)
            assert (job.ended_at is not None) == (job.state in FINAL)
            assert job.reason or job.state is not State.HELD
            if job.blocked and job.state not in FINAL:
                awaited = [one.upon for one in bench.store.dependencies.within(job.submission.id)]
                assert awaited and all(jobs[upon].state not in FINAL for upon in awaited), "it waits for ever"
        ready = sorted(
            (job for job in jobs.values() if job.ready), key=lambda job: (-job.spec.priority, job.id)
        )
        assert bench.line(3) == [job.id for job in ready[:3]]
        assert bench.store.tallies.total(Whose()) == Counter(job.state for job in jobs.values())
        middle = range(2, 9)
        assert await bench.selection(middle).counts() == Counter(jobs[n].state for n in middle if n in jobs)

    async def restart(self):
        def stored():
            return [
                msgspec.structs.asdict(job) | {"life": job.life and (job.life.phase, job.life.stop)}
                for job in self.bench.jobs()
            ]

        await self.check()
        before = stored()
        await self.bench.restart()
        assert stored() == before


@pytest.mark.parametrize("seed", slow_after(4, range(30)))
def test_no_history_breaks_a_promise(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    # A pause between attempts is then ended only by a step.
    monkeypatch.setattr(time, "time", lambda: 1.8e9)
    # With none taken at once, every consequence is still pending when the daemon is restarted.
    if seed % 2:
        monkeypatch.setattr(dependencies, "_STEPS_AT_ONCE", ())

    async def live(bench):
        history = History(bench)
        for _ in range(100):
            await history.apply(chance.choice(STEPS), chance.randrange(420))
            if chance.random() < 0.05:
                await bench.restart()
            await history.check()
            if chance.random() < 0.05:
                await history.restart()

    on_a_bench(tmp_path, live)
