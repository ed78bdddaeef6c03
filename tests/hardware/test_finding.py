"""gpuce finds the card, reads it rightly, and shows it to the right jobs."""

import json
import os
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from gpuce.devices.machine import Machine
from tests.hardware.bench import GIB


def test_an_idle_card_is_free_and_described_as_nvml_describes_it(bench, note):
    row, seen = bench.row(), bench.witness()
    note("card", f"{seen['model']}, driver {seen['driver']}, Linux {os.uname().release}")
    assert (row["state"], row["reason"]) == ("free", None)
    assert (row["model"], row["memory_bytes"]) == (seen["model"], seen["total"])
    assert row["memory_used_bytes"] <= seen["total"] - seen["free"] + GIB // 4
    assert row["model"] in bench.gpuce("doctor").stdout


def test_every_reading_is_complete(bench, note):
    with closing(Machine({**os.environ, **bench.gpuce.environ}, {})) as machine:
        began = time.monotonic()
        (card,) = [device for device in machine.discover() if device.uuid == bench.uuid]
        found = time.monotonic()
        readings = [machine.read(card) for _ in range(20)]
        note("finding the cards", f"{found - began:.2f} s")
        note("one reading", f"{(time.monotonic() - found) / len(readings) * 1000:.1f} ms, {readings[-1]}")
    for reading in readings:
        assert reading.fault is None and reading.processes is not None
        assert 0 <= reading.memory_used <= card.memory_bytes
        assert 0 <= reading.utilization <= 1 and 0 < reading.temperature < 110
        assert reading.energy_joules or reading.power_watts


@pytest.mark.slow
def test_cuda_gives_each_job_the_card_that_gpuce_chose(cards, make_bench):
    for uuid in cards.uuids:
        assert make_bench(uuid=uuid).look() == [uuid]


def test_a_job_with_no_gpu_sees_none(bench):
    assert bench.look("--gpus", 0) == []


@pytest.mark.slow
def test_a_program_outside_the_queue_is_named_and_waited_for(bench):
    gpuce = bench.gpuce
    with bench.outsider() as outsider:
        row = bench.wait_until("busy")
        assert f"pid {outsider.report['pid']}" in row["reason"]
        # It succeeds only if it starts after the outsider was told to end.
        job = gpuce.submit("--", "test", "-e", outsider.stop_file)
        assert f"pid {outsider.report['pid']}" in gpuce("why", job).stdout
    assert gpuce.finish(job)["state"] == "succeeded"


@pytest.mark.real_card
def test_the_card_is_at_its_address_on_the_bus(bench):
    card, _ = bench.grant()
    assert Path(f"/sys/bus/pci/devices/{card.pci}/vendor").read_text() == "0x10de\n"


@pytest.mark.real_card
def test_pytorch_computes_on_the_card_that_gpuce_chose(bench, note):
    python = os.environ.get("PYTHON", "python3")
    if subprocess.run(
        [python, "-c", "import torch; assert torch.version.cuda"], capture_output=True
    ).returncode:
        pytest.skip(f"needs PyTorch with CUDA in {python}; PYTHON names another interpreter")
    program = """if True:
        import json, load, torch
        cards = [f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(torch.cuda.device_count())]
        total = cards and (torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")).sum().item()
        print(json.dumps({"release": torch.__version__, "cards": cards, "total": total, **load.driver_files()}))
    """
    seen = json.loads(bench.gpuce("run", "--", python, "-c", program).stdout)
    note("PyTorch", seen)
    assert (seen["cards"], seen["total"]) == ([bench.uuid], 512)
    assert bench.not_in_a_container(seen["libraries"]) == []
    assert json.loads(bench.gpuce("run", "--gpus", 0, "--", python, "-c", program).stdout)["cards"] == []
