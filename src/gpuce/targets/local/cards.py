"""This machine's devices as the daemon knows them. The loop never waits for one."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from math import inf
from typing import TypeVar

from gpuce.devices.idle import judge
from gpuce.devices.machine import Machine
from gpuce.devices.reader import PERSISTENCE
from gpuce.model.device import FREE, Device, Reading, Verdict
from gpuce.targets.local.sharing import judge_shared
from gpuce.targets.target import Site, tell_caller

T = TypeVar("T")

# A reading that takes longer is left to a thread, which finds out whether its card hangs.
_PROMPT_SECONDS = 0.1
# A faulty card is left closed for this long between readings, so that it can be reset.
_FAULT_REST_SECONDS = 10.0
# Closing one card means starting the driver anew, which holds up all. That may take this part of the time.
_RESTART_SHARE = 0.1
_TELL_SECONDS = 2.0
STARTING = f"the GPU driver is starting, which can take a minute; {PERSISTENCE}"


class Cards:
    def __init__(self, site: Site) -> None:
        # The devices that were not idle when they were last read.
        self.obstacles: dict[str, Verdict] = {}
        self._site = site
        self._thread = ThreadPoolExecutor(1)
        self._using_reader = asyncio.Lock()
        self._retired: list[Machine] = []
        self._released_at: dict[str, float] = {}
        self._faulty_at: dict[str, float] = {}
        self._made_for: object = None
        self.configure()

    @property
    def devices(self) -> list[Device]:
        return self.machine.devices

    @property
    def rest_seconds(self) -> float:
        """How long to wait before opening again a card that has been let go."""
        return max(_FAULT_REST_SECONDS, self.machine.reader.start_seconds / _RESTART_SHARE)

    def configure(self) -> None:
        self._thresholds = self._site.settings.thresholds
        wanted = dict(self._site.environ), self._site.settings.for_nodes["devices"]
        if wanted != self._made_for:
            if self._made_for is not None:
                self._retired.append(self.machine)
            self._made_for = wanted
            self.machine: Machine = Machine(*wanted)
            self._discovered_at = -inf

    async def discover(self, max_age: float) -> None:
        while time.monotonic() - self._discovered_at > max_age or self.machine.renumbered:
            async with self._reader():
                while self._retired:
                    await self._in_thread(self._retired.pop().close)
                machine = self.machine
                await self._in_thread(machine.discover)
            if machine is self.machine:
                self._discovered_at = time.monotonic()
                return

    async def read(
        self, devices: Sequence[Device], judged: bool = True, shared: Mapping[str, bool] = {}
    ) -> dict[str, Reading]:
        """Fresh readings, by UUID. `obstacles` then has those not idle or, if `shared`, not open to more.

        `shared` says for each whether the job that would join it goes through MPS.
        """
        if not devices:
            return {}
        async with self._reader():
            collect = partial(_read_all, self.machine, devices)
            # Handing over to a thread and back takes longer than most readings do.
            prompt = await _answers_promptly(self.machine, devices)
            readings = collect() if prompt else await self._in_thread(collect)
        lagging_since = time.monotonic() - self._thresholds.utilization_lag
        for uuid, reading in readings.items() if judged else ():
            if reading.fault:
                self._faulty_at[uuid] = time.monotonic()
            else:
                self._faulty_at.pop(uuid, None)
            verdict = judge_shared(uuid, reading, self._thresholds, shared[uuid]) if uuid in shared else None
            verdict = verdict or judge(
                reading, self._thresholds, self._released_at.get(uuid, -inf) > lagging_since
            )
            if verdict.state == FREE:
                self.obstacles.pop(uuid, None)
            else:
                self.obstacles[uuid] = verdict
                # Someone else has been there since, so its load is no longer that job's echo.
                if reading.processes and any(not process.draws for process in reading.processes):
                    self._released_at.pop(uuid, None)
        return readings

    def released(self, uuids: Iterable[str]) -> None:
        """A gpuce job, anyone's, has just left these."""
        for uuid in uuids:
            # One that we know as busy may have been claimed only to be read, and its load is no echo.
            if self.obstacles.pop(uuid, None) is None:
                self._released_at[uuid] = time.monotonic()

    def left_alone(self, uuid: str) -> bool:
        """Whether a card is to stay closed for now, unless somebody asks about it."""
        return (
            uuid in self._site.drains
            or time.monotonic() - self._faulty_at.get(uuid, -inf) < self.rest_seconds
        )

    async def let_go(self) -> None:
        """Of the cards that somebody may want to reset."""
        troubled = self._site.drains.keys() | self._faulty_at.keys()
        unwanted = [one.uuid for one in self.devices if one.fault] + list(filter(self.left_alone, troubled))
        if not self.machine.opened.isdisjoint(unwanted):
            async with self._reader():
                await self._in_thread(self.machine.let_go)

    def _reader(self) -> AbstractAsyncContextManager[None]:
        """One at a time has the reader. A caller who waits for a driver's start is told so."""
        return self._using_reader if (tell := tell_caller.get()) is None else self._telling(tell)

    @asynccontextmanager
    async def _telling(self, tell: Callable[[str], None]) -> AsyncIterator[None]:
        async def watch() -> None:
            await asyncio.sleep(_TELL_SECONDS)
            while not self.machine.reader.driver_starting:
                await asyncio.sleep(_TELL_SECONDS)
            tell(STARTING)

        watching = asyncio.create_task(watch())
        try:
            async with self._using_reader:
                yield
        finally:
            watching.cancel()

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)


async def _answers_promptly(machine: Machine, devices: Sequence[Device]) -> bool:
    """Asks for the readings. Returns whether they have all come, so that collecting them cannot block."""
    if (descriptor := machine.ask_ahead(devices)) is None:
        return False
    loop = asyncio.get_running_loop()
    answered = loop.create_future()

    def settle(whole: bool) -> None:
        loop.remove_reader(descriptor)
        timer.cancel()
        answered.set_result(whole)

    def receive() -> None:
        try:
            if machine.reader.receive():
                settle(True)
        except OSError:
            settle(False)

    timer = loop.call_later(_PROMPT_SECONDS, settle, False)
    loop.add_reader(descriptor, receive)
    return bool(await answered)


def _read_all(machine: Machine, devices: Sequence[Device]) -> dict[str, Reading]:
    readings = {}
    queue = deque(devices)
    while queue:
        started = time.monotonic()
        device = queue.popleft()
        readings[device.uuid] = reading = machine.read(device)
        if reading.fault and time.monotonic() - started > 0.5:
            # A card hung meanwhile, so the readings taken before it are no longer fresh.
            queue += [other for other in devices if other.uuid in readings and not readings[other.uuid].fault]
    return readings
