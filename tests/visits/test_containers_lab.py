"""`attach` and `forward` for a job that is in a container, or isolated."""

import pytest

from tests.support import lab as labs
from tests.support.containers import BORROWED, OPENABLE, Box
from tests.support.visiting import address_of, answer_for, echoing, started

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def lab():
    with labs.running("containers") as running:
        yield running


@pytest.mark.parametrize("runtime", ["podman", "docker", "apptainer"])
def test_a_server_in_a_container_is_reached_and_a_shell_is_refused(lab, make_driver, standin, runtime):
    box = Box(lab, make_driver, runtime, standin.environ)
    gpuce = box.gpuce
    job = gpuce.submit(*box.options, *BORROWED, "--gpus", 0, *echoing())
    with started(gpuce, "forward", job, "--json") as forward:
        assert answer_for(gpuce, address_of(forward)["port"]) == "1hello"
        assert "runs in a container" in gpuce.refusal("attach", job)
        gpuce("cancel", job)
        assert forward.wait() == 0


@pytest.mark.parametrize("who", ["root", "user"])
def test_a_command_beside_an_isolated_job_can_open_only_its_cards(lab, make_driver, standin, who):
    gpuce = make_driver(standin.environ, getattr(lab, who))
    standin.resize(4)
    standin.occupy(0)
    job = gpuce.submit("--isolate", "--", "sleep", 900)
    look = f"{OPENABLE}; echo $CUDA_VISIBLE_DEVICES"
    assert gpuce("attach", "--wait", job, "--", "sh", "-c", look).stdout.split() == ["/dev/nvidia1", "0"]
