"""This machine's devices as the daemon knows them. They are read in a thread, so the loop never waits."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import inf

from gpuce.devices.idle import judge
from gpuce.devices.machine import Machine
from gpuce.model.device import FREE, Device, Reading, Verdict
from gpuce.targets.local.sharing import judge_shared
from gpuce.targets.target import Site


class Cards:
    def __init__(self, site: Site) -> None:
        # The devices that were not idle when they were last read.
        self.obstacles: dict[str, Verdict] = {}
        self._site = site
        self._thread = ThreadPoolExecutor(1)
        self._released_at: dict[str, float] = {}
        self._made_for: object = None
        self.configure()

    @property
    def devices(self) -> list[Device]:
        return self.machine.devices

    def configure(self) -> None:
        self._thresholds = self._site.settings.thresholds
        wanted = dict(self._site.environ), self._site.settings.for_nodes["devices"]
        if wanted != self._made_for:
            if self._made_for is not None:
                self._thread.submit(self.machine.close)
            self._made_for = wanted
            self.machine: Machine = Machine(*wanted)
            self._discovered_at = -inf

    async def discover(self, max_age: float) -> None:
        while time.monotonic() - self._discovered_at > max_age:
            machine = self.machine
            await asyncio.get_running_loop().run_in_executor(self._thread, machine.discover)
            if machine is self.machine:
                self._discovered_at = time.monotonic()
                return

    async def read(
        self, devices: Sequence[Device], judged: bool = True, shared: Collection[str] = ()
    ) -> dict[str, Reading]:
        """Fresh readings, by UUID. `obstacles` then has those not idle or, if `shared`, not open to more."""
        if not devices:
            return {}
        readings = await asyncio.get_running_loop().run_in_executor(self._thread, self._read_all, devices)
        lagging_since = time.monotonic() - self._thresholds.utilization_lag
        for uuid, reading in readings.items() if judged else ():
            verdict = judge_shared(uuid, reading, self._thresholds) if uuid in shared else None
            verdict = verdict or judge(
                reading, self._thresholds, self._released_at.get(uuid, -inf) > lagging_since
            )
            if verdict.state == FREE:
                self.obstacles.pop(uuid, None)
            else:
                self.obstacles[uuid] = verdict
                # Someone else has been there since, so its load is no longer that job's echo.
                if reading.processes and any(process.computes for process in reading.processes):
                    self._released_at.pop(uuid, None)
        return readings

    def released(self, uuids: Iterable[str]) -> None:
        """A gpuce job, anyone's, has just left these."""
        for uuid in uuids:
            # One that we know as busy may have been claimed only to be read, and its load is no echo.
            if self.obstacles.pop(uuid, None) is None:
                self._released_at[uuid] = time.monotonic()

    def _read_all(self, devices: Sequence[Device]) -> dict[str, Reading]:
        machine = self.machine
        readings = {}
        queue = list(devices)
        while queue:
            started = time.monotonic()
            device = queue.pop()
            readings[device.uuid] = reading = machine.read(device)
            if reading.fault and time.monotonic() - started > 0.5:
                # A card hung meanwhile, so the readings taken before it are no longer fresh.
                queue += [
                    other for other in devices if other.uuid in readings and not readings[other.uuid].fault
                ]
        return readings
