"""The ledger counts each attempt once, also when the journal has brought it back before its ending is seen again."""

import asyncio
import shutil
import time

import pytest

from gpuce.model.job import JobSpec, Principal, StoredJob, Submission
from gpuce.model.life import Acknowledged, Ended, Life, Timing
from gpuce.queue.ledger import Ledger
from gpuce.store.store import Store
from gpuce.store.submissions import Key


def test_a_retry_that_ended_after_the_backup_counts_once(tmp_path):
    path, backup, began = tmp_path / "store.db", tmp_path / "backup", time.time() - 5000

    def opened():
        store = Store(str(path), pytest.fail)
        store.journal.catch_up()
        return store, Ledger(store, lambda target: "slurm", True)

    def begin(ledger, job, serial):
        ledger.begin(job, Life(target="slurm", handle={}, opened_at=began), serial)
        ledger.apply(job, Acknowledged(str(100 + serial), "queued"), Timing())

    def fail_and_succeed(ledger):
        job = ledger.open[1]
        for serial, exit_code in (1, 1), (2, 0):
            receipt = {"started_at": began + 1000 * serial, "seconds": 900, "exit_code": exit_code}
            ledger.apply(job, Ended(receipt, confirmed=True), Timing())
            if exit_code:
                begin(ledger, job, serial + 1)

    async def course():
        store, ledger = opened()
        spec = JobSpec(command=("true",), target="slurm", retries=1)
        submission = Submission(
            id=1, count=1, sweep=False, owner=Principal(1), spec=spec, submitted_at=began, tag="tag"
        )
        store.submissions.add(submission, Key("key", "request"))
        store.submissions.set_whole(1, True)
        store.jobs.add([StoredJob(id=1, submission=submission, name="true", retries_left=1)])
        begin(ledger, store.jobs.get(1), 1)
        store.database.close()
        shutil.copy(path, backup)
        for _ in "before the restore", "after it":
            shutil.copy(backup, path)
            store, ledger = opened()
            fail_and_succeed(ledger)
            counted = sorted(store.database.rows("SELECT native_id FROM usage"))
            store.database.close()
            assert counted == [("101",), ("102",)]

    asyncio.run(course())
