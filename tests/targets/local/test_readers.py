"""Cards are read side by side. The stand-in library has one lock for all its cards, as a real one may."""

import asyncio

import psutil
import pytest

from gpuce.devices.machine import Machine
from gpuce.targets.local import readers
from gpuce.targets.local.readers import ReaderPool


class Bench:
    def __init__(self, standin, **settings):
        self.machine = Machine(standin.environ, settings)
        self.pool = ReaderPool(self.machine)
        self.readings = {}

    def read(self, *indices):
        devices = [self.machine.devices[index] for index in indices]
        return asyncio.create_task(
            self.pool.read(devices, lambda device, reading: self.readings.update({device.index: reading}))
        )

    def run(self, scenario):
        async def whole():
            await self.pool.discover()
            try:
                await scenario()
            finally:
                for process in processes():
                    process.kill()

        asyncio.run(whole())


def processes():
    children = psutil.Process().children()
    return [one for one in children if one.name() == "gpuce-reader" and one.status() != psutil.STATUS_ZOMBIE]


async def until(probe):
    while not probe():
        await asyncio.sleep(0.02)


@pytest.fixture
def patient(standin):
    return Bench(standin, timeout=3600)


def test_a_card_that_hangs_holds_up_neither_its_callers_other_cards_nor_another_caller(patient, standin):
    async def scenario():
        standin.hang(1)
        survey, again = patient.read(0, 1, 2), patient.read(1)
        await patient.read(3)
        await until(lambda: len(patient.readings) == 3)
        assert {index: one.fault for index, one in patient.readings.items()} == dict.fromkeys([0, 2, 3])
        assert not survey.done() and not again.done()
        # The second reading of the hung card does not cost a second reader.
        await patient.read(4)
        assert len(processes()) == 2
        await patient.pool.discover()
        assert len(patient.machine.devices) == 8

    patient.run(scenario)


def test_only_the_card_that_hangs_is_found_faulty(standin):
    bench = Bench(standin, timeout=2)

    async def scenario():
        standin.hang(1)
        await asyncio.gather(bench.read(0, 1, 2), bench.read(1, 3))
        assert [index for index, one in bench.readings.items() if one.fault] == [1]
        assert "hangs" in bench.readings[1].fault and len(bench.readings) == 4

    bench.run(scenario)


def test_the_readings_behind_a_crash_are_made_again(patient, standin):
    async def scenario():
        (reader,) = processes()
        reader.suspend()
        reading = patient.read(0, 1)
        await asyncio.sleep(0)
        reader.kill()
        await reading
        assert "crashed" in patient.readings[0].fault and patient.readings[1].fault is None

    patient.run(scenario)


def test_readers_are_added_while_readings_wait_and_ended_afterwards(patient, standin, monkeypatch):
    for index in range(8):
        standin.set(index, fail="GetUtilizationRates:-2")

    async def scenario():
        while len(processes()) < 3:
            await asyncio.gather(*map(patient.read, range(8)))
        assert not any(reading.fault for reading in patient.readings.values())
        monkeypatch.setattr(readers, "_IDLE_SECONDS", 0)
        await until(lambda: len(processes()) == 1)
        patient.pool.retire()
        await until(lambda: not processes())

    patient.run(scenario)
