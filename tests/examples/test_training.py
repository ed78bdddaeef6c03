"""The example trainer, with the real PyTorch on the CPU, on a stand-in desktop."""

import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

from gpuce.shepherd import files
from gpuce.testing.driver import eventually
from tests.support import lab, needs
from tests.support.accelerators import Sysfs

EXAMPLE = Path(__file__).parents[2] / "examples/training/train.py"
# torchrun listens on every interface, so it gets a network of its own.
OWN_NETWORK = "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
COMMANDS = {
    "bash": ("bash", "wrapper.sh"),
    "torchrun": (*OWN_NETWORK, "torchrun", "--nproc-per-node", 2, "train.py", "@arguments"),
}
WRAPPER = """\
set -o pipefail
trap 'rm -f scratch' EXIT
python train.py @arguments | tee -a train.log
echo the wrapper went on
"""


@pytest.fixture
def desktop(make_driver, standin, folder):
    """A browser draws on its RTX 4090, and a small Arc drives a second screen."""
    needs.root()
    needs.programs("unshare", "ip")
    standin.resize(1)
    standin.set(0, name="NVIDIA GeForce RTX 4090", mem_total=24564, util=3, ecc=None, mig=None)
    standin.occupy(0, mem=155, type="CG")
    sysfs = Sysfs(folder)
    sysfs.add_card(
        1, "0x8086", "i915", "0000:03:00.0", {"device/device": "0x56a6", "lmem_total_bytes": 4 << 30}
    )
    path = f"{lab.pytorch()}:/usr/bin:/usr/sbin"
    gpuce = make_driver({**standin.environ, **sysfs.environ, "PATH": path, "GLOO_SOCKET_IFNAME": "lo"})
    assert {card["vendor"] for card in gpuce.json("gpus")} == {"nvidia", "intel"}
    shutil.copy(EXAMPLE, gpuce.folder)
    gpuce.write("wrapper.sh", WRAPPER)
    gpuce.write("arguments", f"--steps={10**9}")
    return gpuce


def steps(gpuce, job, pattern):
    return [int(step) for step in re.findall(pattern, gpuce("logs", job).stdout)]


def finish_from(gpuce, job, saved):
    """Retries the job with five more steps to do."""
    gpuce.write("arguments", f"--steps={saved + 5}")
    gpuce("retry", job)
    log = gpuce.output(job)
    assert f"starting at step {saved} on cpu, CUDA_VISIBLE_DEVICES=0\n" in log
    assert f"finished at step {saved + 5}\n" in log
    assert [card["model"] for card in gpuce.show(job)["gpus"]] == ["NVIDIA GeForce RTX 4090"]
    assert gpuce.show(job)["result"]["step"] == saved + 5
    gpuce.write("arguments", f"--steps={10**9}")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("launcher", COMMANDS)
def test_it_saves_on_a_cancel_the_warning_and_the_time_limit_and_goes_on_when_retried(desktop, launcher):
    def submit(*options):
        return desktop.submit("--grace", "10m", *options, "--", *COMMANDS[launcher])

    def stopped(job, reason):
        """The step that it saved last."""
        shown, logs = desktop.finish(job), desktop("logs", job)
        assert (shown["reason_code"], shown["warnings"]) == (reason, []), logs.stderr
        assert "went on" not in logs.stdout and "DataLoader worker" not in logs.stderr
        (saved,) = steps(desktop, job, r"saved step (\d+) on SIGTERM")
        assert shown["result"]["step"] == saved
        return saved

    began, job = time.monotonic(), submit()
    eventually(lambda: steps(desktop, job, r"starting at step (\d+)"), "PyTorch to start", timeout=240)
    start_up = time.monotonic() - began
    desktop("cancel", job)
    cancelled = stopped(job, "cancelled")
    finish_from(desktop, job, cancelled)

    # The limit leaves this machine ample time to start PyTorch before the warning.
    job = submit("--time", f"{int(3 * start_up) + 10}s", "--signal", "USR1@5s")
    timed_out = stopped(job, "timeout")
    (warned,) = steps(desktop, job, r"saved step (\d+) on SIGUSR1")
    assert cancelled > 0 and 0 < warned < timed_out
    finish_from(desktop, job, timed_out)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_is_resumed_until_it_has_finished_and_leaves_its_loss(desktop):
    options = "--time", "1h", "--signal", "USR1@1m", "--grace", "10m", "--resume-on", "timeout"
    # After some thousand steps Adam's loss comes back in bursts, which grow with the learning rate.
    job = desktop.submit(*options, "--", "python", "train.py", "--workers=0", "--lr=0.03", "@arguments")
    eventually(
        lambda: "this attempt has until" in desktop("logs", job).stdout, "PyTorch to start", timeout=240
    )
    (mark,) = desktop.home.rglob("*.taken")
    shepherd = files.taker(str(mark.with_suffix(""))).pid
    # As a scheduler warns and then ends a job.
    os.kill(shepherd, signal.SIGUSR1)
    eventually(lambda: steps(desktop, job, r"saved step (\d+) on SIGUSR1"), "a checkpoint")
    desktop.write("arguments", "--steps=300")
    os.kill(shepherd, signal.SIGTERM)
    shown = desktop.finish(job)
    assert (shown["state"], shown["attempts"]) == ("succeeded", 2), shown
    (saved,) = steps(desktop, job, r"saved step (\d+) on SIGTERM")
    assert steps(desktop, job, r"starting at step (\d+)") == [0, saved]
    assert shown["result"]["step"] == max(saved, 300) and shown["result"]["loss"] < 0.1
