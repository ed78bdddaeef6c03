"""Every change to a job. Each is written as it is made, and nothing else writes one. It touches no file."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence

from gpuce.model.attempt import Receipt
from gpuce.model.job import StoredJob, Submission
from gpuce.model.life import Acknowledged, Ended, Event, Life, Phase, Started, Timing
from gpuce.model.names import name_of
from gpuce.model.states import FINAL, State
from gpuce.queue.allocations import AllocationLedger
from gpuce.queue.believing import believed
from gpuce.queue.life import Close, GiveUp, Note, Show, TellToStop, advance, differs_in_store, outcome
from gpuce.queue.load import Load
from gpuce.queue.reruns import judged, rerun_after, rerun_as_told
from gpuce.store import usage
from gpuce.store.jobs import Criteria
from gpuce.store.opennotes import OpenNote
from gpuce.store.store import Store


class Ledger:
    """`kind_of` gives a target's kind, for the accounts. With `shared`, the jobs' owners are not trusted."""

    def __init__(self, store: Store, kind_of: Callable[[str], str], shared: bool) -> None:
        self._store = store
        self._kind_of = kind_of
        self._shared = shared
        # The jobs that have an attempt with a target, and what those attempts hold.
        self.open: dict[int, StoredJob] = {}
        self.load = Load()
        self.allocations = AllocationLedger(store, self.load, kind_of, shared)
        # Called with each job whose state has changed, or that has become ready.
        self.listeners: list[Callable[[StoredJob], None]] = []
        for job in store.jobs.with_open_attempts():
            self._opened(job)

    # For a job with no open attempt.

    def hold(self, job: StoredJob, reason: str = "held on request") -> None:
        self._show(job, Show(State.HELD, "held", reason))

    def release(self, job: StoredJob) -> None:
        self._show(job, Show(State.WAITING))

    def cancel(self, job: StoredJob, reason: str, code: str = "cancelled") -> None:
        self._show(job, Show(State.CANCELLED, code, reason))

    def unblock(self, job: StoredJob) -> None:
        job.blocked = False
        self._show(job, Show(job.state, job.reason_code, job.reason))

    def end_pause(self, job: StoredJob) -> None:
        job.due_at = None
        self._show(job, Show(job.state, job.reason_code, job.reason))

    def retry(self, job: StoredJob, blocked: bool) -> None:
        job.blocked, job.retries_left, job.resumes, job.native_id = blocked, job.spec.retries, 0, None
        job.warnings = ()
        self._store.history.log(job, time.time(), "retry")
        self._show(job, Show(State.WAITING))

    def revise(self, job: StoredJob, revised: Submission, event: str = "updated") -> None:
        before, after = job.spec, revised.spec
        job.retries_left = max(job.retries_left + after.retries - before.retries, 0)
        job.due_at = None
        name = job.name if after.name == before.name else name_of(after, job.params, job.line)
        self._store.history.log(job, time.time(), event)
        if job.life is not None:
            self.load.add(job, -1)
        self._store.jobs.revise(job, revised, name)
        if job.life is not None:
            self.load.add(job)

    def warn(self, job: StoredJob, warnings: Sequence[str]) -> None:
        job.warnings = warnings
        self._store.jobs.save(job)

    def delete(self, job: StoredJob) -> None:
        self._store.jobs.delete(job)
        self._store.history.delete(job)

    def discard(self, job: StoredJob, reason: str) -> None:
        """Cancels it only in memory, for a job that is about to be deleted from a disk that may be full."""
        job.state, job.reason, job.reason_code = State.CANCELLED, reason, "cancelled"
        for listener in self.listeners:
            listener(job)

    def begin(self, job: StoredJob, life: Life, serial: int) -> None:
        """Opens an attempt, which must not start before this is committed."""
        assert job.life is None and job.state not in FINAL and serial > job.serial
        job.attempts += 1
        job.serial, job.life, job.native_id = serial, life, None
        job.reason = job.reason_code = job.due_at = None
        self._opened(job)
        self._store.history.keep_receipt(job, serial, {})
        self._store.jobs.save(job)
        self._note(job, None)

    def reopen(self, job: StoredJob, life: Life, serial: int) -> None:
        """Opens an attempt that the store had lost."""
        if job.state is State.HELD:
            # It is past holding, and `release` would ask a target that has not found it yet.
            self.release(job)
        if job.blocked:
            # Its wait was over when it started, and must not begin again if it is tried again.
            self.unblock(job)
        if life.from_files:
            # Each serial that was passed over may have been a retry, which must not be had again.
            retries = min(serial - job.serial - 1, job.retries_left)
            job.attempts, job.retries_left = job.attempts + retries, job.retries_left - retries
        self.begin(job, life, serial)

    def reopen_as_noted(self, job: StoredJob, note: OpenNote) -> None:
        if job.state in FINAL:
            self.retry(job, blocked=False)
        job.attempts, job.retries_left = note.attempts - 1, note.retries_left
        self.reopen(job, note.life, note.serial)
        if note.native_id is not None:
            self.apply(job, Acknowledged(note.native_id, f"queued on {note.life.target}"), Timing())
        if note.progress is not None:
            self.apply(job, Started(note.progress), Timing())

    # For a submission that moves between hosts.

    def take_in(self, submission: Submission, other: Store) -> Iterator[None]:
        """Copies it from another store. It is not whole yet."""
        self._store.submissions.add(submission, other.submissions.key(submission.id))
        for page in filter(None, other.jobs.pages(submission.ids, Criteria())):
            self._store.jobs.add(page)
            for job in page:
                self._store.history.copy(job, other.history)
                if job.life is not None and (own := self._store.jobs.get(job.id)):
                    self._opened(own)
            yield
        self.allocations.take_in(submission.id, other)
        for dependency in other.dependencies.within(submission.id):
            self._store.dependencies.add(dependency)
            yield

    def let_go(self, submission: Submission) -> Iterator[None]:
        """Another store has it now, so its files stay, and so do the jobs that wait for it."""
        for page in self._store.jobs.pages(submission.ids, Criteria()):
            for job in page:
                if self.open.pop(job.id, None):
                    self.load.add(job, -1)
                self.delete(job)
            yield
        yield from self._store.dependencies.clear(submission.id)
        self.allocations.let_go(submission.id)
        self._store.submissions.delete(submission.id)

    # For a job with an open attempt.

    def apply(self, job: StoredJob, event: Event, timing: Timing) -> list[TellToStop | GiveUp]:
        """Returns what is left for its target to do."""
        before = job.life
        assert before is not None
        life, instructions = advance(before, believed(event, before, self._shared), time.monotonic(), timing)
        changed = differs_in_store(before, life, self._shared)
        if life.gpus != before.gpus:
            self.load.add(job, -1)
            job.life = life
            self.load.add(job)
        job.life = life
        if isinstance(event, Acknowledged):
            job.native_id, changed = event.native_id, True
            if before.phase is Phase.OFFERED:
                self._note(job, None)
        if job.cancelling and life.stop != before.stop:
            self._store.history.log(job, time.time(), "cancelling")
        for_target: list[TellToStop | GiveUp] = []
        for instruction in instructions:
            match instruction:
                case Note(progress):
                    self._store.history.keep_receipt(job, job.serial, progress)
                    self._note(job, progress)
                case Show(state, code, reason):
                    if (state, code, reason) != (job.state, job.reason_code, job.reason):
                        self._show(job, instruction)
                        changed = False
                case Close(receipt, shown):
                    again = event.again if isinstance(event, Ended) else None
                    if receipt is not None and again is None:
                        receipt = judged(job, receipt)
                        shown = outcome(receipt, life.stop)
                    self._close(job, life, receipt, shown, again)
                case _:
                    for_target.append(instruction)
        if changed:
            self._store.jobs.save(job)
        return for_target

    def _note(self, job: StoredJob, progress: Receipt | None) -> None:
        if self._shared and job.life is not None and not (job.life.from_files or job.life.packed):
            self._store.open_notes.keep(job, progress)

    def _opened(self, job: StoredJob) -> None:
        self.open[job.id] = job
        self.load.add(job)

    def _close(
        self, job: StoredJob, life: Life, receipt: Receipt | None, outcome: Show, again: bool | None
    ) -> None:
        self.load.add(job, -1)
        job.life = None
        del self.open[job.id]
        if self._shared and not life.packed:
            self._store.open_notes.drop(job.id)
        if receipt is None:
            job.attempts, job.native_id = job.attempts - 1, None
            self._store.history.drop_receipt(job)
            self._show(job, outcome)
            return
        job.blocked = False  # A target that kept it waiting for other jobs may have known sooner.
        self._store.history.keep_receipt(job, job.serial, receipt)
        rows = [] if life.packed else usage.rows_of(job, life.target, self._kind_of(life.target), receipt)
        # Files do not say which attempt it was, but in a private queue they give the very times that were counted.
        is_counted = usage.has_times if life.from_files and not self._shared else usage.has_run
        if rows and not is_counted(self._store.database, rows[0]):
            self._store.journal.add_usage(rows)
        rerun = rerun_as_told(job, receipt) if again else None
        if again is None and outcome.state is State.FAILED:
            rerun = rerun_after(job, receipt)
        if rerun:
            job.resumes += rerun.is_resume
            job.retries_left = max(job.retries_left - (not rerun.is_resume), 0)
            job.due_at = time.time() + rerun.pause if rerun.pause else None
            self._store.history.log(job, time.time(), "interrupted" if rerun.is_resume else "failed")
            outcome = Show(State.WAITING)
        self._show(job, outcome, receipt["ended_at"])

    def _show(self, job: StoredJob, shown: Show, ended_at: float | None = None) -> None:
        now = time.time()
        if shown.state is not job.state:
            self._store.history.log(job, now, shown.state)
        job.state, job.reason, job.reason_code = shown.state, shown.reason, shown.code
        job.ended_at, job.due_at = (ended_at or now, None) if shown.state in FINAL else (None, job.due_at)
        self._store.jobs.save(job)
        for listener in self.listeners:
            listener(job)
