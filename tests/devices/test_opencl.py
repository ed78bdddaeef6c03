import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuce.devices.machine import Machine
from gpuce.devices.opencl import OpenCL
from gpuce.devices.vendor import NoDriver
from gpuce.system.interpreter import python_command
from tests.support import needs
from tests.support.accelerators import Sysfs, pocl

SOURCE = Path(__file__).parents[1] / "lab/opencl-standin/opencl_standin.c"
LIST = "import pyopencl as cl; print([d.name[:5] for p in cl.get_platforms() for d in p.get_devices()])"


@pytest.fixture
def drivers(folder):
    """The variables of a machine with a recorded AMD card, the stand-in driver and two PoCL devices."""
    needs.programs("gcc")
    environ = {
        **os.environ,
        **pocl(2),
        **Sysfs(folder, "amdgpu-card0").environ,
        "OCL_ICD_VENDORS": str(folder),
    }
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "standin.so", SOURCE], check=True)
    (folder / "standin.icd").write_text(f"{folder}/standin.so\n")
    (folder / "pocl.icd").write_text(Path("/etc/OpenCL/vendors/pocl.icd").read_text())
    return environ


def seen_by(grant, environ):
    merged = {name: value for name, value in {**environ, **grant.variables}.items() if value is not None}
    result = subprocess.run([sys.executable, "-c", LIST], env=merged, capture_output=True, text=True)
    return result.stdout.strip() or result.stderr


def test_a_card_that_two_modules_find_is_one_device_and_a_job_sees_only_its_driver(drivers):
    with contextlib.closing(Machine(drivers, {"opencl_cpus": True, "timeout": 120})) as machine:
        radeon, _, cpu, fpga, second_fpga = devices = machine.discover()
    assert [device.vendor for device in devices] == ["amd"] + ["opencl"] * 4
    assert len({device.uuid for device in devices}) == 5
    assert (fpga.model, fpga.pci, fpga.memory_bytes) == ("FPGA one", "0000:b1:00.1", 8 << 30)
    assert seen_by(machine.grant([cpu]), drivers) == "['pthre']"
    assert seen_by(machine.grant([second_fpga]), drivers) == "['Radeo', 'Radeo', 'FPGA ', 'FPGA ']"
    assert machine.grant([second_fpga]).variables["PYOPENCL_CTX"] == "0:3"
    assert "PLATFORM_NOT_FOUND" in seen_by(machine.grant([radeon]), drivers)


@pytest.mark.slow
def test_a_driver_that_crashes_is_one_unhealthy_device(drivers):
    *cpus, crashed = OpenCL({**drivers, "OPENCL_STANDIN_CRASH": "1"}, {"opencl_cpus": True}).find()
    assert [cpu.fault for cpu in cpus] == [None, None]
    assert "standin.so failed; check it with clinfo" in crashed.fault


def test_asking_for_cpu_devices_without_pyopencl_is_a_fault(monkeypatch):
    environ = {**os.environ, **pocl(1)}
    *python, program = python_command("gpuce.devices.opencl", "print_devices")
    without = [*python, f"import sys; sys.modules['pyopencl'] = None; {program}"]
    monkeypatch.setattr("gpuce.devices.opencl.python_command", lambda *_: without)
    with pytest.raises(NoDriver, match=r"install gpuce\[opencl\]") as raised:
        OpenCL(environ, {"opencl_cpus": True}).find()
    assert raised.value.installed


def test_no_driver_is_loaded_for_cpus_or_for_cards_that_other_modules_have(folder):
    for name in "libpocl.so.2", "libnvidia-opencl.so.1", "/opt/rocm/lib/libamdocl64.so":
        (folder / f"{Path(name).name}.icd").write_text(name + "\n")
    assert "opencl_cpus" in OpenCL({"OCL_ICD_VENDORS": str(folder)}, {}).absence()
