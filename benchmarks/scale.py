"""What ten times the jobs, the dependants or the distinct requests cost.

python benchmarks/scale.py
"""

import os
import sys
import tempfile
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.local_queue import GPUCE, hand_over_seconds, run, seconds
from gpuce import Client
from tests.support.standin import Standin, build_library

# These wait for a busy card of their own model, while other jobs use the rest.
WAITING = {"gpu_model": "h100"}


def restart():
    run(GPUCE, "daemon", "stop")
    return seconds(run, GPUCE, "show", "1")


def a_sweep(folder, count):
    sweep = "--gpu-model", "h100", "--param", f"n=1..{count}", "--", "true", "{n}"
    yield "submitting it", seconds(run, GPUCE, "submit", *sweep)
    yield "a hand-over beside it", hand_over_seconds(folder / "stamps")
    yield "ls", median(seconds(run, GPUCE, "ls") for _ in range(9))
    yield "a restart", median(restart() for _ in range(5))
    yield "a job --after it", seconds(run, GPUCE, "submit", "--after", "sweep:1", "--", "true")
    yield "cancelling it", seconds(run, GPUCE, "cancel", "--all")
    yield "purging it", seconds(run, GPUCE, "purge", "--all")


def dependants(folder, count):
    """Half wait for one job, and the other half form a chain."""
    client = Client()
    first = last = client.submit(["true"], **WAITING)
    for _ in range(count // 2):
        client.submit(["true"], after=first)
        last = client.submit(["true"], after=last)
    yield "cancelling the first", seconds(lambda: (client.cancel(first), client.wait(last)))


def distinct_requests(folder, count):
    """They differ only in their time limits."""
    client = Client()
    run(GPUCE, "drain", "local")
    for number in range(count):
        client.submit(["true"], time=f"{1000 + number}s")
    yield "a restart", median(restart() for _ in range(3))
    run(GPUCE, "undrain", "local")
    yield "running them all", seconds(run, GPUCE, "wait", "--all")


def main():
    with tempfile.TemporaryDirectory(prefix="gpuce-benchmark-", dir="/var/tmp") as name:
        standin = Standin(build_library(Path(name)), Path(name))
        standin.set(7, name="NVIDIA H100")
        standin.occupy(7)
        os.environ.update(standin.environ, GPUCE_CONFIG=os.devnull)
        for case, count in (a_sweep, 10_000), (dependants, 2000), (distinct_requests, 2000):
            figures = []
            for size in count, 10 * count:
                folder = Path(tempfile.mkdtemp(dir=name))
                os.environ["GPUCE_HOME"] = str(folder / "state")
                try:
                    run(GPUCE, "gpus")
                    figures.append(dict(case(folder, size)))
                finally:
                    run(GPUCE, "daemon", "stop")
            print(f"{case.__name__.replace('_', ' '):30}{count:13,}{10 * count:13,}")
            for what, took in figures[0].items():
                more = figures[1][what]
                print(
                    f"  {what:28}{took * 1000:10.1f} ms{more * 1000:10.1f} ms{more / took:7.1f} times",
                    flush=True,
                )


if __name__ == "__main__":
    main()
