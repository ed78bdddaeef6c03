"""Stand-in NVIDIA cards, behind the real NVML binding. tests/lab/README.md describes the table."""

import os
import subprocess
import uuid
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "lab/nvml-standin/nvml_standin.c"
IDLE_A100 = {
    "name": "NVIDIA A100-SXM4-40GB",
    "mem_total": 40960,
    "mem_reserved": 500,
    "mem_used": 0,
    "util": 0,
    "temp": 35,
    "throttle": "0x1",
    "ecc": 1,
    "retire_pending": 0,
    "remapped": "0,0,0,0",
    "mig": 0,
    "mode": 0,
    "power_mw": 50000,
    "energy_mj": 1000000,
}


def build_library(folder, driver=580):
    """An older driver lacks the newer calls."""
    flags = ["-shared", "-fPIC", "-O1", "-pthread", f"-DDRIVER={driver}"]
    subprocess.run(["gcc", *flags, "-o", folder / "libnvidia-ml.so.1", SOURCE], check=True)
    return folder


class Standin:
    """A machine of idle A100s that a test can change at any moment. Its UUIDs are its own, and so its claims."""

    def __init__(self, library, folder, count=8):
        self.table = folder / "nvml-table.txt"
        self.environ = {"LD_LIBRARY_PATH": str(library), "NVML_STANDIN_TABLE": str(self.table)}
        # Without the real machine's own devices, such as a laptop's integrated GPU.
        self.environ["GPUCE_SYSFS"] = str(folder / "sys")
        self.system = {"driver": "550.54.15"}
        # Rows of other kinds, as (kind, keys).
        self.rows = []
        self.gpus = []
        self.resize(count)

    @property
    def uuids(self):
        return [gpu["uuid"] for gpu in self.gpus]

    def resize(self, count):
        self.gpus = [{"uuid": f"GPU-{uuid.uuid4()}", **IDLE_A100} for _ in range(count)]
        self.save()

    def set(self, index, **keys):
        """None removes a key, which makes its reading unsupported."""
        self.gpus[index].update(keys)
        self.save()

    def add(self, kind, **keys):
        self.rows.append((kind, keys))
        self.save()

    def occupy(self, index, pid=1, mem=4096, **keys):
        self.gpus[index]["mem_used"] = mem
        self.add("proc", on=self.uuids[index], pid=pid, mem=mem, **keys)

    def use_driver(self, version):
        """For processes that start from now on."""
        folder = self.table.parent / f"driver-{version}"
        folder.mkdir()
        self.environ["LD_LIBRARY_PATH"] = str(build_library(folder, version))

    def use_wsl(self):
        (self.table.parent / "dev").mkdir(exist_ok=True)
        (self.table.parent / "dev/dxg").touch()
        for index in range(len(self.gpus)):
            self.set(index, minor="none")

    def hang(self, index, call="GetUtilizationRates"):
        self.set(index, fail=f"{call}:-1")

    def split(self, index, count):
        """Turns MIG on, and returns the UUIDs of the new slices."""
        slices = [f"MIG-{uuid.uuid4()}" for _ in range(count)]
        self.set(index, mig=1)
        for number, name in enumerate(slices):
            keys = {"name": f"{IDLE_A100['name']} MIG 1g.10gb", "mem_total": 9984, "gi": number, "ci": 0}
            self.add("mig", parent=self.uuids[index], uuid=name, **keys)
        return slices

    def vacate(self, index):
        self.rows = [(kind, keys) for kind, keys in self.rows if keys.get("on") != self.uuids[index]]
        self.set(index, mem_used=0, util=0)

    def save(self):
        rows = [("system", self.system), *(("gpu", gpu) for gpu in self.gpus), *self.rows]
        lines = [
            " ".join([kind, *(f'{key}="{value}"' for key, value in keys.items() if value is not None)])
            for kind, keys in rows
        ]
        draft = self.table.with_suffix(".new")
        draft.write_bytes(os.fsencode("\n".join(lines) + "\n"))
        draft.chmod(0o666)
        draft.replace(self.table)
