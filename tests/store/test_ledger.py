"""The ledger's state machine under random histories, with restarts."""

import asyncio
import tempfile
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuce.home import Home
from gpuce.model.errors import Refused
from gpuce.model.job import Job, JobSpec, Principal, Submission
from gpuce.model.states import FINAL, VERBS, State, outcome
from gpuce.store.database import Database
from gpuce.store.ledger import Ledger

ENDINGS = {"succeed": {"exit_code": 0}, "fail": {"exit_code": 1}, "lose": {"cause": "lost"}}
STEPS = [
    *["add", "begin", "succeed", "fail"] * 3,
    "lose",
    "void",
    "cancel",
    "hold",
    "release",
    "retry",
    "purge",
]


class History:
    """Applies each step to a job for which it has a meaning, and keeps its own account of what must hold."""

    def __init__(self, folder):
        self.home = Home({"GPUCE_HOME": folder})
        self.ledger = Ledger(Database(":memory:", pytest.fail), self.home)
        self.after, self.allowance, self.attempts = {}, {}, {}
        self.ended, self.succeeded, self.tokens = set(), set(), set()

    def jobs(self):
        return self.ledger.jobs.where("1 ORDER BY id")

    def apply(self, step, choice):
        if step == "add":
            self.add(choice)
        elif suitable := [job for job in self.jobs() if self.suits(step, job)]:
            self.act(step, suitable[choice % len(suitable)])
        self.ended |= {job.id for job in self.jobs() if job.state in FINAL}

    def add(self, choice):
        first, count, retries = len(self.after) + 1, 1 + choice % 2, choice % 3
        after = {job.id: choice % 5 < 3 for job in self.jobs()[choice % 7 :][:2]}
        spec = JobSpec(retries=retries, priority=choice % 4)
        submission = Submission(
            id=first, count=count, sweep=True, owner=Principal(0), spec=spec, submitted_at=0, tag="t"
        )
        jobs = [
            Job(id=job, submission=submission, name="job", blocked=bool(after), retries_left=retries)
            for job in submission.ids
        ]
        self.ledger.add(submission, str(first), "", jobs, after)
        for job in submission.ids:
            self.after[job], self.allowance[job], self.attempts[job] = after, 1 + retries, 0

    @staticmethod
    def suits(step, job):
        return job.state in VERBS[step] if step in VERBS else job.ready if step == "begin" else job.open

    def act(self, step, job):
        ledger = self.ledger
        if step == "begin":
            for upon, needs_success in self.after[job.id].items():
                assert upon in (self.succeeded if needs_success else self.ended)
            ledger.begin(job, {}, {"started_at": 1})
            assert job.token not in self.tokens
            self.tokens.add(job.token)
            self.attempts[job.id] += 1
        elif step == "void":
            ledger.void(job)
            self.attempts[job.id] -= 1
        elif step in ENDINGS:
            may_repeat = step == "fail" and not job.cancelling and job.attempts < self.allowance[job.id]
            ledger.finish(job, ENDINGS[step])
            assert (job.state is State.WAITING) == may_repeat
            assert (job.state is State.SUCCEEDED) == (step == "succeed")
            self.succeeded |= {job.id} if step == "succeed" else set()
        elif step == "retry":
            with suppress(Refused):
                ledger.retry(job)
                self.allowance[job.id] = job.attempts + 1 + job.spec.retries
        elif step in ("hold", "release"):
            ledger.move(job, *((State.HELD, "held on request") if step == "hold" else (State.WAITING,)))
        else:
            getattr(ledger, step)(job)

    def check(self):
        jobs = {job.id: job for job in self.jobs()}
        for job in jobs.values():
            assert job.attempts == self.attempts[job.id] == len(self.ledger.receipts(job))
            assert job.open == (job.state is State.RUNNING) == (job.id in self.ledger.open)
            assert (job.ended_at is not None) == (job.state in FINAL)
            assert job.reason or job.state is not State.HELD
            if job.blocked and job.state not in FINAL:
                awaited = self.ledger.awaited(job)
                assert awaited and all(jobs[upon].state not in FINAL for upon in awaited), "it waits for ever"
        ready = sorted(
            (job for job in jobs.values() if job.ready), key=lambda job: (-job.spec.priority, job.id)
        )
        assert list(self.ledger.jobs.heads("local", 3).values()) == ([ready[:3]] if ready else [])

    def restart(self):
        before = [msgspec.structs.asdict(job) for job in self.jobs()]
        self.ledger = Ledger(self.ledger.database, self.home)
        assert [msgspec.structs.asdict(job) for job in self.jobs()] == before


@settings(max_examples=120)
@given(st.randoms(use_true_random=True))
def test_no_history_breaks_a_promise(random):
    async def live(history):
        for _ in range(60):
            history.apply(random.choice(STEPS), random.randrange(420))
            history.check()
            if random.random() < 0.1:
                history.restart()
        history.ledger.database.close()

    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(live(History(folder)))


@pytest.mark.parametrize(
    ("receipt", "cancel_reason", "expected"),
    [
        ({"exit_code": 0}, "on request", ("succeeded", None)),
        ({"exit_code": 0, "cause": "timeout"}, None, ("failed", "timeout")),
        ({"signal": 9}, None, ("failed", "signal")),
        ({"signal": 15}, "on request", ("cancelled", "cancelled")),
        ({"cause": "lost"}, None, ("lost", "lost")),
    ],
)
def test_the_outcome_of_a_receipt(receipt, cancel_reason, expected):
    assert outcome(receipt, cancel_reason)[:2] == expected
