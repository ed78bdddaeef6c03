"""The local queue's speed and memory on eight stand-in GPUs, beside a bare Python start and spawn loop.

python benchmarks/local_queue.py
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.standin import Standin, build_library

GPUCE = str(Path(sys.executable).with_name("gpuce"))
CLOCK = ["date", "+%s.%N"]


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def seconds(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def report(what, figure, target):
    print(f"{what:47} {figure:44}{target}", flush=True)


def quick_commands(rounds):
    """With the target drained, so that no job competes with the command that is timed."""
    run(GPUCE, "drain", "local")
    commands = {
        "bare": [sys.executable, "-c", "pass"],
        "ls": [GPUCE, "ls"],
        "submit": [GPUCE, "submit", "--", "true"],
    }
    times = [[seconds(run, *command) for command in commands.values()] for _ in range(rounds)]
    bare, *others = map(median, zip(*times, strict=True))
    for name, took in zip(list(commands)[1:], others, strict=True):
        report(f"gpuce {name}", f"{took / bare:.1f} x a bare Python start ({bare * 1000:.0f} ms)", "4 x")
    run(GPUCE, "cancel", "--all")
    run(GPUCE, "undrain", "local")


def submission_to_start(rounds):
    delays = []
    for _ in range(rounds):
        began = time.time()
        job = run(GPUCE, "submit", "--", *CLOCK).strip()
        time.sleep(0.1)
        delays.append(float(run(GPUCE, "logs", "-f", job)) - began)
    report("typing submit to the program's start", f"{median(delays) * 1000:.0f} ms", "100 ms")


def build_stamp(folder):
    run("gcc", "-O1", "-o", folder / "stamp", Path(__file__).with_name("stamp.c"))
    return str(folder / "stamp")


def median_gap(lines):
    stamps = [[float(word) for word in line.split()] for line in lines]
    return median(start - end for (_, end), (start, _) in itertools.pairwise(stamps))


def hand_over_seconds(stamps, count=200):
    """From one job's last act to the next one's first, which includes a program's exit and start."""
    sweep = "--param", f"n=1..{count}", "--env", "N={n}", "--max-running", "1"
    run(GPUCE, "submit", "--wait", *sweep, "--stdout", str(stamps), "--", build_stamp(stamps.parent))
    return median_gap(stamps.read_text().splitlines())


def hand_over(folder):
    queued, program = hand_over_seconds(folder / "stamps"), build_stamp(folder)
    bare = median_gap([run(program) for _ in range(200)])
    report(
        "one job's end to the next one's start",
        f"{queued * 1000:.1f} ms (bare: {bare * 1000:.1f} ms)",
        "4 ms",
    )


def spawn_loop(count, width=8):
    running = []
    for _ in range(count):
        if len(running) == width:
            running.pop(0).wait()
        running.append(subprocess.Popen(["true"]))
    for process in running:
        process.wait()


def trivial_jobs(count, standin):
    bare = seconds(spawn_loop, count)
    sweep = "--param", f"n=1..{count}", "--", "true", "{n}"
    queued = seconds(run, GPUCE, "submit", "--wait", *sweep)
    report(f"{count:,} trivial jobs", f"{queued / bare:.1f} x a spawn loop, 8 wide ({bare:.2f} s)", "3 x")
    for index in range(8):
        standin.set(index, fail="GetUtilizationRates:-2")
    slowed = seconds(run, GPUCE, "submit", "--wait", *sweep)
    for index in range(8):
        standin.set(index, fail=None)
    report("the same, with 2 ms a reading", f"{slowed / queued:.2f} x as long", "1.25 x")


def at_rest(standin, period=10):
    run(GPUCE, "daemon", "stop")
    for index in range(8):
        standin.occupy(index)
    run(GPUCE, "submit", "--param", "n=1..500", "--", "true", "{n}")
    time.sleep(2)
    daemon = psutil.Process(int(run(GPUCE, "daemon", "status").split()[3]))
    family = [daemon, *daemon.children()]
    before = sum(sum(process.cpu_times()[:2]) for process in family)
    time.sleep(period)
    used = sum(sum(process.cpu_times()[:2]) for process in family) - before
    own, *helpers = (process.memory_info().rss / 1e6 for process in family)
    report(
        "an idle daemon's memory", f"{own:.0f} MB (its reader and shepherd: {sum(helpers):.0f} MB)", "60 MB"
    )
    report("their CPU, while 500 jobs wait on busy cards", f"{used / period:.1%} of a core", "1%")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    # The state folder goes where a real one would be, on a disk, since commits are part of the cost.
    with tempfile.TemporaryDirectory(prefix="gpuce-benchmark-", dir="/var/tmp") as name:
        folder = Path(name)
        standin = Standin(build_library(folder), folder)
        os.environ.update(standin.environ, GPUCE_HOME=str(folder / "state"), GPUCE_CONFIG=os.devnull)
        report("", "measured", "target: under")
        try:
            quick_commands(options.rounds)
            submission_to_start(options.rounds)
            hand_over(folder)
            trivial_jobs(options.jobs, standin)
            at_rest(standin)
        finally:
            run(GPUCE, "daemon", "stop")


if __name__ == "__main__":
    main()
