"""The daemon's connection to one host, and whether that answers."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from gpuce.api.calls import Call, Given, Params, Result
from gpuce.connections.base import Connection
from gpuce.connections.opening import open_host
from gpuce.model.errors import GpuceError, Unreachable
from gpuce.system.patience import within
from gpuce.targets.host.settings import HostSettings

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30
# A person waits this long for a host that is known to be out of reach, in case it is back.
_PATIENCE_WHEN_AWAY = 3


class HostLink:
    """It has threads of its own, so that a host which hangs holds up nothing else."""

    def __init__(self, name: str, settings: HostSettings, environ: Mapping[str, str]) -> None:
        # Why the host is out of reach, while it is.
        self.fault: str | None = None
        self._name, self._settings, self._environ = name, settings, dict(environ)
        self._connection: Connection | None = None
        self._threads = ThreadPoolExecutor(32, f"host-{name}")
        self._pause, self._retry_at = _FIRST_PAUSE, 0.0
        self._reached = asyncio.Event()

    @property
    def is_worth_trying(self) -> bool:
        return self.fault is None or time.monotonic() >= self._retry_at

    def configure(self, settings: HostSettings) -> None:
        if settings != self._settings and self._connection:
            self._threads.submit(self._connection.close)
            self._connection, self._retry_at = None, 0
        self._settings = settings

    def log_in_with(self, environ: Mapping[str, str]) -> None:
        """The latest command's variables name a key agent that is still there, which the daemon's may not."""
        self._environ = dict(environ)
        if self._connection:
            self._connection.environ = self._environ

    async def call(self, call: Call[Params, Result], params: Given[Params]) -> Result:
        return await self.use(lambda connection: connection.call(call, params))

    async def use(self, work: Callable[[Connection], T]) -> T:
        settings = self._settings
        self._connection = self._connection or open_host(
            settings.server,
            self._environ,
            settings.for_agent,
            settings.timeout,
            unattended=True,
            name=self._name,
            token_file=settings.token_file,
        )
        try:
            result = await asyncio.get_running_loop().run_in_executor(self._threads, work, self._connection)
        except Unreachable as error:
            if self.is_worth_trying:
                self._retry_at, self._pause = (
                    time.monotonic() + self._pause,
                    min(2 * self._pause, _LONGEST_PAUSE),
                )
            self.fault = str(error)
            self._reached.clear()
            raise
        except OSError as error:
            raise GpuceError(f"cannot use {error.filename or 'its files'}: {error.strerror}") from None
        self.fault, self._pause = None, _FIRST_PAUSE
        self._reached.set()
        return result

    async def ask(self, call: Call[Params, Result], params: Given[Params]) -> Result:
        """A call that changes nothing, for someone who waits."""
        try:
            return await within(
                _PATIENCE_WHEN_AWAY if self.fault else self._settings.timeout, self.call(call, params)
            )
        except TimeoutError:
            raise Unreachable(self.fault or f"{self._name} is slow to answer") from None

    async def until_worth_trying(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._retry_at - time.monotonic() if self.fault else 0):
                await self._reached.wait()
