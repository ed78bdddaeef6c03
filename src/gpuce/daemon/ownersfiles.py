"""Reading a job's files for a caller who must get an answer even if they hang."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from gpuce.system import owners

T = TypeVar("T")
# For each owner, since parsing what they wrote slows the loop, and a read that hangs keeps its thread.
_AT_ONCE = 2


class OwnersFiles:
    def __init__(self) -> None:
        self._turns: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_AT_ONCE))

    async def read(self, uid: int, work: Callable[[], T], seconds: float | None) -> T | None:
        """In a thread, as that user. None if it fails or takes longer."""
        turn = self._turns[uid]

        def finished(reading: asyncio.Future[T]) -> None:
            turn.release()
            if not reading.cancelled():
                reading.exception()  # Otherwise one that came too late would be logged.

        try:
            with owners.on_behalf_of(uid):
                async with asyncio.timeout(seconds):
                    await turn.acquire()
                    reading = asyncio.ensure_future(asyncio.to_thread(work))
                    reading.add_done_callback(finished)
                    return await asyncio.shield(reading)
        except OSError:  # A time-out is one too.
            return None
