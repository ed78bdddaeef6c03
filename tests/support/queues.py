"""The real queue and store in the test's own process, with a target that only takes note of what it is told."""

import asyncio
import contextlib

import pytest

from gpuce.home import Home
from gpuce.model.job import EDITION, JobSpec, Principal, Submission, Wait
from gpuce.model.life import Timing
from gpuce.queue.controls import Control
from gpuce.queue.queue import Queue
from gpuce.queue.records import SubmissionRecord
from gpuce.settings import Settings
from gpuce.store.jobs import Criteria
from gpuce.store.selection import Selection
from gpuce.store.store import Store
from gpuce.store.submissions import Key
from gpuce.store.tallies import EVERY_ID
from gpuce.system.reserve import DiskReserve
from gpuce.targets import registry
from gpuce.targets.target import Target


class Paper(Target):
    check = preview = control = devices = diagnose = None

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.stopped = []

    async def dispatch(self):
        pass

    def explain(self, job):
        return Wait("offered", "it is up to the target")

    def timing(self, job):
        return Timing()

    def stop(self, attempt, force):
        self.stopped.append(attempt.job.id)

    async def find_lost(self, submission, marked):
        return []


class Bench:
    def __init__(self, folder):
        self.home = Home({"GPUCE_HOME": str(folder)})
        self.home.create()
        self.settings = Settings()
        self._open()

    def _open(self):
        self._tasks = []
        self.store = Store(self.home.store, pytest.fail)
        reserve = DiskReserve(self.home.local, self.home.base, keep_file=False)
        self.queue = Queue(
            self.home, self.store, reserve, lambda work: self._tasks.append(asyncio.create_task(work))
        )
        self.queue.targets.configure(self.settings)
        self.target = self.queue.targets.get("paper")
        self.queue.start()

    async def close(self):
        await asyncio.sleep(0)
        for task in self._tasks:
            task.cancel()
        ended = await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.queue.durable()
        self.store.database.close()
        assert not [error for error in ended if isinstance(error, Exception)]

    async def restart(self):
        await self.close()
        self._open()

    async def submit(self, count=1, after=(), uid=0, subject=None, **options):
        first = self.store.next_id.get()
        spec = JobSpec(command=("true",), target="paper", **options)
        submission = Submission(
            id=first,
            count=count,
            sweep=True,
            owner=Principal(uid, subject),
            spec=spec,
            submitted_at=0,
            tag="t",
            edition=EDITION,
        )
        values = {"n": list(map(str, range(count)))}
        record = SubmissionRecord(
            submission=submission, key=Key(str(first), ""), parameters=values, after=list(after)
        )
        await self.queue.intake.add(record, record.jobs())
        return submission.ids

    def selection(self, ids=EVERY_ID):
        return Selection(self.store, [ids], Criteria())

    async def control(self, verb, ids=EVERY_ID):
        command = Control(self.queue, verb, self.selection(ids), asked_at=float("inf"))
        await command.carry_out()
        return command

    def jobs(self):
        return [job for page in self.store.jobs.pages(EVERY_ID, Criteria()) for job in page]

    def line(self, depth=3):
        return [job.id for job in self.queue.line(self.target, depth)]


def on_a_bench(folder, test):
    """Runs a coroutine function, which gets the bench."""

    async def run():
        bench = Bench(folder)
        try:
            await test(bench)
        finally:
            await bench.close()

    with _paper_registered():
        asyncio.run(run())


@contextlib.contextmanager
def _paper_registered():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry.KINDS, "paper", f"{__name__}:Paper")
        yield
