"""No recording of an Intel card's files is at hand, so these are made up after the kernel's documentation."""

import os

import pytest

from gpuce.devices import drm, sysfs
from gpuce.devices.intel import Intel
from gpuce.model.device import DeviceProcess, Reading
from tests.support.accelerators import Sysfs, verdicts

MAX, ARC = "0000:29:00.0", "0000:3a:00.0"


@pytest.fixture
def tree(folder, monkeypatch):
    """A card of two tiles under i915, one under xe, and a server's display chip."""
    made = Sysfs(folder)
    made.add_card(0, "0x1a03", "ast", "0000:02:00.0")
    arc = {"device/device": "0xe20b\n", "device/tile0/physical_vram_size_bytes": 12 << 30}
    made.add_card(1, "0x8086", "xe", ARC, {**arc, "device/hwmon/hwmon1/temp2_input": 50000})
    memory = {"lmem_total_bytes": 128 << 30, "lmem_avail_bytes": (128 << 30) - 4096}
    rest = {"gt/gt0/id": 0, "gt/gt1/id": 1, "device/hwmon/hwmon2/energy1_input": 7_000_000}
    made.add_card(2, "0x8086", "i915", MAX, {"device/device": "0x0bd5\n", **memory, **rest})
    monkeypatch.setattr(drm, "PROC", str(made.root / "proc"))
    return made


def client(tree, pid, descriptor, pci, number, lines):
    tree.write(
        f"proc/{pid}", {f"fdinfo/{descriptor}": f"drm-pdev:\t{pci}\ndrm-client-id:\t{number}\n{lines}"}
    )
    link = tree.root / f"proc/{pid}/fd/{descriptor}"
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to("/dev/dri/renderD129")


def test_cards_are_listed_by_address_and_read(tree):
    intel = Intel(tree.environ, {})
    devices = intel.find()
    assert [(device.model, device.memory_bytes) for device in devices] == [
        ("Intel Data Center GPU Max 1550", 128 << 30),
        ("Intel Arc B580", 12 << 30),
    ]
    assert list(map(intel.read, devices)) == [
        Reading(memory_used=4096, energy_joules=7, failed=[]),
        Reading(temperature=50, failed=[]),
    ]
    tree.write("class/drm/card2", {"lmem_avail_bytes": "much"})
    assert [verdict.state for verdict in verdicts(intel)] == ["free", "free"]
    assert "lmem_avail_bytes holds 'much'" in intel.read(devices[0]).failed[0]


def test_a_grant_pins_the_numbering_and_never_has_an_empty_mask(tree):
    intel = Intel(tree.environ, {})
    devices = intel.find()
    grant = intel.grant(devices[1:], devices)
    assert grant.variables == {
        "ZE_AFFINITY_MASK": "1",
        "ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE",
        "ZE_ENABLE_PCI_ID_DEVICE_ORDER": None,
    }
    assert grant.nodes == ("/dev/dri/renderD129",)
    assert intel.grant(devices[1:], devices[1:]).variables["ZE_AFFINITY_MASK"] == "0"
    assert intel.grant([], devices).variables == {"ZE_AFFINITY_MASK": "9999"}


@pytest.mark.parametrize(
    ("mask", "hierarchy", "expected"),
    [
        ("", "", [0, 1]),
        ("1", "", [1]),
        ("0.0,0.1", "COMPOSITE", [0]),
        ("0.1,1.0", "COMPOSITE", [1]),
        ("1,2", "FLAT", [1]),
        ("1,0", "FLAT", [0]),
        ("9999,x", "", []),
    ],
)
def test_a_mask_leaves_only_whole_cards(tree, mask, hierarchy, expected):
    intel = Intel(tree.environ, {})
    environ = {"ZE_AFFINITY_MASK": mask, "ZE_FLAT_DEVICE_HIERARCHY": hierarchy}
    assert [device.index for device in intel.visible(intel.find(), environ)] == expected


@pytest.mark.parametrize(("product", "masks"), [("0x3e92", ["9999", "0", "1"]), ("0xa780", ["2", "0", "1"])])
def test_the_mask_is_counted_as_the_runtime_counts(tree, product, masks):
    """It drops a UHD 630, and puts a newer integrated GPU last."""
    tree.add_card(3, "0x8086", "i915", "0000:00:02.0", {"device/device": product})
    intel = Intel(tree.environ, {})
    devices = intel.find()
    assert [intel.grant([device], devices).variables["ZE_AFFINITY_MASK"] for device in devices] == masks
    assert intel.visible(devices, {"ZE_AFFINITY_MASK": "0"}) == [devices[1]]


def test_a_card_that_we_may_not_open_is_unhealthy_and_not_counted(tree, monkeypatch):
    closed_node = sysfs.closed_node
    monkeypatch.setattr(sysfs, "closed_node", lambda environ, *nodes: closed_node({}, *nodes))
    monkeypatch.setattr(os, "access", lambda node, mode: node != "/dev/dri/renderD130")
    intel = Intel(tree.environ, {})
    first, second = devices = intel.find()
    assert "may not open /dev/dri/renderD130" in first.fault
    assert intel.visible(devices, {"ZE_AFFINITY_MASK": "0"}) == [second]
    assert intel.grant([second], devices).variables["ZE_AFFINITY_MASK"] == "0"


def test_clients_give_processes_and_loads(tree):
    def work(cycles, clock):
        lines = f"drm-resident-vram0:\t2 MiB\ndrm-cycles-ccs:\t{cycles}\ndrm-total-cycles-ccs:\t{clock}\n"
        for descriptor in 3, 4:
            client(tree, 20, descriptor, ARC, 1, lines + "drm-engine-capacity-ccs:\t2\n")

    work(100, 1000)
    client(
        tree, 21, 3, MAX, 2, "drm-total-local0:\t8 KiB\ndrm-engine-render:\t5 ns\ndrm-engine-compute:\t0 ns"
    )
    client(tree, 22, 3, MAX, 3, "drm-engine-compute:\tmany ns")
    intel = Intel(tree.environ, {})
    drawn_on, computed_on = intel.find()
    assert intel.read(drawn_on).processes == [DeviceProcess(21, 8192, computes=False, draws=True)]
    assert intel.read(drawn_on).utilization == 0
    assert intel.read(computed_on) == Reading([DeviceProcess(20, 2 << 20)], temperature=50, failed=[])
    work(1100, 2000)
    assert intel.read(computed_on).utilization == 0.5
    assert intel.process_loads(computed_on) == [(20, 0.5)]
