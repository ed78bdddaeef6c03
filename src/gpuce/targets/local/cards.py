"""This machine's devices as the daemon knows them. The loop never waits for one."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf

from gpuce.devices.idle import judge, users_of
from gpuce.devices.machine import Machine
from gpuce.devices.reader import PERSISTENCE
from gpuce.model.device import BUSY, FREE, Device, Reading, Verdict
from gpuce.targets.local.readers import ReaderPool
from gpuce.targets.local.sharing import judge_shared
from gpuce.targets.target import Site, tell_caller

_FRESH_SECONDS = 0.5
_SURVEY_SECONDS = 1.0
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
        # The uids of the programs that were computing on those.
        self.users: dict[str, set[int]] = {}
        self._site = site
        self._released_at: dict[str, float] = {}
        self._faulty_at: dict[str, float] = {}
        # The cards for which a survey still waits, and those that outlasted the last one and then did answer.
        self._unanswered: set[str] = set()
        self._merely_slow: set[str] = set()
        self._surveys: set[asyncio.Task[None]] = set()
        self._made_for: object = None
        self.configure()

    @property
    def devices(self) -> list[Device]:
        return self.machine.devices

    @property
    def listed(self) -> bool:
        return self._discovered_at > -inf

    @property
    def rest_seconds(self) -> float:
        """How long to wait before opening again a card that has been let go."""
        return max(_FAULT_REST_SECONDS, self.machine.reader.start_seconds / _RESTART_SHARE)

    def configure(self) -> None:
        self._thresholds = self._site.settings.thresholds
        wanted = dict(self._site.environ), self._site.settings.for_nodes["devices"]
        if wanted != self._made_for:
            if self._made_for is not None:
                self._readers.retire()
            self._made_for = wanted
            self.machine: Machine = Machine(*wanted)
            self._readers: ReaderPool = ReaderPool(self.machine)
            self._discovered_at = -inf

    async def discover(self, max_age: float) -> None:
        while time.monotonic() - self._discovered_at > max_age or self.machine.renumbered:
            readers = self._readers
            with self._telling():
                await readers.discover()
            if readers is self._readers:
                self._discovered_at = time.monotonic()
                return

    async def read(
        self, devices: Sequence[Device], judged: bool = True, shared: Mapping[str, bool] = {}
    ) -> dict[str, Reading]:
        """Fresh readings, by UUID. `obstacles` then has those not idle or, if `shared`, not open to more.

        `shared` says for each whether the job that would join it goes through MPS. Calls overlap, and each
        card is judged as soon as it has been read.
        """
        readings: dict[str, Reading] = {}
        read_at: dict[str, float] = {}

        def arrived(device: Device, reading: Reading) -> None:
            readings[device.uuid], read_at[device.uuid] = reading, time.monotonic()
            if judged:
                self._judge(device.uuid, reading, shared.get(device.uuid))

        with self._telling():
            await self._readers.read(devices, arrived)
            # While a card hung, the readings of the others have grown old.
            if faulty_at := [read_at[uuid] for uuid, reading in readings.items() if reading.fault]:
                sound = [device for device in devices if not readings[device.uuid].fault]
                old = [device for device in sound if read_at[device.uuid] < max(faulty_at) - _FRESH_SECONDS]
                await self._readers.read(old, arrived)
        return {device.uuid: readings[device.uuid] for device in devices}

    async def survey(self, devices: Sequence[Device], shared: Mapping[str, bool]) -> None:
        """Like `read`, but does not wait long for a card that may hang. That is an obstacle until it answers."""
        asked = [device for device in devices if device.uuid not in self._unanswered]
        self._unanswered.update(device.uuid for device in asked)
        began = time.monotonic()

        def arrived(device: Device, reading: Reading) -> None:
            self._unanswered.discard(device.uuid)
            slow = not reading.fault and time.monotonic() - began > _SURVEY_SECONDS
            (self._merely_slow.add if slow else self._merely_slow.discard)(device.uuid)
            self._judge(device.uuid, reading, shared.get(device.uuid))

        self._surveys.add(task := asyncio.create_task(self._readers.read(asked, arrived)))
        task.add_done_callback(self._surveys.discard)
        while not (await asyncio.wait([task], timeout=_SURVEY_SECONDS))[0]:
            if not self.machine.reader.driver_starting:
                for uuid in self._unanswered - self._merely_slow:
                    self.obstacles.setdefault(uuid, Verdict(BUSY, "its driver has not answered yet"))
                return
        task.result()

    def released(self, uuids: Iterable[str]) -> None:
        """A gpuce job, anyone's, has just left these."""
        for uuid in uuids:
            self.users.pop(uuid, None)
            # One that we know as busy may have been claimed only to be read, and its load is not that job's.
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
            self._readers.let_go()

    def _judge(self, uuid: str, reading: Reading, under_mps: bool | None) -> None:
        """`under_mps` is None unless a sharing job would join the card."""
        now, limits = time.monotonic(), self._thresholds
        if reading.fault:
            self._faulty_at[uuid] = now
        else:
            self._faulty_at.pop(uuid, None)
        verdict = None if under_mps is None else judge_shared(uuid, reading, limits, under_mps)
        verdict = verdict or judge(
            reading, limits, self._released_at.get(uuid, -inf) > now - limits.utilization_lag
        )
        self.users[uuid] = users_of(reading, limits) if verdict.state == BUSY else set()
        if verdict.state == FREE:
            self.obstacles.pop(uuid, None)
        else:
            self.obstacles[uuid] = verdict
            # Someone else has been there since, so its load is no longer the last job's, reported late.
            if reading.processes and any(not process.draws for process in reading.processes):
                self._released_at.pop(uuid, None)

    @contextmanager
    def _telling(self) -> Iterator[None]:
        """A caller who waits for a driver's start is told so."""

        async def watch(tell: Callable[[str], None]) -> None:
            await asyncio.sleep(_TELL_SECONDS)
            while not self.machine.reader.driver_starting:
                await asyncio.sleep(_TELL_SECONDS)
            tell(STARTING)

        tell = tell_caller.get()
        watching = asyncio.create_task(watch(tell)) if tell else None
        try:
            yield
        finally:
            if watching:
                watching.cancel()
