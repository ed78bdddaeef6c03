"""The ledger's pages for allocations. Each has the life of an attempt, and is charged in place of its jobs."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from gpuce.model.allocation import Allocation
from gpuce.model.attempt import Receipt
from gpuce.model.job import StoredJob
from gpuce.model.life import Acknowledged, Event, Life, Timing
from gpuce.queue.believing import believed
from gpuce.queue.life import Close, GiveUp, Note, Show, TellToStop, advance, differs_in_store
from gpuce.queue.load import Load
from gpuce.store import usage
from gpuce.store.store import Store


class AllocationLedger:
    """One that has ended stays open until its target has `settle`d it, since its last job must end first."""

    def __init__(self, store: Store, load: Load, kind_of: Callable[[str], str], shared: bool) -> None:
        self._store, self._load, self._kind_of, self._shared = store, load, kind_of, shared
        # By their submission's id, and their serial.
        self._open: dict[int, dict[int, Allocation]] = {}
        self._all_settled: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        # Called with each that has been settled.
        self.listeners: list[Callable[[Allocation], None]] = []
        for allocation in store.allocations.open():
            self._opened(allocation)

    def __iter__(self) -> Iterator[Allocation]:
        return iter([one for some in self._open.values() for one in some.values()])

    def __bool__(self) -> bool:
        return bool(self._open)

    def of(self, first_id: int) -> list[Allocation]:
        return list(self._open.get(first_id, {}).values())

    def last_serial(self, first_id: int) -> int:
        return self._store.allocations.last_serial(first_id)

    async def until_settled(self, first_id: int) -> None:
        while first_id in self._open:
            await self._all_settled[first_id].wait()

    def begin(self, allocation: Allocation, life: Life) -> None:
        allocation.attempts, allocation.serial, allocation.life = 1, allocation.serial + 1, life
        self._opened(allocation)
        self._store.allocations.save(allocation)

    def apply(self, allocation: Allocation, event: Event, timing: Timing) -> list[TellToStop | GiveUp]:
        """Returns what is left for its target to do. An ending is not stored, so the next daemon finds it anew."""
        before = allocation.life
        assert before is not None
        life, instructions = advance(before, believed(event, before, self._shared), time.monotonic(), timing)
        changed, for_target = differs_in_store(before, life, self._shared), []
        self._load.add(allocation, -1)
        allocation.life = life
        if isinstance(event, Acknowledged):
            allocation.native_id, changed = event.native_id, True
        for instruction in instructions:
            match instruction:
                case Note(progress):
                    allocation.receipt, changed = progress, True
                case Show(state, code, reason):
                    allocation.state, allocation.reason_code, allocation.reason = state, code, reason
                case Close(receipt, Show(state, code, reason)):
                    allocation.state, allocation.reason_code, allocation.reason = state, code, reason
                    # One that was found in the files, and that the scheduler has forgotten, may have been charged.
                    counts = allocation.native_id or not life.from_files
                    allocation.life, allocation.receipt = None, (counts and receipt) or {}
                    return []
                case _:
                    for_target.append(instruction)
        self._load.add(allocation)
        if changed:
            self._store.allocations.save(allocation)
        return for_target

    def count(self, allocation: Allocation, job: StoredJob, receipt: Receipt) -> None:
        """An attempt has ended in it."""
        allocation.contents = usage.with_attempt(allocation.contents, job, receipt)
        self._store.allocations.save_contents(allocation)

    def settle(self, allocation: Allocation) -> None:
        """It has ended, and so have the attempts that it took."""
        first_id, target = allocation.submission.id, allocation.spec.target
        rows = usage.rows_of(allocation, target, self._kind_of(target), allocation.receipt)
        if rows and not usage.has_run(self._store.database, rows[0]):
            self._store.journal.add_usage(rows)
        self._store.allocations.close(first_id, allocation.serial)
        self._closed(allocation)
        for listener in self.listeners:
            listener(allocation)

    def take_in(self, first_id: int, other: Store) -> None:
        """From the store of a host that has gone."""
        if last := other.allocations.last_serial(first_id):
            self._store.allocations.close(first_id, last)
        for allocation in other.allocations.open():
            if allocation.submission.id == first_id:
                self._opened(allocation)
                self._store.allocations.save(allocation)

    def let_go(self, first_id: int) -> None:
        """Their rows go with their submission's."""
        for allocation in self.of(first_id):
            self._load.add(allocation, -1)
            self._closed(allocation)

    def _opened(self, allocation: Allocation) -> None:
        self._open.setdefault(allocation.submission.id, {})[allocation.serial] = allocation
        self._load.add(allocation)

    def _closed(self, allocation: Allocation) -> None:
        del self._open[first_id := allocation.submission.id][allocation.serial]
        if not self._open[first_id]:
            del self._open[first_id]
            self._all_settled.pop(first_id, asyncio.Event()).set()
