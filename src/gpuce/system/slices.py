"""Long work on the daemon's loop, done a little at a time so that everything else goes on meanwhile."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar
from weakref import WeakValueDictionary

from gpuce.system import owners

T = TypeVar("T")

_SLICE_SECONDS = 0.0005
# A call takes a dozen turns. With several between two slices, it waits for only a few slices.
_TURNS_BETWEEN_SLICES = 4
_turns: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()


async def take_turn(uid: int, turns: int = 1) -> None:
    """Lets others go first. A user has one turn at a time, so a thousand calls of theirs get no more than one does."""
    async with _turns.setdefault(uid, asyncio.Lock()):
        for _ in range(turns):
            await asyncio.sleep(0)


async def in_slices(items: Iterable[T]) -> AsyncIterator[T]:
    """The same items, with a turn for others whenever a slice of time has gone by."""
    until = time.monotonic() + _SLICE_SECONDS
    for item in items:
        yield item
        if time.monotonic() > until:
            await take_turn(owners.current_uid(), _TURNS_BETWEEN_SLICES)
            until = time.monotonic() + _SLICE_SECONDS
