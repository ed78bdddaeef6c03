"""Telling those who watch the queue that some job has changed."""

from __future__ import annotations

import asyncio
import secrets
from contextlib import suppress


class Changes:
    """A cursor stands for the jobs as they were at one moment. One from an earlier daemon is simply out of date."""

    def __init__(self) -> None:
        self._daemon, self._count = secrets.token_hex(4), 0
        self._next = asyncio.Event()

    @property
    def cursor(self) -> str:
        return f"{self._daemon}.{self._count}"

    def note(self) -> None:
        self._count += 1
        self._next.set()
        self._next.clear()

    async def after(self, cursor: str | None, timeout: float) -> None:
        """Returns once the cursor is out of date, or after the timeout."""
        if cursor == self.cursor:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._next.wait()
