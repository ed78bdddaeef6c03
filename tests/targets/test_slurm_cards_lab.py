"""What `gpus` and `top` show of the real Slurm."""

import pytest

from tests.support import lab
from tests.support.keyboard import at_keyboard
from tests.support.terminal import lines_on_terminal

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def slurm():
    with lab.running("slurm") as running:
        yield running


def test_partitions_and_ones_own_jobs_are_shown(make_driver, slurm):
    gpuce = make_driver(prefix=slurm.user)
    gpuce.configure('[targets.slurm]\npoll_interval = "1s"\n')
    job = gpuce.submit("--on", "slurm", "--", "sh", "-c", "echo hello; sleep 600")
    gpuce.reach(job, "running")
    piped = gpuce("gpus", "--on", "slurm")
    assert "QUEUES" not in piped.stdout and "gpu (1 allocated, 7 free)" in piped.stderr
    header, first, *_ = lines_on_terminal(gpuce, "gpus", "--on", "slurm")
    assert first[header.index("QUEUES") :].split()[0] == "gpu"

    with at_keyboard(gpuce, *gpuce.program, "top", "--on", "slurm") as keyboard:
        keyboard.expect("1 allocated, 7 free")
        keyboard.expect("hello")
        keyboard.type("c")
        keyboard.expect(f"Cancel job {job}")
        keyboard.type("y")
        gpuce.reach(job, "cancelled")
