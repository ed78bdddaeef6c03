"""Which submissions have ended, and have someone to tell. Each is a chore until the daemon has done so."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress

from gpuce.model.job import StoredJob, Submission
from gpuce.model.states import FINAL, UNFINISHED
from gpuce.queue.ledger import Ledger
from gpuce.store.chores import Chore
from gpuce.store.store import Store

# Each may name other recipients. A sweep's jobs seldom have more than a few.
_MOST_REVISIONS = 100
_PATIENCE_SECONDS = 5


class Notices:
    def __init__(self, store: Store, ledger: Ledger) -> None:
        self.due = asyncio.Queue[Chore]()
        # Called with each submission whose notice is done with.
        self.listeners: list[Callable[[Submission], None]] = []
        self._store = store
        # For each submission that has a notice, its latest ending, and what is set once that has been read.
        self._latest: dict[int, tuple[Chore, asyncio.Event]] = {}
        for chore in store.chores.pending("notify"):
            self._note(chore)
        ledger.listeners.append(self._changed)

    def __bool__(self) -> bool:
        return bool(self._latest)

    def __contains__(self, first_id: int) -> bool:
        return first_id in self._latest

    def asking(self, first_id: int) -> list[Submission]:
        """The submission in each of its forms that asks for a notice, once all of its jobs have ended."""
        if self._store.tallies.any(UNFINISHED, first_id):
            return []
        revisions = self._store.tallies.revisions(first_id)[:_MOST_REVISIONS]
        forms = [self._store.submissions.outline(first_id, revision) for revision in revisions]
        return [form for form in forms if form.spec.notify or form.spec.notify_command]

    async def until_read(self, first_id: int) -> None:
        """For whoever would delete what a notice is made from."""
        if first_id in self._latest:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._latest[first_id][1].wait(), _PATIENCE_SECONDS)

    def was_read(self, chore: Chore) -> None:
        self._latest[chore.subject][1].set()

    def done(self, chore: Chore) -> None:
        latest, was_read = self._latest[chore.subject]
        if not was_read.is_set():
            self.due.put_nowait(latest)  # It was retried, and has ended again meanwhile.
            return
        del self._latest[chore.subject]
        self._store.chores.done(chore)
        if submission := self._store.submissions.containing(chore.subject):
            for listener in self.listeners:
                listener(submission)

    def _changed(self, job: StoredJob) -> None:
        if job.state in FINAL and self.asking(job.submission.id):
            self._store.chores.add(chore := Chore("notify", job.submission.id, str(job.id)))
            self._note(chore)

    def _note(self, chore: Chore) -> None:
        if chore.subject not in self._latest:
            self.due.put_nowait(chore)
        elif not self._latest[chore.subject][1].is_set():
            return
        self._latest[chore.subject] = chore, asyncio.Event()
