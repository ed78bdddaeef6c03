import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.accelerators import OPENCL_CPUS, Sysfs, pocl

EXAMPLE = Path(__file__).parents[2] / "examples/opencl"


@pytest.fixture
def make_user(make_driver):
    """Makes a driver in a copy of the example, with PoCL to compute on."""

    def make(environ, prefix=()):
        gpuce = make_driver(
            {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", **environ}, prefix
        )
        gpuce.environ["XDG_CACHE_HOME"] = str(gpuce.folder)
        for file in EXAMPLE.iterdir():
            shutil.copy(file, gpuce.folder)
        return gpuce

    return make


def devices_used(gpuce, job):
    return re.findall(r"^device (\d) .* values are correct$", gpuce.output(job), re.MULTILINE)


def test_a_job_computes_on_as_many_pocl_devices_as_it_asked_for(make_user):
    gpuce = make_user(pocl(3))
    assert "no GPU" in gpuce.refusal("submit", "job.toml")
    gpuce.configure(OPENCL_CPUS)
    assert [device["vendor"] for device in gpuce.json("gpus")] == ["opencl"] * 3
    assert devices_used(gpuce, gpuce.submit("job.toml")) == ["0"]
    assert devices_used(gpuce, gpuce.submit("--gpus", 2, "job.toml")) == ["0", "1"]
    without = gpuce("run", "--gpus", 0, "--", "python3", "saxpy.py", status=1)
    assert "no OpenCL device is visible" in without.stderr


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_the_same_job_file_is_given_other_vendors_cards(make_user, standin, folder, vendor):
    """Neither stand-in nor recording can run a kernel, so PoCL does, without being one of gpuce's devices."""
    machine = standin if vendor == "nvidia" else Sysfs(folder, "kfd-mi210x8")
    gpuce = make_user({**pocl(1), **machine.environ})
    job = gpuce.submit("job.toml")
    assert devices_used(gpuce, job) == ["0"]
    (given,) = gpuce.show(job)["gpus"]
    assert given["uuid"] in [device["uuid"] for device in gpuce.json("gpus") if device["vendor"] == vendor]
