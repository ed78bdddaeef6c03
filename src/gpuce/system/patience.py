"""Giving up on waiting for work, without cutting the work short."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def within(seconds: float, work: Awaitable[T]) -> T:
    """Raises TimeoutError, and leaves it to go on."""
    task = asyncio.ensure_future(work)
    # Otherwise an error that came too late would be logged.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return await asyncio.wait_for(asyncio.shield(task), seconds)
