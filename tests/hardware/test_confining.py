"""Under --isolate and in a container, a job has all that its card needs, and no other card."""

import json
import os
import re
import shutil
import sys

import pytest

from tests.support import needs

UNMASKED = "env", "-u", "CUDA_VISIBLE_DEVICES"


@pytest.fixture(params=["this user", "another user"])
def user(request):
    """Root and other users are isolated in different ways."""
    return needs.as_user(54321) if request.param == "another user" else ()


@pytest.mark.slow
def test_an_isolated_job_computes(cards, make_bench, user):
    bench = make_bench(user, cards.uuids[0])
    burner = bench.start("burn", 1 << 20, "--isolate")
    bench.finish(burner)
    assert burner.report["cards"] == [bench.uuid]


@pytest.mark.real_card
@pytest.mark.parametrize("gpus", [1, 0])
def test_to_an_isolated_job_the_other_cards_do_not_exist(make_bench, user, gpus):
    bench = make_bench(user)
    gpuce, own = bench.gpuce, [bench.uuid] * gpus
    options = "--isolate", "--gpus", gpus
    assert bench.look(*options, prefix=UNMASKED) == own
    # If NVML still counted a hidden card, then its card 0 might not be the job's.
    listed = gpuce("run", *options, "--", sys.executable, "witness.py", status=None)
    assert listed.stdout or (not gpus and "nvmlInit" in listed.stderr), listed.stderr
    assert list(json.loads(listed.stdout or "{}")) == own


@pytest.mark.slow
def test_a_container_would_get_every_library_that_cuda_loads(bench, note):
    burner = bench.start("burn")
    bench.finish(burner)
    note("CUDA's files", burner.report)
    assert burner.report["libraries"] and bench.not_in_a_container(burner.report["libraries"]) == []


@pytest.mark.real_card
def test_a_container_would_get_every_device_file_that_cuda_opens(bench):
    burner = bench.start("burn")
    bench.finish(burner)
    granted, opened = set(bench.grant()[1].nodes), set(burner.report["nodes"])
    assert granted <= opened
    # CUDA looks at the other cards too, if it may.
    assert [node for node in opened - granted if not re.fullmatch(r"/dev/nvidia\d+", node)] == []


@pytest.mark.real_card
def test_a_container_would_get_nvidia_smi(bench):
    needs.programs("nvidia-smi")
    assert bench.not_in_a_container([shutil.which("nvidia-smi")]) == []


@pytest.mark.real_card
def test_a_job_computes_in_a_container(bench):
    if not (image := os.environ.get("GPUCE_TEST_IMAGE")):
        pytest.skip("needs GPUCE_TEST_IMAGE, an image with python3 and glibc")
    words = "--image", image, "--", *UNMASKED, "python3", "load.py", "burn", 1 << 20, "inside", 1
    assert json.loads(bench.gpuce("run", *words).stdout.splitlines()[-1])["kernels"] > 0
    assert json.loads((bench.gpuce.folder / "inside.json").read_text())["cards"] == [bench.uuid]
