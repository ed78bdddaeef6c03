"""Several vendors on one machine."""

import contextlib
import json
import subprocess
import sys

from gpuce.devices.machine import Machine
from gpuce.devices.xeonphi import XeonPhi
from tests.support.accelerators import Sysfs, verdicts

PRINT_VARIABLES = sys.executable, "-Sc", "import json, os; print(json.dumps(dict(os.environ)))"
MASKS = [
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "OFFLOAD_DEVICES",
]


def test_a_job_gets_one_vendors_devices_and_sees_no_others(make_driver, standin, folder):
    standin.resize(2)
    tree = Sysfs(folder, "kfd-mi210x8", "mic-knc")
    tree.add_card(1, "0x8086", "i915", "0000:29:00.0")
    gpuce = make_driver({**standin.environ, **tree.environ})
    devices = gpuce.json("gpus")
    assert [device["vendor"] for device in devices] == ["nvidia"] * 2 + ["amd"] * 8 + ["intel", "xeonphi"]
    amd = [device["uuid"] for device in devices[2:10]]

    def masks(*options, **keywords):
        seen = json.loads(gpuce("run", *options, "--", *PRINT_VARIABLES, **keywords).stdout)
        return [seen.get(name) for name in MASKS]

    assert masks("--gpu-vendor", "nvidia") == ["0", "", None, "9999", "-1"]
    assert masks("--gpus", 3) == ["", ",".join(amd[:3]), "0,1,2", "9999", "-1"]
    assert masks("--gpu-vendor", "intel") == ["", "", None, "0", "-1"]
    assert masks("--mics", 1) == ["", "", None, "9999", "0"]
    assert masks("--gpus", 0) == ["", "", None, "9999", "-1"]
    assert masks("--gpu-vendor", "amd", env=dict.fromkeys(MASKS, "5")) == ["", amd[5], "0", "9999", "-1"]
    assert "9 GPUs" in gpuce.refusal("submit", "--gpus", 9, "--", "true")
    assert "2 Xeon Phi cards" in gpuce.refusal("submit", "--mics", 2, "--", "true")
    assert "sets ZE_AFFINITY_MASK itself" in gpuce.refusal(
        "submit", "--env", "ZE_AFFINITY_MASK=0", "--", "true"
    )


def test_with_amd_alone_cudas_variable_is_removed(folder):
    with contextlib.closing(Machine(Sysfs(folder, "kfd-mi210x8").environ, {})) as machine:
        machine.vendors["nvidia"].absence = lambda: "no driver"
        assert machine.grant(machine.discover()[3:4]).variables["CUDA_VISIBLE_DEVICES"] is None


def test_a_xeon_phi_is_usable_only_when_online(folder):
    tree = Sysfs(folder, "mic-knc")
    tree.write("class/mic", {"mic1/state": "ready", "mic1/memsize": "?", "scif/dev": "246:1"})
    phi = XeonPhi(tree.environ, {})
    first, second = devices = phi.find()
    assert (first.kind, first.model, first.memory_bytes) == (
        "mic",
        "Intel Xeon Phi ES2-P/A/X 1750",
        7936 << 20,
    )
    assert second.memory_bytes is None
    online, ready = verdicts(phi)
    assert online.state == "free" and "micctrl -b mic1" in ready.reason
    assert phi.visible(devices, {"OFFLOAD_DEVICES": "1"}) == [second]
    alone = [second._replace(index=0)]
    assert phi.grant(alone, alone)[:2] == ({"OFFLOAD_DEVICES": "1"}, ("/dev/mic/scif", "/dev/mic1"))


def test_absent_vendors_start_no_process_load_no_library_and_set_no_variable(folder):
    program = """if True:
        import os, sys
        from gpuce.devices.machine import Machine
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and print("a process started"))
        machine = Machine(os.environ, {})
        del machine.vendors["nvidia"]
        print(machine.discover(), machine.grant([]).variables, {"pyopencl", "numpy"} & set(sys.modules))
    """
    environ = {**Sysfs(folder).environ, "OCL_ICD_VENDORS": str(folder)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environ, text=True) == "[] {} set()\n"
