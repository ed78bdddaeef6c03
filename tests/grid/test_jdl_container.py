"""A JDL job in the real Podman."""

import pytest

from tests.support import lab
from tests.support.containers import OPENABLE, SETTINGS

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def containers():
    with lab.running("containers") as started:
        yield started


def test_a_job_takes_its_sandbox_into_its_container(containers, make_driver, standin):
    gpuce = make_driver(standin.environ, containers.user)
    gpuce.configure(SETTINGS)
    gpuce.write("run.sh", f'#!/bin/sh\n{OPENABLE}\necho "$A" "$1"; cat - /in/mounted >made')
    gpuce.write("in", "input ")
    gpuce.write("mounted", "mounted")
    jdl = f"""ContainerImage = "localhost/box"; ContainerRuntime = "podman"; GPUVendor = "nvidia";
        ContainerMounts = "{gpuce.folder}:/in:ro"; Executable = "run.sh"; Arguments = "$GPUCE_GPU_COUNT";
        Environment = "A=$USER"; StdInput = "in"; InputSandbox = {{"run.sh", "in"}};
        Epilogue = "/bin/cp"; EpilogueArguments = "made late"; OutputSandbox = "late" """
    job = gpuce.submit(gpuce.write("job.jdl", jdl))
    assert gpuce.output(job) == "/dev/nvidia0\nalice 1\n"
    assert (gpuce.folder / gpuce.json("output", job)[0]).read_text() == "input mounted"
