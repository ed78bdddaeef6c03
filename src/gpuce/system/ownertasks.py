"""Work that is done for many users, in a task for each, so that one whose files hang holds up nobody else."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any

from gpuce.model.users import user_name

# Others wait this long for a user's files to answer.
PATIENCE_SECONDS = 10.0


def hung_files(uid: int) -> str:
    return f"{user_name(uid)}'s files do not answer; is their file server down?"


class OwnerTasks:
    """Each user has at most one at a time. `spawn` runs a coroutine beside the daemon's other work."""

    def __init__(self, spawn: Callable[[Coroutine[Any, Any, None]], None]) -> None:
        self._spawn = spawn
        self._ends: dict[int, asyncio.Event] = {}

    def __contains__(self, uid: int) -> bool:
        return uid in self._ends

    def start(self, uid: int, work: Callable[..., Awaitable[object]], *arguments: Any) -> bool:
        """Does nothing, and returns False, while the user's last task goes on."""
        if uid in self._ends:
            return False

        async def run() -> None:
            try:
                await work(*arguments)
            finally:
                self._ends.pop(uid).set()

        self._ends[uid] = asyncio.Event()
        self._spawn(run())
        return True

    async def wait(self, uids: Iterable[int], seconds: float | None) -> None:
        """Until these users' tasks have ended, or the time is up. The tasks go on in either case."""
        ends = [self._ends[uid] for uid in uids if uid in self._ends]
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for end in ends:
                    await end.wait()
