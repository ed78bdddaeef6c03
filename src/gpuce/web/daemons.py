"""Calls to the daemon from the service's loop, each with its caller's token."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import local
from typing import Any, TypeVar

from gpuce.connections import Daemon

T = TypeVar("T")


class Daemons:
    """A thread and a connection for each call in progress, so that one which waits holds up no other."""

    def __init__(self, most: int) -> None:
        self._threads = ThreadPoolExecutor(most)
        self._own = local()

    async def in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def call(self, token: str, method: str, **arguments: Any) -> Any:
        return await self.in_thread(partial(self.call_now, token, method, **arguments))

    def call_now(self, token: str, method: str, **arguments: Any) -> Any:
        if not hasattr(self._own, "daemon"):
            self._own.daemon = Daemon()
        self._own.daemon.bearer = token
        return self._own.daemon.call(method, **arguments)
