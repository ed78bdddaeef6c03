"""Machines with other accelerators than NVIDIA's: sysfs trees, recorded or made up, and the real PoCL."""

import json
import os
import uuid

import pytest

from gpuce.devices.idle import Thresholds, judge
from tests.support import needs

OPENCL_CPUS = "[devices]\nopencl_cpus = true\n"


class Sysfs:
    """A tree for GPUCE_SYSFS. Its claims are its own, although a recording's UUIDs are not."""

    def __init__(self, folder, *recordings):
        self.root = folder / "sys"
        self.root.mkdir(exist_ok=True)
        self.environ = {"GPUCE_SYSFS": str(self.root), "GPUCE_CLAIM_SCOPE": uuid.uuid4().hex[:8]}
        for name in recordings:
            self.write("", recording(name))

    def write(self, folder, files):
        for name, content in files.items():
            path = self.root / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.fsencode(str(content)))

    def add_card(self, number, vendor, driver, pci, files=()):
        """Made up, after the kernel's documentation."""
        identity = {
            "device/vendor": vendor,
            "device/uevent": f"DRIVER={driver}\nPCI_SLOT_NAME={pci}\n",
            f"device/drm/renderD{128 + number}/dev": f"226:{128 + number}\n",
        }
        self.write(f"class/drm/card{number}", {**identity, **dict(files)})


def recording(name):
    return json.loads(needs.public(f"devices/sysfs/{name}.json").read_text())


def verdicts(vendor):
    return [judge(vendor.read(device), Thresholds()) for device in vendor.find()]


def pocl(count):
    """The variables of a machine with this many PoCL devices."""
    pytest.importorskip("pyopencl")
    if not os.path.exists("/etc/OpenCL/vendors/pocl.icd"):
        pytest.skip("needs PoCL")
    return {
        "GPUCE_SYSFS": os.devnull,
        "OCL_ICD_VENDORS": "pocl.icd",
        "POCL_DEVICES": " ".join(["pthread"] * count),
        "POCL_MAX_PTHREAD_COUNT": "1",
        "GPUCE_CLAIM_SCOPE": uuid.uuid4().hex[:8],
    }
