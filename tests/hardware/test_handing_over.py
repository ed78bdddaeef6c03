"""A card is whole again for the next job, however the last one ended."""

import os
import time
from contextlib import suppress
from datetime import datetime
from glob import glob
from itertools import pairwise

import pytest

from gpuce.testing.driver import eventually
from tests.conftest import processes_of


def most_of(bench):
    """So much memory that two programs cannot hold it at once."""
    return bench.witness()["free"] * 3 // 4


def gap(before, after):
    ended, started = map(datetime.fromisoformat, (before["ended_at"], after["started_at"]))
    return (started - ended).total_seconds()


@pytest.mark.slow
def test_a_job_that_is_cancelled_in_mid_kernel_leaves_the_card_to_the_next(bench, note):
    gpuce, size = bench.gpuce, most_of(bench)
    running = bench.start("burn", size)
    for _ in range(3):
        waiting = bench.submit("burn", size)
        gpuce("cancel", running.job)
        cancelled = gpuce.reach(running.job, "cancelled")
        bench.wait_for(waiting)
        assert running.report["pid"] not in bench.witness()["pids"]
        note("from a cancelled job's end to the next start", f"{gap(cancelled, gpuce.show(waiting.job))} s")
        running = waiting
    gpuce("cancel", running.job)
    gpuce.reach(running.job, "cancelled")
    began = time.monotonic()
    for _ in range(5):
        seen = bench.witness()
        note(
            f"{time.monotonic() - began:.1f} s after the last",
            {key: seen[key] for key in ("load", "free", "pids")},
        )
    bench.wait_until("free")


@pytest.mark.slow
def test_large_jobs_follow_one_another(bench, note):
    gpuce, size = bench.gpuce, most_of(bench)
    jobs = [bench.submit("burn", size, seconds=1).job for _ in range(4)]
    for job in jobs:
        gpuce.output(job)
    gaps = [gap(*pair) for pair in pairwise(map(gpuce.show, jobs))]
    note("seconds between large jobs", gaps)
    assert min(gaps) >= 0


@pytest.mark.slow
def test_a_job_is_not_charged_for_the_one_before(bench):
    gpuce, size = bench.gpuce, most_of(bench)
    burner = bench.start("burn", size)
    sleeper = gpuce.submit("--", "sleep", 600)
    bench.measure(burner.job, 1)
    bench.finish(burner)
    bench.measure(sleeper, 2)
    gpuce("cancel", sleeper)
    (used,) = gpuce.reach(sleeper, "cancelled")["usage"]["devices"]
    assert used["peak_memory_bytes"] < size / 2 and used["peak_utilization"] < 0.5, used


@pytest.mark.real_card
def test_gpuce_lets_go_of_a_card_that_nothing_needs(bench):
    """`nvidia-smi --gpu-reset` fails while any process has the card open."""
    bench.finish(bench.start("hold"))
    (node,) = set(bench.grant()[1].nodes) - {"/dev/nvidiactl", "/dev/nvidia-uvm"}
    bench.gpuce("drain", bench.row()["index"])

    def held():
        descriptors = (glob(f"/proc/{process.pid}/fd/*") for process in processes_of({str(bench.gpuce.home)}))
        with suppress(FileNotFoundError):  # One was closed just now.
            return any(os.readlink(path) == node for paths in descriptors for path in paths)
        return True

    eventually(lambda: not held(), "gpuce's processes to close the card")
