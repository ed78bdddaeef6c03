"""How the local queue's costs grow from 10,000 jobs to 100,000, waiting or finished.

python benchmarks/scale.py
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.local_queue import GPUCE, hand_over_seconds, run, seconds
from tests.support.standin import Standin, build_library


def restart():
    run(GPUCE, "daemon", "stop")
    return seconds(run, GPUCE, "show", "1")


def measure(folder, standin, count):
    """The large sweep waits for a busy card of its own model, while other jobs use the rest."""
    os.environ["GPUCE_HOME"] = str(folder / f"state{count}")
    run(GPUCE, "gpus")
    sweep = "--gpu-model", "h100", "--param", f"n=1..{count}", "--", "true", "{n}"
    print(f"submitting {count:,} took {seconds(run, GPUCE, 'submit', *sweep):.2f} s")
    figures = {}
    for state in "waiting", "finished":
        time.sleep(1)
        daemon = psutil.Process(json.loads(run(GPUCE, "daemon", "status", "--json"))["pid"])
        figures[state, "hand-over"] = hand_over_seconds(folder / f"stamps{count}{state}")
        figures[state, "ls"] = median(seconds(run, GPUCE, "ls") for _ in range(9))
        figures[state, "submit"] = median(
            seconds(run, GPUCE, "submit", *sweep[:2], "--", "true") for _ in range(9)
        )
        if state == "waiting":
            print(f"the daemon has {daemon.memory_info().rss / 1e6:.0f} MB")
        figures[state, "restart"] = median(restart() for _ in range(5))
        run(GPUCE, "cancel", "--all")
    run(GPUCE, "daemon", "stop")
    return figures


def main():
    with tempfile.TemporaryDirectory(prefix="gpuce-benchmark-", dir="/var/tmp") as name:
        folder = Path(name)
        standin = Standin(build_library(folder), folder)
        standin.set(7, name="NVIDIA H100")
        standin.occupy(7)
        os.environ.update(standin.environ, GPUCE_CONFIG=os.devnull)
        small, large = (measure(folder, standin, count) for count in (10_000, 100_000))
    for (state, what), took in small.items():
        more = large[state, what]
        print(f"{state:10}{what:11}{took * 1000:7.1f} ms {more * 1000:7.1f} ms {more / took:5.2f} times")


if __name__ == "__main__":
    main()
