"""The real NVML binding, in a real reader process, over the stand-in library."""

import os

import pytest

from gpuce.devices.machine import Machine
from gpuce.devices.nvidia import Nvidia
from gpuce.model.device import Process

MIB = 1 << 20


@pytest.fixture
def machine(standin, monkeypatch):
    # This process started without the stand-in on its library path; its reader will have it.
    monkeypatch.setattr(Nvidia, "absence", lambda self: None)
    made = Machine({**os.environ, **standin.environ}, {})
    made.vendors = {"nvidia": made.vendors["nvidia"]}
    yield made
    made.close()


def test_a_card_is_described_and_read(machine, standin):
    standin.set(1, util=40, temp=61)
    standin.occupy(1, pid=77, mem=2048)
    standin.add("proc", on=standin.uuids[1], pid=78, type="G")
    card = machine.discover()[1]
    assert (card.index, card.uuid, card.memory_bytes) == (1, standin.uuids[1], 40960 * MIB)
    reading = machine.read(card)
    assert sorted(reading.processes) == [Process(77, 2048 * MIB, True), Process(78, None, False)]
    assert (reading.memory_used, reading.utilization, reading.temperature) == (2048 * MIB, 0.4, 61)


def test_a_reading_that_is_unsupported_is_unknown_and_one_that_fails_is_a_fault(machine, standin):
    standin.set(0, mem_total=None, util=None, temp=None, ecc=None, remapped=None, throttle=None)
    standin.set(1, fail="GetUtilizationRates:999")
    standin.set(2, fail="GetMemoryInfo_v2:13", mem_reserved=869)
    bare, failing, old = map(machine.read, machine.discover()[:3])
    assert (bare.memory_used, bare.utilization, bare.temperature, bare.fault) == (None,) * 4
    assert "a reading failed" in failing.fault
    assert (old.memory_used, old.fault) == (0, None)


def test_faults_of_memory_and_clocks(machine, standin):
    faults = [{"ecc_uncorrected": 1}, {"retire_pending": 1}, {"remapped": "0,1,1,0"}, {"remapped": "0,1,0,1"}]
    harmless = {"ecc_corrected": 9, "ecc_uncorrected": 0, "ecc_uncorrected_lifetime": 3, "throttle": "0x4"}
    for index, keys in enumerate([*faults, harmless, {"throttle": "0x40"}]):
        standin.set(index, **keys)
    readings = [machine.read(card) for card in machine.discover()]
    assert all("ECC" in reading.fault for reading in readings[:4])
    assert [(reading.fault, reading.throttle) for reading in readings[4:6]] == [(None, None), (None, "heat")]


def test_a_lost_card_keeps_its_name_and_those_after_it_are_given_by_uuid(machine, standin):
    machine.discover()
    standin.set(1, fail="*:15")
    cards = machine.discover()
    assert cards[1].uuid == standin.uuids[1] and "lost" in cards[1].fault
    names = [machine.grant([cards[index]]).variables["CUDA_VISIBLE_DEVICES"] for index in (0, 2)]
    assert names == ["0", standin.uuids[2]]


def test_slices_take_the_place_of_their_card(machine, standin):
    standin.resize(2)
    slices = standin.split(0, 2)
    standin.set(1, mig=1)
    standin.add("proc", on=slices[1], pid=77, mem=100)
    first, second, unsplit = machine.discover()
    assert [first.uuid, second.uuid] == slices and "no slices" in unsplit.fault
    assert [len(machine.read(part).processes) for part in (first, second)] == [0, 1]
    assert machine.read(first).utilization is None


def test_a_mask_is_read_as_cuda_reads_it(machine, standin):
    machine.discover()
    masks = {"3, 1": [3, 1], "": [], "-1": [], "0,9,2": [0], f"{standin.uuids[5][:13]},0": [5, 0]}
    for mask, indices in masks.items():
        assert [card.index for card in machine.visible({"CUDA_VISIBLE_DEVICES": mask})] == indices


def test_a_driver_that_is_not_loaded_is_told_from_none(machine, standin):
    standin.table.unlink()
    assert machine.discover() == []
    assert machine.missing["nvidia"].installed and "modprobe nvidia" in str(machine.missing["nvidia"])


def test_readings_that_were_asked_ahead_are_each_collected_once(machine, standin):
    standin.resize(2)
    standin.split(0, 2)
    standin.set(1, util=40)
    first, second, card = machine.discover()
    # The library fails on this slice, which rests its card, and so the other slice too.
    asked = [first._replace(details=None), second, card]
    assert machine.ask_ahead(asked) is not None
    while not machine.reader.receive():
        pass
    failed, *others = map(machine.read, asked)
    assert "failed" in failed.fault and [(one.fault, one.utilization) for one in others][1] == (None, 0.4)
    standin.set(1, util=70)
    assert machine.read(card).utilization == 0.7
