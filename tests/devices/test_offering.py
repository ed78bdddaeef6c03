"""Which card a plain job gets on machines that have more than one kind."""

import subprocess
import sys
from contextlib import closing

import pytest

from gpuce.devices.machine import Machine
from gpuce.devices.offering import assign, hold_back
from gpuce.model.device import Device, Need
from tests.support import needs
from tests.support.accelerators import Sysfs

GIB = 1 << 30
RTX_4090 = {"name": "NVIDIA GeForce RTX 4090", "mem_total": 24564}
GT_1030 = {"name": "NVIDIA GeForce GT 1030", "mem_total": 2048}
MODEL = "--", "sh", "-c", "echo $GPUCE_GPU_UUIDS/$CUDA_VISIBLE_DEVICES"


def card(vendor, gib, name=None, **details):
    return Device(vendor, 0, name or f"{vendor}{gib}", name, gib and int(gib * GIB), details=details)


def getting(need, devices):
    return [device.uuid for device in devices if need.suits(device)]


@pytest.mark.parametrize(
    ("cards", "plain"),
    [
        ([card("nvidia", 24), card("amd", 8)], ["nvidia24"]),
        ([card("nvidia", 8), card("amd", 24)], ["amd24"]),
        ([card("nvidia", 24), card("nvidia", 16), card("amd", 32)], ["nvidia24", "nvidia16"]),
        ([card("nvidia", 15.6), card("nvidia", 4)], ["nvidia15.6"]),
        ([card("nvidia", 12), card("nvidia", 4)], ["nvidia12", "nvidia4"]),
        ([card("nvidia", 80), card("nvidia", 6)], ["nvidia80", "nvidia6"]),
        ([card("nvidia", 2)], ["nvidia2"]),
        ([card("nvidia", 4), card("amd", 96, integrated=True)], ["nvidia4"]),
        ([card("amd", 96, integrated=True)], ["amd96"]),
        ([card("nvidia", 2), card("intel", None, least_memory=48 * GIB)], ["intelNone"]),
        ([card("nvidia", 8), card("opencl", 512)], ["nvidia8"]),
        ([card("nvidia", 80), card("nvidia", 4)._replace(solo=True)], ["nvidia80", "nvidia4"]),
        ([card("nvidia", None)._replace(fault="lost"), card("amd", 8)], ["nvidiaNone"]),
        ([card("nvidia", None), card("amd", 0.5)], ["nvidiaNone"]),
        ([card("nvidia", 4), card("opencl", 512)], ["nvidia4"]),
        ([card("nvidia", 4), card("opencl", None)._replace(fault="it crashed")], ["nvidia4"]),
        ([card("amd", 96, integrated=True), card("opencl", None)._replace(fault="it crashed")], ["amd96"]),
        ([card("nvidia", 12), card("intel", None)._replace(fault="this user may not open it")], ["nvidia12"]),
    ],
)
def test_a_plain_job_gets_the_real_cards_of_the_vendor_with_the_most_memory(cards, plain):
    assert getting(Need(1), hold_back(cards)) == plain


@pytest.mark.parametrize(
    ("broken", "other", "plain"),
    [
        ("nvidia", card("amd", 8), []),
        ("nvidia", card("amd", 64), ["amd64"]),
        ("opencl", card("nvidia", 4), ["nvidia4"]),
    ],
)
def test_a_broken_driver_keeps_its_jobs_off_a_lesser_card(broken, other, plain):
    assert getting(Need(1), hold_back([other], [broken])) == plain


def test_naming_a_vendor_does_not_get_its_display_card():
    cards = hold_back([card("nvidia", 24), card("nvidia", 2, "GT 1030"), card("amd", 2)])
    assert getting(Need(1, gpu_vendor="nvidia"), cards) == ["nvidia24"]
    assert getting(Need(1, gpu_vendor="amd"), cards) == ["amd2"]
    assert getting(Need(1, gpu_model="gt 1030"), cards) == ["GT 1030"]


@pytest.mark.parametrize(
    ("masks", "plain"),
    [
        ({"nvidia": None, "amd": "0"}, ["nvidia24", "amd8"]),
        ({"nvidia": "0", "amd": "GPU-12"}, ["nvidia24", "amd8"]),
        ({"nvidia": "0", "amd": "0"}, ["nvidia24"]),
    ],
)
def test_a_mask_lifts_the_hold_unless_it_is_a_copy_of_anothers(masks, plain):
    cards = hold_back([card("nvidia", 24), card("amd", 8)])
    assert getting(Need(1), assign(cards, masks)) == plain


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vendor", "maker", "driver", "files"),
    [
        ("amd", "0x1002", "amdgpu", {"device/mem_info_vram_total": 8 * GIB}),
        ("amd", "0x1002", "amdgpu", {"device/mem_info_vram_total": GIB // 2}),
        ("intel", "0x8086", "i915", {"device/device": "0x56a6"}),
    ],
    ids=["an old Radeon", "a Ryzen's graphics", "an Arc A310"],
)
def test_a_desktop_gives_its_real_card(make_driver, standin, folder, vendor, maker, driver, files):
    standin.resize(2)
    standin.set(0, **GT_1030)
    standin.set(1, **RTX_4090, util=25)
    standin.occupy(1, mem=155, type="CG")
    Sysfs(folder).add_card(0, maker, driver, "0000:0a:00.0", files)
    gpuce = make_driver(standin.environ)
    for environ in {}, {"CUDA_VISIBLE_DEVICES": "1"}:
        assert gpuce("run", *MODEL, env=environ).stdout == f"{standin.uuids[1]}/1\n"
    display, real, other = gpuce.json("gpus")
    assert [gpu["held_back"] for gpu in (display, real, other)] == ["model", None, "vendor"]
    assert "--gpu-model" in display["reason"] and f"--gpu-vendor {vendor}" in other["reason"]
    assert gpuce("run", "--gpu-vendor", vendor, *MODEL).stdout == f"{other['uuid']}/\n"
    assert gpuce("run", "--gpu-model", "1030", *MODEL).stdout == f"{standin.uuids[0]}/0\n"
    assert gpuce("run", *MODEL, env={"CUDA_VISIBLE_DEVICES": "0"}).stdout == f"{standin.uuids[0]}/0\n"
    assert "GT 1030 is a display card" in gpuce.refusal("submit", "--gpus", 2, *MODEL)
    both = gpuce("run", "--gpus", 2, *MODEL, env={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert both.stdout.endswith("/0,1\n")
    gpuce("doctor")
    standin.system["fail"] = "Init:18"
    standin.save()
    gpuce("daemon", "stop")
    assert "does not match its library" in gpuce.refusal("submit", *MODEL)


def test_a_card_under_nouveau_leaves_no_job_to_the_graphics_beside_it(make_driver, folder):
    tree = Sysfs(folder)
    tree.add_card(0, "0x8086", "i915", "0000:00:02.0", {"device/device": "0xa780"})
    gpuce = make_driver(tree.environ)
    gpuce("run", "--", "true")
    tree.add_card(1, "0x10de", "nouveau", "0000:01:00.0")
    assert "under nouveau" in gpuce("doctor", status=1).stdout
    assert "NVIDIA's driver is missing" in gpuce.refusal("submit", "--", "true")
    gpuce("run", "--gpu-vendor", "intel", "--", "true")


def test_cards_that_no_runtime_drives_are_not_offered(folder):
    tree = Sysfs(folder)
    tree.add_card(0, "0x8086", "i915", "0000:00:02.0", {"device/device": "0x3e92"})
    tree.add_card(1, "0x1002", "radeon", "0000:03:00.0")
    with closing(Machine(tree.environ, {})) as machine:
        assert machine.discover() == [] and len(machine.passed_over) == 2


def with_nodes(tree, nodes, *command):
    """In a namespace whose /sys is the tree, and whose /dev/dri has only these."""
    needs.root()
    needs.programs("unshare")
    mounts = f"""mount --bind {tree.root} /sys; mkdir -p {tree.root}/../dev/dri; cd {tree.root}/../dev
        cp -a /dev/null /dev/urandom .; for node in {nodes}; do touch dri/$node; done; mount --bind . /dev; cd ..
        exec "$@" """
    return ["unshare", "--mount", "sh", "-ec", mounts, "sh", *command]


def test_graphics_whose_node_is_not_here_is_left_out(folder):
    tree = Sysfs(folder)
    tree.add_card(0, "0x8086", "i915", "0000:00:02.0")
    tree.add_card(1, "0x8086", "i915", "0000:03:00.0")
    program = """if True:
        from gpuce.devices.machine import Machine
        machine = Machine({}, {})
        devices = machine.discover()
        print([device.pci for device in devices], machine.grant(devices).variables["ZE_AFFINITY_MASK"])
    """
    command = with_nodes(tree, "renderD129", sys.executable, "-c", program)
    assert subprocess.check_output(command, text=True) == "['0000:03:00.0'] 0\n"


def test_a_container_without_a_gpu_refuses_at_once_whatever_its_host_has(make_driver, folder):
    tree = Sysfs(folder)
    tree.add_card(0, "0x8086", "i915", "0000:00:02.0")
    tree.add_card(1, "0x10de", "nouveau", "0000:01:00.0")
    gpuce = make_driver({"GPUCE_SYSFS": "/sys"}, with_nodes(tree, ""))
    refusal = gpuce.refusal("submit", "--", "true")
    assert "no /dev/dri/renderD128" in refusal and "--pretend" in refusal
