"""Every change in a job's life. Targets report here, and each change is written as it is made."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from gpuce.home import Home
from gpuce.model.attempt import Receipt
from gpuce.model.errors import Refused
from gpuce.model.job import Job, Submission
from gpuce.model.states import FINAL, MOVES, ON_REQUEST, UNFINISHED, State, outcome
from gpuce.store import names
from gpuce.store.database import Database
from gpuce.store.jobs import JobTable, to_json
from gpuce.store.receipts import checked
from gpuce.store.usage import record_usage
from gpuce.system import owners

IS_UNFINISHED = "state IN ({})".format(", ".join(f"'{state}'" for state in sorted(UNFINISHED)))


class Ledger:
    def __init__(self, database: Database, home: Home) -> None:
        self.database = database
        self.home = home
        self.jobs = JobTable(database)
        # The jobs that have an attempt with their target.
        self.open = {job.id: job for job in self.jobs.where("open")}
        # Called with each job that has changed.
        self.listeners: list[Callable[[Job], None]] = []

    def has_unfinished(self) -> bool:
        return bool(self.open or self.database.value(f"SELECT 1 FROM jobs WHERE {IS_UNFINISHED} LIMIT 1"))

    def receipts(self, job: Job) -> list[Receipt]:
        """Of each attempt, in order."""
        rows = self.database.rows("SELECT receipt FROM attempts WHERE job = ? ORDER BY serial", job.id)
        return [json.loads(receipt) for (receipt,) in rows]

    def events(self, job: Job) -> list[tuple[float, str]]:
        return self.database.rows("SELECT at, event FROM events WHERE job = ? ORDER BY number", job.id)

    def awaited(self, job: Job) -> list[int]:
        """The jobs that it still depends on."""
        rows = self.database.rows("SELECT upon FROM dependencies WHERE submission = ?", job.submission.id)
        return [upon for (upon,) in rows]

    # What front ends ask for.

    def add(
        self,
        submission: Submission,
        key: str,
        fingerprint: str,
        jobs: Iterable[Job],
        after: Mapping[int, bool],
    ) -> None:
        """`after` gives the jobs to wait for, and whether each must succeed."""
        self.jobs.insert(submission, key, fingerprint, jobs)
        self.database.write_many(
            "INSERT INTO dependencies VALUES (?, ?, ?)", ((submission.id, *pair) for pair in after.items())
        )
        for upon in after:
            if (job := self.jobs.get(upon)) and job.state in FINAL:
                self._settle_dependants(job)

    def move(self, job: Job, state: State, reason: str | None = None, code: str | None = None) -> None:
        """To another state, or to the same one for another reason."""
        if (job.state, job.reason, job.reason_code) != (state, reason, code):
            self._change(job, state, reason, code)
            if state in FINAL:
                self._settle_dependants(job)

    def cancel(self, job: Job, reason: str = ON_REQUEST) -> None:
        """A job with an open attempt is only marked; its target ends the attempt."""
        if not job.open:
            self.move(job, State.CANCELLED, reason, "cancelled")
        elif not job.cancelling:
            job.cancelling, job.handle["cancel_reason"] = True, reason
            self._log(job, "cancelling")
            self.jobs.save(job)

    def retry(self, job: Job) -> None:
        awaited = self.awaited(job)
        for upon in awaited:
            if (other := self.jobs.get(upon)) is None or other.state in FINAL:
                raise Refused(f"job {job.id} needs job {upon} to succeed; retry that one too")
        job.blocked, job.retries_left, job.native_id = bool(awaited), job.spec.retries, None
        self._log(job, "retry")
        self._change(job, State.WAITING)

    def purge(self, job: Job) -> None:
        """Files go first: that frees a full disk, and a crash then leaves no secret without its job."""
        submission = job.submission
        owners.remove_folder(self.home.job_folder(job.id), submission.owner.uid)
        self.jobs.delete(job)
        for table in "attempts", "events":
            self.database.write(f"DELETE FROM {table} WHERE job = ?", job.id)
        ids = submission.ids
        if not self.database.value("SELECT 1 FROM jobs WHERE id BETWEEN ? AND ? LIMIT 1", ids[0], ids[-1]):
            owners.remove_folder(self.home.submission_folder(submission.id), submission.owner.uid)
            key = self.database.value("SELECT key FROM submissions WHERE id = ?", submission.id)
            names.release_key(self.home, key)
            self.database.write("DELETE FROM submissions WHERE id = ?", submission.id)
            self.database.write("DELETE FROM dependencies WHERE submission = ?", submission.id)

    def withdraw(self, submission: Submission) -> None:
        """Forgets a submission that its target has refused, and that was never acknowledged."""
        for job in self.jobs.each(submission.ids):
            self.open.pop(job.id, None)
            self.purge(job)

    # What targets report.

    def begin(self, job: Job, handle: dict[str, Any], started: Receipt | None = None) -> None:
        """Opens an attempt, which must not start before this is committed. `started` makes it running."""
        assert job.ready
        if self.home.system:
            with suppress(OSError):  # Its shepherd will find the disk full, and say so.
                owners.provide_folder(self.home.job_folder(job.id), job.submission.owner.uid)
        job.attempts += 1
        job.serial += 1
        job.open, job.handle, job.native_id = True, handle, None
        self.open[job.id] = job
        self._keep(job, started or {})
        self._change(job, State.WAITING if started is None else State.RUNNING)

    def note(self, job: Job, receipt: Receipt) -> None:
        """What is known so far of the open attempt."""
        self._keep(job, checked(receipt) or {})

    def _keep(self, job: Job, receipt: Receipt) -> None:
        self.database.write(
            "INSERT OR REPLACE INTO attempts VALUES (?, ?, ?)", job.id, job.serial, to_json(receipt)
        )

    def void(self, job: Job) -> None:
        """The open attempt has not started and never will, so it does not count."""
        self.database.write("DELETE FROM attempts WHERE job = ? AND serial = ?", job.id, job.serial)
        job.attempts -= 1
        if reason := self._close(job):
            self.move(job, State.CANCELLED, reason, "cancelled")
        else:
            self._change(job, State.HELD if job.state is State.HELD else State.WAITING)

    def finish(self, job: Job, receipt: Receipt) -> None:
        """The open attempt is over, and none of its processes is left."""
        receipt = checked(receipt) or {"cause": "lost", "message": "its receipt is damaged"}
        receipt["ended_at"] = receipt.get("ended_at") or time.time()
        self._keep(job, receipt)
        record_usage(self.database, job, receipt)
        state, code, reason = outcome(receipt, self._close(job))
        if state is State.FAILED and job.retries_left:
            job.retries_left -= 1
            self._log(job, "failed")
            self._change(job, State.WAITING)
        else:
            self._change(job, state, reason, code, receipt["ended_at"])
            self._settle_dependants(job)

    def _close(self, job: Job) -> str | None:
        """Returns the reason for a cancel that was waiting for this."""
        reason = job.handle.get("cancel_reason", ON_REQUEST) if job.cancelling else None
        job.open, job.handle, job.cancelling, job.stale = False, {}, False, False
        del self.open[job.id]
        return reason

    def _change(
        self,
        job: Job,
        state: State,
        reason: str | None = None,
        code: str | None = None,
        at: float | None = None,
    ) -> None:
        assert state in MOVES[job.state], f"job {job.id} cannot go from {job.state} to {state}"
        if state is not job.state:
            self._log(job, state)
        job.state, job.reason, job.reason_code = state, reason, code
        job.ended_at = (at or time.time()) if state in FINAL else None
        self.jobs.save(job)
        for listener in self.listeners:
            listener(job)

    def _log(self, job: Job, event: str) -> None:
        self.database.write(
            "INSERT INTO events SELECT ?1, coalesce(max(number), 0) + 1, ?2, ?3 FROM events WHERE job = ?1",
            *(job.id, time.time(), event),
        )

    def _settle_dependants(self, first: Job) -> None:
        """Frees or cancels what waited for a job that has ended, and so on down the chain."""
        ended = [(first.id, first.state)]
        while ended:
            upon, state = ended.pop()
            query = "SELECT submission, needs_success FROM dependencies WHERE upon = ?"
            for submission, needs_success in self.database.rows(query, upon):
                ids = self.jobs.submission(submission).ids
                if needs_success and state is not State.SUCCEEDED:
                    for job in self.jobs.each(ids, IS_UNFINISHED):
                        reason = f"it needed job {upon} to succeed, and that ended as {state}"
                        self._change(job, State.CANCELLED, reason, "dependency")
                        ended.append((job.id, job.state))
                    continue
                self.database.write(
                    "DELETE FROM dependencies WHERE submission = ? AND upon = ?", submission, upon
                )
                if not self.database.value(
                    "SELECT 1 FROM dependencies WHERE submission = ? LIMIT 1", submission
                ):
                    for job in self.jobs.each(ids, IS_UNFINISHED):
                        job.blocked = False
                        self._change(job, job.state, job.reason, job.reason_code)
