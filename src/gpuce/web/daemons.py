"""Calls to the daemon from the service's loop, each with its caller's token."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import local
from typing import TypeVar

from gpuce.connections.local import SocketConnection

T = TypeVar("T")


class ConnectionPool:
    """A thread and a connection for each call in progress, so that one which waits holds up no other."""

    def __init__(self, most: int) -> None:
        self._threads = ThreadPoolExecutor(most)
        self._own = local()

    async def in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def connection(self, token: str, address: str) -> SocketConnection:
        """The current thread's."""
        if not hasattr(self._own, "connection"):
            self._own.connection = SocketConnection()
        connection: SocketConnection = self._own.connection
        connection.bearer, connection.address = token, address
        return connection
