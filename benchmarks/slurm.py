"""gpuce beside plain sbatch, on the lab's Slurm. As root: GPUCE_TEST_LAB=1 python -m benchmarks.slurm"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = 100
ROUNDS = 3


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def plain_array():
    began = time.monotonic()
    run("sbatch", f"--array=1-{JOBS}", "--gres=gpu:1", "--output=plain.%a", "--wrap=true")
    while run("squeue", "--noheader"):
        time.sleep(0.1)
    return time.monotonic() - began


def sweep(gpuce):
    began = time.monotonic()
    run(*gpuce, "submit", "--on", "slurm", "--wait", "--param", f"n=1..{JOBS}", "--", "true", "{n}")
    return time.monotonic() - began


def end_to_known(gpuce):
    job = run(*gpuce, "submit", "--on", "slurm", "--wait", "--", "sh", "-c", "sleep 6; date +%s.%N").strip()
    return time.time() - float(run(*gpuce, "logs", job))


def measure():
    gpuce = [sys.executable, "-m", "gpuce"]
    run(*gpuce, "run", "--on", "slurm", "--", "true")
    pairs = [(plain_array(), sweep(gpuce)) for _ in range(ROUNDS)]
    plain, ours = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"{JOBS} trivial jobs: plain array {plain:.1f} s, gpuce {ours:.1f} s, {ours / plain:.2f} times")
    print(f"a job's end shows after {max(end_to_known(gpuce) for _ in range(ROUNDS)):.1f} s at most")
    run(*gpuce, "daemon", "stop")


def main():
    from tests.support import lab

    with lab.running("slurm") as slurm, tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        inside = [
            "env",
            "-C",
            folder,
            f"GPUCE_HOME={folder}/state",
            sys.executable,
            Path(__file__).resolve(),
            "inside",
        ]
        subprocess.run([*slurm.user, *inside], check=True)


if __name__ == "__main__":
    measure() if sys.argv[1:] == ["inside"] else main()
