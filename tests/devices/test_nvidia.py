"""The real NVML binding, in a real reader process, over the stand-in library."""

import os
import re
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import psutil
import pytest

from gpuce.devices.idle import Thresholds, judge
from gpuce.devices.machine import Machine
from gpuce.devices.nvidia import Nvidia
from gpuce.model.device import DeviceProcess
from gpuce.testing.driver import eventually
from tests.support.standin import SOURCE

MIB = 1 << 20


@pytest.fixture
def open_machine(standin, monkeypatch):
    # This process started without the stand-in on its library path; its reader will have it.
    monkeypatch.setattr(Nvidia, "absence", lambda self: None)
    with ExitStack() as stack:

        def make(**settings):
            made = stack.enter_context(closing(Machine({**os.environ, **standin.environ}, settings)))
            made.vendors = {"nvidia": made.vendors["nvidia"]}
            return made

        yield make


@pytest.fixture
def machine(open_machine):
    return open_machine()


def states(machine):
    return [judge(machine.read(card), Thresholds()).state for card in machine.discover()]


@pytest.mark.parametrize("driver", [580, 470])
def test_a_card_is_described_and_read(open_machine, standin, driver):
    standin.use_driver(driver)
    standin.set(1, util=40, temp=61, mem_reserved=0)
    standin.occupy(1, pid=77, mem=2048)
    standin.add("proc", on=standin.uuids[1], pid=78, type="G")
    standin.add("proc", on=standin.uuids[1], pid=79, type="CG", mem=1)
    machine = open_machine()
    card = machine.discover()[1]
    assert (card.index, card.uuid, card.memory_bytes) == (1, standin.uuids[1], 40960 * MIB)
    reading = machine.read(card)
    expected = [
        DeviceProcess(77, 2048 * MIB),
        DeviceProcess(78, None, False, True),
        DeviceProcess(79, MIB, True, True),
    ]
    assert sorted(reading.processes) == expected
    assert (reading.memory_used, reading.utilization, reading.temperature) == (2048 * MIB, 0.4, 61)


@pytest.mark.parametrize("driver", [470, 340])
def test_an_old_driver_works_by_its_older_calls(open_machine, standin, driver):
    standin.use_driver(driver)
    standin.resize(3)
    standin.set(0, mem_reserved=869)
    standin.set(1, mem_used=300, util=90)
    for pid in range(100, 140):
        standin.add("proc", on=standin.uuids[2], pid=pid, mem=pid)
    machine = open_machine()
    assert states(machine) == ["free", "busy", "busy"]
    assert machine.read(machine.devices[2]).processes == [
        DeviceProcess(pid, pid * MIB) for pid in range(100, 140)
    ]


def test_a_reading_that_is_unsupported_is_unknown(machine, standin):
    standin.set(0, mem_total=None, util=None, temp=None, ecc=None, remapped=None, throttle=None)
    bare = machine.read(machine.discover()[0])
    assert (bare.memory_used, bare.utilization, bare.temperature, bare.fault) == (None,) * 4
    assert not bare.failed


@pytest.mark.parametrize("code", [4, 27, 999])
def test_any_one_call_may_fail_and_is_asked_again(machine, standin, code):
    calls = re.findall(r"nvmlDevice(Get\w+)", SOURCE.read_text())
    standin.resize(2)
    standin.occupy(1)
    whole = machine.read(machine.discover()[0])
    for call in sorted(set(calls) - {"GetUUID", "GetHandleByIndex_v2"}):
        for index in 0, 1:
            standin.set(index, fail=f"{call}:{code}")
        assert states(machine) == ["free", "busy"], call
    standin.set(0, fail=f"GetTotalEnergyConsumption:{code}")
    card = machine.discover()[0]
    assert "nvmlDeviceGetTotalEnergyConsumption failed" in machine.read(card).failed[0]
    standin.set(0, fail=None)
    assert machine.read(card) == whole


def test_a_name_that_is_no_text_is_unknown(machine, standin):
    standin.set(0, name=os.fsdecode(b"\xf8\x95\xa0\x81"))
    assert states(machine)[0] == "free" and machine.devices[0].model is None


@pytest.mark.parametrize(
    ("fail", "reason"),
    [
        ("GetUtilizationRates:15", "lost"),
        ("GetTemperature:16", "--gpu-reset"),
        ("GetHandleByIndex:999", "nvmlDeviceGetHandleByIndex failed"),
        ("GetMemoryInfo:999,ComputeRunning:999", "nvmlDeviceGetMemoryInfo failed"),
    ],
)
def test_what_is_a_fault_of_the_card(machine, standin, fail, reason):
    standin.set(0, fail=fail)
    assert reason in machine.read(machine.discover()[0]).fault
    assert states(machine)[1:] == ["free"] * 7


def test_faults_of_memory(machine, standin):
    faults = [{"ecc_uncorrected": 1}, {"retire_pending": 1}, {"remapped": "0,1,1,0"}, {"remapped": "0,1,0,1"}]
    harmless = {"ecc_corrected": 9, "ecc_uncorrected": 0, "ecc_uncorrected_lifetime": 3}
    for index, keys in enumerate([*faults, harmless, {"remapped": "1,0,1,0"}]):
        standin.set(index, **keys)
    readings = [machine.read(card) for card in machine.discover()]
    assert all("ECC" in reading.fault and "ignore_ecc" in reading.fault for reading in readings[:4])
    assert [(reading.fault, bool(reading.warning)) for reading in readings[4:6]] == [
        (None, False),
        (None, True),
    ]


@pytest.mark.parametrize(
    ("keys", "throttle"),
    [
        ({"throttle": "0x4", "temp": 84}, None),
        ({"throttle": "0x24", "temp": 38}, None),
        ({"throttle": "0x8", "temp": 38}, None),
        ({"throttle": "0x20", "temp": 82, "temp_slowdown": 98}, None),
        ({"throttle": "0x20", "temp": 82}, "heat"),
        ({"throttle": "0x20", "temp": 72, "temp_slowdown": 98, "temp_max": 75}, "heat"),
        ({"throttle": "0x48", "temp": 38}, "heat"),
        ({"throttle": "0x88", "temp": 38}, "power brake"),
    ],
)
def test_a_throttle_counts_beside_heat_or_under_a_hardware_cause(machine, standin, keys, throttle):
    standin.set(0, **keys)
    assert machine.read(machine.discover()[0]).throttle == throttle


def test_memory_that_windows_or_the_kernel_keeps_is_nobodys(machine, standin):
    standin.resize(3)
    standin.set(0, mem_used=2900)
    standin.set(1, mem_used=3000, name="NVIDIA GH200 480GB")
    standin.set(2, mem_used=4500, name="NVIDIA GB200")
    assert states(machine) == ["busy", "free", "busy"]
    standin.use_wsl()
    assert states(machine) == ["free", "free", "busy"]
    grant = machine.grant(machine.devices[:1])
    assert (grant.nodes, grant.cdi) == (("/dev/dxg",), ("nvidia.com/gpu=all",))


def test_load_with_no_memory_behind_it_is_nobody(machine, standin):
    standin.set(0, util=100)
    standin.set(1, util=100, mem_used=300)
    standin.set(2, util=100, mem_total=None)
    assert states(machine)[:3] == ["free", "busy", "busy"]


def test_unified_memory_is_the_hosts(machine, standin):
    standin.set(0, name="NVIDIA GB10", mem_total=None)
    standin.set(1, mem_total=None)
    assert [card.memory_bytes for card in machine.discover()[:2]] == [psutil.virtual_memory().total, None]


def test_a_driver_that_starts_slowly_is_waited_for(open_machine, standin):
    standin.system["starting"] = 1
    standin.save()
    machine = open_machine(timeout=1)
    with ThreadPoolExecutor() as pool:
        found = pool.submit(machine.discover)
        eventually(lambda: machine.reader.driver_starting)
        assert not wait([found], 1.5).done
        standin.system["starting"] = 0
        standin.save()
        assert len(found.result()) == 8 and not machine.reader.driver_starting


def test_a_driver_that_never_starts_is_given_up(open_machine, standin):
    standin.system["starting"] = 1
    standin.save()
    machine = open_machine(start_timeout=0.2)
    assert machine.discover() == []
    assert "nvidia-smi -pm 1" in str(machine.missing["nvidia"])


def test_a_reader_that_is_not_asked_lets_go_and_takes_up_again(machine, standin, folder):
    standin.set(0, node=folder / "nvidia0")
    card = machine.discover()[0]
    reader = psutil.Process(machine.reader.start())

    def holds():
        return str(folder / "nvidia0") in [file.path for file in reader.open_files()]

    assert holds()
    eventually(lambda: not holds())
    assert machine.read(card).fault is None and holds()


def test_a_lost_card_keeps_its_name_and_those_after_it_are_given_by_uuid(machine, standin):
    machine.discover()
    standin.set(1, fail="*:15")
    cards = machine.discover()
    assert cards[1].uuid == standin.uuids[1] and "lost" in cards[1].fault
    machine.reader.close()
    assert [machine.read(cards[index]).fault for index in (0, 2)] == [None, None]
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


def test_a_split_card_is_not_taken_for_whole_when_its_mode_cannot_be_read(machine, standin):
    standin.resize(2)
    slices = standin.split(0, 2)
    for index in 0, 1:
        standin.set(index, fail="GetMigMode:999")
    assert [device.uuid for device in machine.discover()] == [*slices, standin.uuids[1]]


def test_a_mask_is_read_as_cuda_reads_it(machine, standin):
    machine.discover()
    masks = {"3, 1": [3, 1], "": [], "-1": [], "0,9,2": [0], f"{standin.uuids[5][:13]},0": [5, 0]}
    for mask, indices in masks.items():
        assert [card.index for card in machine.visible({"CUDA_VISIBLE_DEVICES": mask})] == indices


def test_a_driver_that_is_not_loaded_is_told_from_none(machine, standin):
    standin.table.unlink()
    assert machine.discover() == []
    assert machine.missing["nvidia"].installed and "modprobe nvidia" in str(machine.missing["nvidia"])


def test_calls_that_are_sent_together_each_get_their_own_reply(machine, standin):
    standin.resize(2)
    standin.split(0, 2)
    standin.set(1, util=40)
    first, second, card = machine.discover()
    # The library fails on the first.
    asked = [first._replace(details=None), second, card]
    calls = [machine.send_read(device, machine.reader) for device in asked]
    machine.reader.wait(calls[-1])
    failed, *others = map(machine.reading_from, asked, calls)
    assert "failed" in failed.fault and [(one.fault, one.utilization) for one in others][1] == (None, 0.4)
    standin.set(1, util=70)
    assert machine.read(card).utilization == 0.7
