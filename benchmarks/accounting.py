"""What metering costs, and how fast usage is reported.

    python benchmarks/accounting.py [meter] [sweep] [report] [corrections] [--jobs N] [--seconds N]

The cards are the tests' stand-in behind the real NVML binding, so a real driver's own time is not included.
"""

import argparse
import compileall
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

import gpuce
from gpuce.home import Home
from gpuce.model.usage import HeldDevices, RunUsage
from gpuce.store.accounts.imported import add_records
from gpuce.testing.driver import Driver, eventually

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.standin import Standin, build_library

YEAR = 1735689600, 365 * 86400
MODELS = "NVIDIA A100-SXM4-40GB", "NVIDIA H100 80GB HBM3", "NVIDIA L40S", "Tesla V100-PCIE-32GB"
VOS = "atlas", "cms", "biomed", "virgo", None


def driver(folder, name, environ=None):
    (folder / name).mkdir()
    return Driver(folder / name, environ)


def cpu_seconds(processes):
    """To the nanosecond, and with the threads that have ended."""
    return sum(time.clock_gettime((~process.pid << 3) | 2) for process in processes)


def meter(folder, options):
    """The shepherd and its reader, as a part of one core, once the job is under way."""
    user = driver(folder, "meter", Standin(build_library(folder), folder).environ)
    try:
        watched = {}
        for gpus in 1, 7:
            user.submit("--gpus", gpus, "--", "sh", "-c", f"echo $PPID >shepherd{gpus}; exec sleep 1d")
            path = user.folder / f"shepherd{gpus}"
            watched[gpus] = psutil.Process(
                int(eventually(lambda path=path: path.exists() and path.read_text()))
            )
        time.sleep(5)
        ours = {
            n: [one, *(c for c in one.children() if c.name() == "gpuce-reader")] for n, one in watched.items()
        }
        before = {gpus: cpu_seconds(processes) for gpus, processes in ours.items()}
        time.sleep(options.seconds)
        for gpus, processes in ours.items():
            share = (cpu_seconds(processes) - before[gpus]) / options.seconds
            print(f"metering {gpus} of 8 GPUs: {share:.2%} of a core")
    finally:
        user.close()


def sweep(folder, options):
    """Against a copy of gpuce whose table of steps lacks the meter. The two take turns."""
    cards = Standin(build_library(folder), folder).environ
    users = {}
    for name in "with", "without":
        copy = shutil.copytree(Path(gpuce.__file__).parent, folder / f"source-{name}/gpuce")
        if name == "without":
            with open(copy / "shepherd/steps.py", "a") as steps:
                steps.write('del STEPS["gpuce.shepherd.meter:Meter"]\n')
        compileall.compile_dir(copy, quiet=1)
        users[name] = driver(folder, name, {**cards, "PYTHONPATH": str(copy.parent)})
    times = {name: [] for name in users}
    try:
        for turn in range(13):
            for name, user in sorted(users.items(), reverse=turn % 2 == 1):
                started = time.perf_counter()
                jobs = user.sweep("--wait", "--param", "n=1..300", "--", "true", "{n}")
                times[name].append(time.perf_counter() - started)
                metered = user.show(jobs[0])["usage"]["devices"][0]["measured_seconds"] is not None
                assert metered == (name == "with")
    finally:
        for user in users.values():
            user.close()
    ratios = sorted(a / b for a, b in zip(times["with"][1:], times["without"][1:], strict=True))
    print(
        f"a sweep of trivial jobs takes {statistics.median(ratios):.2f} times as long with the meter "
        f"(from {ratios[0]:.2f} to {ratios[-1]:.2f})"
    )


def made_up(count):
    """A year of 200 users' jobs, in the order of their ends. Most last minutes, and a few a week."""
    chance = random.Random(1)
    for n in range(count):
        user, model, gpus = (
            int(chance.paretovariate(0.5)) % 200,
            chance.choice(MODELS),
            chance.choice([1, 1, 2, 4]),
        )
        ended, seconds = YEAR[0] + YEAR[1] * n / count, min(chance.lognormvariate(7, 2), 7 * 86400)
        measured = 0 if model == MODELS[-1] else gpus * seconds
        held = HeldDevices(
            model,
            gpus,
            "gpu",
            measured,
            measured * chance.random() ** (user % 3 + 0.2),
            measured * 250 or None,
        )
        run = "slurm", str(n), chance.choice(["north", "south"]), f"user{user}", ended - seconds, ended
        yield RunUsage(*run, vo=VOS[user % len(VOS)], holdings=(held,))


def report(folder, options):
    """The whole command, against one bare pass of SQLite over the same rows."""
    user = driver(folder, "report")
    add_records(Home(user.environ), made_up(options.jobs))
    scan = (
        "import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute('SELECT sum(cpus) FROM usage').fetchall()"
    )
    bare = fastest([sys.executable, "-c", scan, user.home / "accounting/imported.db"], user)
    assert user.json("usage")["total"]["jobs"] == options.jobs
    for words in "--by user", "--by month,vo", "--month 2025-06", "--html":
        seconds = fastest([*user.program, "usage", *words.split()], user)
        print(
            f"usage {words} over {options.jobs:,} jobs: {seconds:.2f} s, {seconds / bare:.1f} times a bare scan"
        )


def corrections(folder, options):
    """The same commands over 60,000 runs, before and after half of them are corrected."""
    user = driver(folder, "corrections")
    add_records(Home(user.environ), made_up(60_000))
    apel = f"apel --site SITE --out {folder}/outgoing"
    user(*apel.split(), "--since", "2025-01")
    for corrected in 0, 30_000:
        if corrected:
            change = "--set", "vo=moved", "--reason", "a benchmark", "--all"
            done = user("usage", "correct", "--json", "--until", "2025-07-02T11:59:59Z", *change)
            assert json.loads(done.stdout)["changed"] == corrected
            user(*apel.split())
        for words in "usage", "usage --month 2025-12", apel:
            seconds = fastest([*user.program, *words.split()], user)
            print(f"{words.partition(' --site')[0]} with {corrected:,} corrections: {seconds:.2f} s")


def fastest(command, user):
    times = []
    for _ in range(2):
        started = time.perf_counter()
        user.execute(*command)
        times.append(time.perf_counter() - started)
    return min(times)


def main():
    parts = {part.__name__: part for part in (meter, sweep, report, corrections)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument(
        "--jobs", type=int, default=200_000, help="in the report; the target is for a million"
    )
    parser.add_argument("--seconds", type=float, default=8, help="for which the meter is watched")
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory(prefix="gpuce-benchmark-") as folder:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
