"""The part of a core that `gpuce top` takes with 100,000 jobs, and what it adds to the daemon's.

python benchmarks/top.py [--jobs N] [--seconds S]
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpuce import Client
from gpuce.testing.driver import Driver
from tests.support.keyboard import at_keyboard
from tests.support.standin import Standin, build_library

TRAINING = 'i=0; while :; do i=$((i+1)); echo "step $i loss 0.$RANDOM"; sleep 0.2; done'
SINGLE_JOBS = 200


def cpu_seconds(process, helpers=()):
    return sum(sum(one.cpu_times()[:2]) for one in (process, *helpers) if one.is_running())


def share(seconds, gpuce, keyboard=None):
    """Of a core, in per cent: top's, and the daemon's with the processes that read its cards."""
    daemon = psutil.Process(gpuce.daemon_pid())
    readers = [one for one in daemon.children() if "reader" in " ".join([one.name(), *one.cmdline()])]

    def used():
        top = cpu_seconds(psutil.Process(keyboard.process.pid)) if keyboard else 0
        return top, cpu_seconds(daemon, readers), time.monotonic()

    before = used()
    while time.monotonic() < before[2] + seconds:
        time.sleep(0.5)
        if keyboard:
            keyboard.shown()
    top, ours, took = (after - earlier for after, earlier in zip(used(), before, strict=True))
    return 100 * top / took, 100 * ours / took


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=30)
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gpuce-benchmark-", dir="/var/tmp") as name:
        folder = Path(name)
        standin = Standin(build_library(folder), folder)
        gpuce = Driver(folder, standin.environ)
        os.environ.update(gpuce.environ)
        try:
            gpuce.submit("--name", "training", "--", "bash", "-c", TRAINING)
            # With seven cards, a job ends about every second, so the queue is never at rest.
            jobs = f"n=1..{parsed.jobs - SINGLE_JOBS - 1}"
            gpuce("submit", "--name", "tuning", "--param", jobs, "--", "sh", "-c", "sleep $((5 + {n} % 5))")
            client = Client()
            for _ in range(SINGLE_JOBS):
                client.submit(["true"], priority=-1)
            time.sleep(5)
            _, alone = share(parsed.seconds, gpuce)
            print(f"{parsed.jobs:,} jobs on 8 cards; without top, the daemon takes {alone:.2f}% of a core")
            print(f"{'':42}{'top':>8}{'daemon':>8}{'both':>8}")
            cases = [
                ("80 by 24, following a log", (80, 24), ""),
                ("160 by 50, and the sweep open", (160, 50), "j\rk"),
            ]
            for what, size, keys in cases:
                with at_keyboard(gpuce, *gpuce.program, "top", size=size) as keyboard:
                    keyboard.expect("loss")
                    keyboard.type(keys)
                    keyboard.expect("more waiting" if keys else "allocated")
                    share(2, gpuce, keyboard)
                    top, daemon = share(parsed.seconds, gpuce, keyboard)
                print(f"{what:42}{top:7.2f}%{daemon - alone:+7.2f}%{top + daemon - alone:7.2f}%", flush=True)
        finally:
            gpuce.close()


if __name__ == "__main__":
    main()
