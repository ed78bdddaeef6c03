"""What `--snapshot` costs: at submission, beside a plain submit and `cp -a`, and for each job of a sweep.

python benchmarks/snapshot.py [--files 2000] [--rounds 9] [--folder DIR]
"""

import argparse
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from gpuce.testing.driver import Driver

JOB = "--gpus", 0, "--", "true"
SWEEP = 50


def make_project(folder, files):
    """Twenty files to a folder, of 4.5 kB on average, last edited an hour ago."""
    chance, edited = random.Random(1), time.time() - 3600
    for number in range(files):
        path = folder / f"package{number // 20}" / f"module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(chance.randbytes(chance.randrange(4500)).hex())
        os.utime(path, (edited, edited))
    git = "git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.org", "-C", folder
    for words in ["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]:
        subprocess.run([*git, *words], check=True)


def timed(action, *arguments):
    started = time.monotonic()
    action(*arguments)
    return time.monotonic() - started


def copies_in(folder):
    return sum("module0.py" in names for _, _, names in os.walk(folder))


def measure(gpuce, scratch, rounds):
    gpuce("drain", "local")
    gpuce("submit", "--snapshot", *JOB)
    times = []
    # In turns, so that other load on the machine falls on all alike.
    for number in range(rounds):
        plain, frozen = timed(gpuce, "submit", *JOB), timed(gpuce, "submit", "--snapshot", *JOB)
        times.append((plain, frozen, timed(gpuce.execute, "cp", "-a", ".", scratch / f"copy{number}")))
        gpuce.execute("rm", "-rf", scratch / f"copy{number}")
    plain, frozen, copied = map(median, zip(*times, strict=True))
    print(f"submit             {plain:6.3f} s")
    print(f"submit --snapshot  {frozen:6.3f} s, {frozen / plain:.1f} times that")
    print(f"cp -a, with .git   {copied:6.3f} s, and not yet on the disk")
    print(
        f"the snapshot adds  {frozen - plain:6.3f} s, {(frozen - plain) / copied:.1f} times cp -a; the aim is 0.5 s"
    )

    gpuce("cancel", "--all")
    gpuce("purge", "--all")
    gpuce("undrain", "local")
    sweep = "--wait", "--max-running", 1, "--param", f"n=1..{SWEEP}", *JOB, "{n}"
    plain, with_copy = timed(gpuce, "submit", *sweep), timed(gpuce, "submit", "--snapshot", *sweep)
    each = (with_copy - plain - (frozen - median(one[0] for one in times))) / SWEEP
    print(f"a sweep of {SWEEP} has {copies_in(gpuce.home)} copy, and each job takes {each * 1e3:.0f} ms more")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--files", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", help="where the project and the state folder go")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=asked.folder) as name:
        scratch = Path(name)
        gpuce = Driver(scratch, {"GPUCE_PRETEND": "1"})
        gpuce.folder = scratch / "work/project"
        make_project(gpuce.folder, asked.files)
        print(f"{asked.files:,} files; medians of {asked.rounds}")
        try:
            measure(gpuce, scratch, asked.rounds)
        finally:
            gpuce.close()


if __name__ == "__main__":
    main()
