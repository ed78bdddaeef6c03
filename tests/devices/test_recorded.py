"""Real cards' readings, each with the verdict that a person who reads the recording would give."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gpuce.devices.amd import Amd
from gpuce.devices.intel import Intel
from tests.support import recorded
from tests.support.accelerators import Sysfs, verdicts
from tests.support.marks import slow_after

NVIDIA = {
    "a100-sxm4-v12": ["free"] * 4,  # Its four slices.
    "a10g": ["free"],  # Under Xorg.
    "gtx-1070-ti": ["free"],
    "gtx-1660-ti": ["free"],
    "quadro-p2000-v12": ["free"],
    "qx-a100": ["free"],
    "qx-gb200": ["free"] * 4,
    "qx-l40s": ["free"],
    "rtx-3060-v12": ["free"],
    "rtx-3080-v13": ["busy"],  # 9G at 65%, and no process is listed.
    "tesla-k20m-v6": ["busy"],  # Eight programs, under driver 340.
    "tesla-t4": ["busy"],  # Python holds 1G.
}


def seen(devices):
    keys = "vendor", "index", "model", "memory_bytes", "state", "held_back", "utilization", "temperature"
    return [{key: device[key] for key in keys} for device in devices]


def replayed(gpuce):
    gpuce("doctor", "--record", "machine.json", status=None)
    replay = sys.executable, "-m", "tests.support.replay", gpuce.folder / "machine.json"
    command = [*replay, sys.executable, "-m", "gpuce", "gpus", "--json"]
    return seen(json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2])))


@pytest.mark.parametrize("name", slow_after(1, NVIDIA))
def test_a_recorded_nvidia_card_has_its_verdict_and_keeps_it_in_a_replay(make_driver, standin, name):
    recorded.nvidia_smi(standin, name)
    gpuce = make_driver(standin.environ)
    devices = gpuce.json("gpus")
    assert [device["state"] for device in devices] == NVIDIA[name]
    assert all(device["memory_bytes"] for device in devices)
    assert replayed(gpuce) == seen(devices)


def test_sixteen_v100s_whose_processes_are_not_listed(gpuce, standin):
    recorded.nvidia_query(standin, "v100x16-query")
    states = [device["state"] for device in gpuce.json("gpus")]
    # Card 8 has only a context, at 13%.
    assert states == ["busy" if index in (1, 4, 7, 8, 12) else "free" for index in range(16)]


@pytest.mark.parametrize(
    ("name", "screen", "state"),
    [
        ("mi100_rocm602.json", False, "free"),
        ("vega-20-WKS-GL-XE.json", False, "free"),
        ("mi210-with-warning.csv", False, "free"),
        ("rx6700xt_rocm430.json", True, "free"),
        ("rx6700xt_rocm612.json", True, "free"),
        # With no screen on it, the same 1.6G is somebody's.
        ("rx6700xt_rocm612.json", False, "busy"),
    ],
)
def test_a_recorded_amd_card_has_its_verdict(folder, name, screen, state):
    tree = Sysfs(folder)
    recorded.rocm_smi(tree, name, screen)
    assert {verdict.state for verdict in verdicts(Amd(tree.environ, {}))} == {state}


def test_recorded_intel_cards_are_free(folder):
    tree = Sysfs(folder)
    recorded.xpu_smi(tree, "max1100")
    intel = Intel(tree.environ, {})
    assert [verdict.state for verdict in verdicts(intel)] == ["free", "free"]
    assert {device.model for device in intel.find()} == {"Intel Data Center GPU Max 1100"}


@pytest.mark.slow
def test_a_troubled_machine_is_recorded_without_private_names_and_replayed(make_driver, standin, folder):
    standin.resize(6)
    standin.use_wsl()
    standin.set(0, mem_used=2900, fail="GetUtilizationRates:999", name=os.fsdecode(b"\xf8\x95"))
    standin.set(1, fail="*:15")
    standin.occupy(2, pid=os.getpid())
    standin.occupy(3, mem=155, type="CG")
    standin.set(4, remapped="0,1,1,0")
    standin.set(5, throttle="0x88")
    tree = Sysfs(folder, "kfd-mi300-cpx", "mic-knc")
    tree.add_card(0, "0x8086", "i915", "0000:03:00.0", {"device/device": "0x56a6"})
    gpuce = make_driver({**standin.environ, **tree.environ})
    devices = gpuce.json("gpus")
    assert [one["state"] for one in devices[:6]] == [
        "free",
        "unhealthy",
        "busy",
        "free",
        "unhealthy",
        "unhealthy",
    ]
    assert replayed(gpuce) == seen(devices)

    text = (gpuce.folder / "machine.json").read_text()
    calls = json.loads(text)["vendors"]["nvidia"]["cards"][0]["calls"]
    assert calls["GetUtilizationRates"]["error"] == 999 and calls["GetUtilizationRates"]["seconds"] >= 0
    amd_id = int(devices[6]["uuid"].split("-")[1], 16)
    nodes = (tree.root / "class/kfd/kfd/topology/nodes").glob("*/properties")
    hives = {hive for node in nodes for hive in re.findall(r"hive_id (\d{9,})", node.read_text())}
    assert hives
    me = psutil.Process()
    for private in *standin.uuids, *hives, str(amd_id), str(folder), me.name(), f'"{me.username()}"':
        assert private not in text


def test_a_recording_that_cannot_be_written_is_refused(gpuce):
    assert "No such file" in gpuce.refusal("doctor", "--record", "absent/machine.json")
