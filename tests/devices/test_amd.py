import errno
import os
import shutil

import pytest

from gpuce.devices import sysfs as sysfs_module
from gpuce.devices.amd import Amd
from gpuce.model.device import DESKTOP, DeviceProcess, Reading
from gpuce.testing.driver import eventually
from tests.support.accelerators import Sysfs, verdicts

NODES = "class/kfd/kfd/topology/nodes"
CARD = "class/drm/card0/device"
# The recordings have no sensors, error counts or processes; those are made up after the kernel's documentation.
IDLE = {
    "device/gpu_busy_percent": "0\n",
    "device/mem_info_vram_total": 64 << 30,
    "device/mem_info_vram_used": 11 << 20,
    "device/hwmon/hwmon3/temp1_input": "41000\n",
    "device/hwmon/hwmon3/power1_average": "42000000\n",
    "device/ras/umc_err_count": "ue: 0\nce: 3\n",
    "device/ras/gpu_vram_bad_pages": "0x00000001 : 0x00001000 : R\n",
}


@pytest.fixture
def mi210(folder):
    """Eight cards, of which the first has readings."""
    tree = Sysfs(folder, "kfd-mi210x8")
    tree.add_card(0, "0x1002", "amdgpu", "0000:63:00.0", IDLE)
    tree.write(NODES, {"2/gpu_id": 500, "3/gpu_id": 501})
    return tree


def indices(amd, **environ):
    return [device.index for device in amd.visible(amd.find(), environ)]


def test_whole_cards_are_listed_in_rocms_order_and_granted_by_uuid(mi210):
    amd = Amd(mi210.environ, {})
    devices = amd.find()
    assert [device.pci[5:7] for device in devices] == ["63", "43", "03", "26", "e3", "c3", "83", "a3"]
    assert (devices[7].uuid, devices[0].memory_bytes) == (f"GPU-{14073402507705256557:016x}", 64 << 30)
    assert {verdict.state for verdict in verdicts(amd)} == {"free"}
    grant = amd.grant([devices[2], devices[7]], devices)
    assert grant.variables == {
        "ROCR_VISIBLE_DEVICES": f"{devices[2].uuid},{devices[7].uuid}",
        "HIP_VISIBLE_DEVICES": "0,1",
        "CUDA_VISIBLE_DEVICES": None,
        "GPU_DEVICE_ORDINAL": None,
    }
    assert grant.nodes == ("/dev/kfd", "/dev/dri/renderD130", "/dev/dri/renderD135")


def test_each_partition_is_a_device_that_its_neighbours_work_leaves_free(folder):
    tree = Sysfs(folder, "kfd-mi300-cpx")
    tree.add_card(0, "0x1002", "amdgpu", "0000:05:00.0", {**IDLE, "device/gpu_busy_percent": 90})
    tree.write("class/kfd/kfd", {"topology/nodes/2/gpu_id": 7, "topology/nodes/3/gpu_id": 8})
    tree.write("class/kfd/kfd/proc/1", {"vram_7": 0, "vram_8": 1 << 30})
    amd = Amd(tree.environ, {})
    devices = amd.find()
    assert len({device.uuid for device in devices}) == len(devices) == 63
    assert len({device.pci for device in devices}) == 8
    assert [verdict.state for verdict in verdicts(amd)[:3]] == ["free", "busy", "free"]
    assert amd.read(devices[1]) == Reading([DeviceProcess(1, 1 << 30)], 1 << 30, temperature=41, failed=[])
    grant = amd.grant(devices[9:11], devices)
    assert grant.variables["ROCR_VISIBLE_DEVICES"] == "9,10"
    assert amd.grant(devices[9:11], devices[9:11]).variables["ROCR_VISIBLE_DEVICES"] == "0,1"
    assert grant.nodes[1:] == ("/dev/dri/renderD137", "/dev/dri/renderD138")


def test_older_kernels_are_read(folder):
    devices = Amd(Sysfs(folder, "kfd-older").environ, {}).find()
    assert [(device.memory_bytes, len(device.uuid)) for device in devices] == [(17163091968, 20)] * 2


def test_a_recorded_card_is_read_without_kfd(folder):
    tree = Sysfs(folder, "amdgpu-card0")
    amd = Amd(tree.environ, {})
    (device,) = amd.find()
    assert (device.uuid, device.pci, device.memory_bytes) == (
        "GPU-0123456789abcdef",
        "0000:09:00.0",
        8573157376,
    )
    assert amd.read(device) == Reading(None, 1490378752, 0.04, background=DESKTOP, failed=[])
    assert verdicts(amd)[0].state == "free"
    tree.write(CARD, {"boot_vga": 0})
    assert verdicts(amd)[0].state == "busy"
    tree.write("class/drm/card0", {"card0-DP-1/enabled": "enabled"})
    assert verdicts(amd)[0].state == "free"
    tree.write(CARD, {"mem_info_vram_used": ""})
    assert "neither its memory nor its processes" in amd.read(device).fault
    tree.write(CARD, {"vendor": "?"})
    assert amd.find() == [device]


def test_a_process_uses_only_the_cards_where_it_has_memory_or_a_queue(mi210):
    mi210.write("class/kfd/kfd/proc", {"11/vram_500": 4096, "11/vram_501": 0, "12/queues/0/gpuid": 501})
    amd = Amd(mi210.environ, {})
    first, second, third = (amd.read(device) for device in amd.find()[:3])
    assert first == Reading([DeviceProcess(11, 4096)], 11 << 20, 0, 41, power_watts=42, failed=[])
    assert (second.processes, third.processes) == ([DeviceProcess(12)], None)


@pytest.mark.parametrize(
    ("file", "content", "state", "reason"),
    [
        ("gpu_busy_percent", "55\n", "busy", "55%"),
        ("mem_info_vram_used", 9 << 30, "busy", "memory"),
        ("hwmon/hwmon3/temp1_input", 99000, "unhealthy", "too hot"),
        ("ras/umc_err_count", "ue: 2\nce: 0\n", "unhealthy", "uncorrected ECC errors (2)"),
        ("ras/gpu_vram_bad_pages", "0x1 : 0x1000 : P\n", "unhealthy", "waits to be retired"),
        ("ras/gpu_vram_bad_pages", "0x1 : 0x1000 : F\n", "unhealthy", "have it serviced"),
        ("ras/umc_err_count", "?", "free", ""),
        ("gpu_busy_percent", "655\n", "free", ""),
        ("mem_info_vram_used", "", "unhealthy", "mem_info_vram_used holds ''"),
        ("hwmon/hwmon3/power1_average", "\udcff", "free", ""),
        ("mem_info_vram_total", "-1", "free", ""),
    ],
)
def test_one_file_affects_one_device(mi210, file, content, state, reason):
    mi210.write(CARD, {file: content})
    first, *others = verdicts(Amd(mi210.environ, {}))
    assert first.state == state and reason in (first.reason or "")
    assert [verdict.state for verdict in others] == ["free"] * 7


def test_memory_faults_can_be_ignored_and_a_card_that_goes_is_lost(mi210):
    mi210.write(CARD, {"ras/umc_err_count": "ue: 2\n"})
    amd = Amd(mi210.environ, {"ignore_ecc": True})
    device = amd.find()[0]
    assert amd.read(device).fault is None
    shutil.rmtree(mi210.root / CARD)
    assert amd.read(device).fault.startswith("lost")


def failing(monkeypatch, ending, code):
    content = sysfs_module.content

    def read(path):
        if path.endswith(ending):
            raise OSError(code, os.strerror(code))
        return content(path)

    monkeypatch.setattr(sysfs_module, "content", read)


@pytest.mark.parametrize(
    ("code", "noted"), [(errno.EBUSY, False), (errno.EOPNOTSUPP, False), (errno.EIO, True)]
)
def test_a_file_that_cannot_be_read_is_unknown(mi210, monkeypatch, code, noted):
    failing(monkeypatch, "gpu_busy_percent", code)
    amd = Amd(mi210.environ, {})
    reading = amd.read(amd.find()[0])
    assert (verdicts(amd)[0].state, reading.utilization, bool(reading.failed)) == ("free", None, noted)


def test_an_integrated_gpu_has_the_hosts_memory_too(mi210):
    properties = (mi210.root / NODES / "2/properties").read_text()
    mi210.write(NODES, {"2/properties": properties.replace("version 90010", "version 110501")})
    sizes = {"vram_total": 512 << 20, "gtt_total": 96 << 30, "gtt_used": 40 << 30}
    mi210.write(CARD, {f"mem_info_{name}": size for name, size in sizes.items()})
    amd = Amd(mi210.environ, {})
    assert amd.find()[0].memory_bytes == (96 << 30) + (512 << 20)
    assert "40G of memory" in verdicts(amd)[0].reason


def test_a_reading_tells_that_the_cards_have_been_numbered_anew(mi210):
    amd = Amd(mi210.environ, {})
    device = amd.find()[5]
    assert not amd.read(device).renumbered
    shutil.rmtree(mi210.root / NODES / "3")
    assert amd.read(device).renumbered


def test_an_odd_description_spoils_one_device_and_renumbers_none(mi210):
    mi210.write(NODES, {"3/properties": "\0garbage"})
    devices = Amd(mi210.environ, {}).find()
    assert [device.index for device in devices if device.fault] == [1]
    assert (len(devices), devices[2].pci) == (8, "0000:03:00.0")


def test_numbers_count_only_the_devices_of_our_cgroup(mi210, monkeypatch):
    failing(monkeypatch, ("/2/properties", "/3/properties"), errno.EPERM)
    assert indices(Amd(mi210.environ, {}), ROCR_VISIBLE_DEVICES="0,1") == [2, 3]


def test_masks_are_read_as_rocm_reads_them_but_slurms_copies_count_once(mi210):
    amd = Amd(mi210.environ, {})
    assert indices(amd, ROCR_VISIBLE_DEVICES=f"5, {amd.find()[2].uuid[:10]},9,1") == [5, 2]
    assert indices(amd, ROCR_VISIBLE_DEVICES="4,5,6", HIP_VISIBLE_DEVICES="2", CUDA_VISIBLE_DEVICES="0") == [
        6
    ]
    assert indices(amd, CUDA_VISIBLE_DEVICES="3") == [3]
    assert indices(amd, CUDA_VISIBLE_DEVICES="") == list(range(8))
    for nothing in "", "-1", "GPU-XX", "²":
        assert indices(amd, ROCR_VISIBLE_DEVICES=nothing) == []
    copies = dict.fromkeys(["ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"], "2,3")
    assert indices(amd, **copies) == [2, 3]


def test_a_receipt_has_the_cards_readings(mi210, make_driver):
    gpuce = make_driver({**mi210.environ, "ROCR_VISIBLE_DEVICES": "0"})
    work = f"cd {mi210.root / CARD}; echo 80 >new; mv new gpu_busy_percent; exec sleep 600"
    job = gpuce.submit("--", "sh", "-c", work)
    eventually(lambda: (gpuce.show(job)["usage"] or {}).get("mean_utilization"), "the load to be metered")
    gpuce("cancel", job)
    usage = gpuce.finish(job)["usage"]
    assert 0 < usage["mean_utilization"] <= 0.8 + 1e-9
    assert 0 < usage["energy_joules"] <= 42 * (usage["gpu_seconds"] + 1)
