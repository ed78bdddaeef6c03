import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import lab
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


@pytest.fixture(scope="module")
def slurm():
    with lab.running("slurm") as running:
        yield running


def devices_used(gpuce, job):
    return re.findall(r"^device (\d) .* values are correct$", gpuce.output(job), re.MULTILINE)


@pytest.mark.slow
def test_a_job_computes_on_as_many_pocl_devices_as_it_asked_for(make_user):
    gpuce = make_user(pocl(3))
    assert "no GPU" in gpuce.refusal("submit", "job.toml")
    gpuce.configure(OPENCL_CPUS)
    assert [device["vendor"] for device in gpuce.json("gpus")] == ["opencl"] * 3
    assert devices_used(gpuce, gpuce.submit("job.toml")) == ["0"]
    assert devices_used(gpuce, gpuce.submit("--gpus", 2, "job.toml")) == ["0", "1"]
    without = gpuce("run", "--gpus", 0, "--", "python3", "saxpy.py", status=1)
    assert "no OpenCL device is visible" in without.stderr


@pytest.mark.slow
@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_the_same_job_file_is_given_other_vendors_cards(make_user, standin, folder, vendor):
    """Neither stand-in nor recording can run a kernel, so PoCL does, without being one of gpuce's devices."""
    machine = standin if vendor == "nvidia" else Sysfs(folder, "kfd-mi210x8")
    gpuce = make_user({**pocl(1), **machine.environ})
    job = gpuce.submit("job.toml")
    assert devices_used(gpuce, job) == ["0"]
    (given,) = gpuce.show(job)["gpus"]
    assert given["uuid"] in [device["uuid"] for device in gpuce.json("gpus") if device["vendor"] == vendor]


@pytest.mark.lab
def test_the_same_job_file_runs_on_slurm(slurm, make_user):
    gpuce = make_user(pocl(4), slurm.user)
    gpuce.configure(f'{OPENCL_CPUS}[targets.slurm]\npoll_interval = "1s"\npython = "{sys.executable}"\n')
    job = gpuce.submit("--on", "slurm", "job.toml")
    assert devices_used(gpuce, job) == ["0"]
    shown = gpuce.show(job)
    assert shown["warnings"] == [] and shown["gpus"][0]["uuid"].startswith("OPENCL-")


@pytest.mark.lab
def test_slurms_copies_of_its_list_filter_an_amd_job_once(slurm, make_user, folder):
    gpuce = make_user(Sysfs(folder, "kfd-mi210x8").environ, slurm.user)
    gpuce.configure('[targets.slurm]\npoll_interval = "1s"\n')
    # Slurm has these as its cards 2 and 3.
    script = 'echo "$SLURM_JOB_GPUS $ROCR_VISIBLE_DEVICES $HIP_VISIBLE_DEVICES$CUDA_VISIBLE_DEVICES$GPU_DEVICE_ORDINAL"'
    job = gpuce.submit("--on", "slurm", "--gpus", 2, "--gpu-model", "a100", "--", "sh", "-c", script)
    assert gpuce.output(job) == f"2,3 GPU-{10645161697164847644:016x},GPU-{4847253685048710349:016x} 0,1\n"
