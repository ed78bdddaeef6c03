"""`attach` and `forward` for a job that is in a container, or isolated."""

import os
import signal

import psutil
import pytest

from gpuce.testing.driver import eventually
from tests.support import lab as labs
from tests.support.containers import BORROWED, OPENABLE, Box
from tests.support.jobs import alive, open_gate
from tests.support.keyboard import at_keyboard
from tests.support.visiting import address_of, answer_for, echoing, started, use_a_shell

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def lab():
    with labs.running("containers") as running:
        yield running


@pytest.mark.parametrize("runtime", ["podman", "docker", "apptainer"])
def test_a_server_in_a_container_is_reached(lab, make_driver, standin, runtime):
    box = Box(lab, make_driver, runtime, standin.environ)
    gpuce = box.gpuce
    job = gpuce.submit(*box.options, *BORROWED, "--gpus", 0, *echoing())
    with started(gpuce, "forward", job, "--json") as forward:
        assert answer_for(gpuce, address_of(forward)["port"]) == "1hello"
        gpuce("cancel", job)
        assert forward.wait() == 0


@pytest.mark.parametrize("runtime", ["podman", "docker", "apptainer"])
def test_a_command_runs_in_the_container_and_is_no_part_of_the_jobs_program(
    lab, make_driver, standin, runtime
):
    box = Box(lab, make_driver, runtime, standin.environ)
    gpuce = box.gpuce
    standin.resize(4)
    standin.occupy(0)
    script = "echo note >/tmp/note; until [ -e gate ]; do sleep 0.1; done"
    job = box.submit("--env", "SECRET=hunter2", "--grace", "1h", script=script)
    # This one comes before the container is there.
    look = (
        f"until [ -s /tmp/note ]; do sleep 0.1; done; {OPENABLE}; cat /tmp/note -; echo $SECRET $PWD; exit 3"
    )
    seen = gpuce("attach", "--wait", job, "--", "sh", "-c", look, input="piped\n", status=3).stdout
    assert seen.split() == ["/dev/nvidia1", "note", "piped", "hunter2", str(gpuce.folder)]
    # An engine tells a terminal its size a moment after the start.
    use_a_shell(gpuce, "attach", job, first="""until [ "$(stty size)" = '30 100' ]; do sleep 0.05; done; """)

    sleeping = "sleep", f"9{os.getpid()}"
    with started(gpuce, "attach", job, "--", *sleeping) as attached:
        process_of(sleeping)
        # The command that enters the lab is its parent.
        psutil.Process(attached.pid).children()[0].terminate()
        assert attached.wait() == 128 + signal.SIGTERM
    with at_keyboard(gpuce, *gpuce.program, "attach", job, "--", *sleeping):
        hung_up_on = process_of(sleeping)
    eventually(lambda: not alive(hung_up_on), "the hang-up")

    with started(gpuce, "attach", job, "sh", "-c", 'trap "" HUP TERM; exec "$@"', "-", *sleeping) as attached:
        stubborn = process_of(sleeping)
        open_gate(gpuce)
        ended = gpuce.finish(job)
        assert (ended["state"], ended["warnings"]) == ("succeeded", []) and not alive(stubborn)
        assert attached.wait() in (125, 128 + signal.SIGKILL)
    assert box.is_clear()


def process_of(words):
    def found():
        everything = psutil.process_iter(["name", "cmdline"])
        return [one for one in everything if (one.info["name"], *(one.info["cmdline"] or ())[1:]) == words]

    return eventually(found, "the visitor")[0]


@pytest.mark.parametrize("who", ["root", "user"])
def test_a_command_beside_an_isolated_job_can_open_only_its_cards(lab, make_driver, standin, who):
    gpuce = make_driver(standin.environ, getattr(lab, who))
    standin.resize(4)
    standin.occupy(0)
    job = gpuce.submit("--isolate", "--", "sleep", 900)
    look = f"{OPENABLE}; echo $CUDA_VISIBLE_DEVICES"
    assert gpuce("attach", "--wait", job, "--", "sh", "-c", look).stdout.split() == ["/dev/nvidia1", "0"]
