"""Containers, isolation and compute modes on a node of the real Slurm, where there is no daemon."""

import re

import pytest

from gpuce.testing.driver import eventually
from tests.support import lab as labs
from tests.support.containers import OPENABLE, Box
from tests.support.crashes import keepers

pytestmark = pytest.mark.lab

A100S = "--on", "slurm", "--gpu-model", "a100", "--gpus", 2


@pytest.fixture(scope="module")
def lab():
    with labs.running("slurm") as started:
        started.admin("bash", labs.SCRIPTS / "containers.sh", started.folder, "rootless")
        yield started


@pytest.fixture
def make_box(lab, make_driver, standin):
    standin.system["setters"] = "anyone"
    standin.resize(4)

    def make(runtime, environ=standin.environ):
        box = Box(lab, make_driver, runtime, environ)
        box.configure('[targets.slurm]\npoll_interval = "1s"')
        return box

    return make


@pytest.mark.parametrize("runtime", ["podman", "apptainer"])
def test_a_container_has_exactly_the_cards_that_slurm_gave(make_box, runtime):
    box = make_box(runtime)
    job = box.submit(*A100S, "--env", "MINE=x", script=f"{OPENABLE}; echo $CUDA_VISIBLE_DEVICES $MINE")
    assert box.gpuce.output(job).split() == ["/dev/nvidia2", "/dev/nvidia3", "0,1", "x"]


def test_an_isolated_job_has_too(make_box):
    gpuce = make_box("podman").gpuce
    job = gpuce.submit(*A100S, "--isolate", "--", "sh", "-c", f"{OPENABLE}; true")
    assert gpuce.output(job).split() == ["/dev/nvidia2", "/dev/nvidia3"]


def test_with_no_driver_a_mode_is_a_warning_and_a_container_does_not_start(make_box):
    box = make_box("podman", {})
    mode = box.gpuce.submit(*A100S, "--gpu-mode", "exclusive_process", "--", "true")
    container = box.submit(*A100S, script="true")
    shown = box.gpuce.finish(mode)
    assert shown["state"] == "succeeded" and "exclusive_process was not set" in " ".join(shown["warnings"])
    shown = box.gpuce.finish(container)
    assert shown["reason_code"] == "not_started" and "shows no driver" in shown["reason"]


@pytest.mark.parametrize("ending", ["scancel", "a killed shepherd"])
def test_the_mode_and_the_container_are_undone(make_box, standin, ending):
    def modes():
        return re.findall(r"set uuid=\S+ mode=(\d)", standin.table.read_text())

    box = make_box("podman")
    job = box.start(*A100S, "--gpu-mode", "exclusive_process", "--grace", "1s")
    assert modes() == ["3", "3"]
    if ending == "scancel":
        box.gpuce.execute("scancel", eventually(lambda: box.gpuce.show(job)["native_id"]))
    else:
        keepers(box.gpuce)[0].kill()
    eventually(lambda: modes() == ["3", "3", "0", "0"] and box.is_clear())


def test_each_node_has_a_container_and_any_may_give_the_result(make_box):
    box = make_box("podman", {})
    script = """echo "$NODE_RANK of $PET_NNODES"; [ $NODE_RANK = 0 ] || echo '{"loss": 1}' >$GPUCE_RESULT"""
    job = box.submit("--on", "slurm", "--gpus", 0, "--nodes", 2, "--each-node", script=script)
    assert sorted(box.gpuce.output(job).splitlines()) == ["0 of 2", "[n2] 1 of 2"]
    assert box.gpuce.show(job)["result"] == {"loss": 1} and box.is_clear()
