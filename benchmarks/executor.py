"""The CPU time of a trivial call: gpuce.Executor beside submitit and a warm pool, in one run.

    pip install submitit numpy; python -m benchmarks.executor
    GPUCE_TEST_LAB=1 python -m benchmarks.executor slurm       # as root

Each caller starts cold, and runs eight calls at once on a card each. The CPU time is that of every process below
this one: the caller, the jobs, gpuce's daemon and shepherds, and Slurm's daemons. submitit's jobs import NumPy
wherever that is installed, so it is measured with and without.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from gpuce.system.tree import become_subreaper
from tests.support import lab
from tests.support.standin import Standin, build_library

# The start of the daemon and its shepherds weighs on a few calls. submitit has nothing to start.
FEW, MANY = 96, 1000
START = """
import sys
def square(x):
    return x * x
numbers, on = range(int(sys.argv[2])), sys.argv[1]
"""
END = "assert results == [x * x for x in numbers]"
MAP = """
import gpuce
with gpuce.Executor(on=on, {}) as pool:
    results = list(pool.map(square, numbers))
"""
SUBMIT = """
import gpuce
with gpuce.Executor(on=on) as pool:
    results = [future.result() for future in [pool.submit(square, x) for x in numbers]]
"""
# On one machine it has no queue, and would start them all at once.
SUBMITIT = """
import submitit
pool = submitit.AutoExecutor("logs", cluster=on)
pool.update_parameters(timeout_min=5, **({"slurm_gres": "gpu:1"} if on == "slurm" else {}))
size = len(numbers) if on == "slurm" else 8
results = [job.result() for at in numbers[::size] for job in pool.map_array(square, numbers[at : at + size])]
"""
POOL = """
from concurrent.futures import ProcessPoolExecutor
with ProcessPoolExecutor(8) as pool:
    results = list(pool.map(square, numbers))
"""
# Ten thousand jobs wait, while others come and go.
FOLLOWING = """
import concurrent.futures, time, gpuce
client = gpuce.Client()
blocker = client.submit(["sleep", 900])
futures = gpuce.Executor(after=blocker).sweep(abs, range(10_000))
for name, work in ("quiet", lambda: time.sleep(1)), ("busy", lambda: client.submit(["true"]) and time.sleep(0.2)):
    began, cpu, own = time.monotonic(), time.process_time(), time.thread_time()
    while time.monotonic() < began + 5:
        work()
    share = (time.process_time() - cpu - (time.thread_time() - own)) / (time.monotonic() - began)
    print(f"the thread that follows 10,000 futures in a {name} queue takes {share:.1%} of a core")
client.cancel(blocker)
assert all(future.cancelled() for future in concurrent.futures.wait(futures).done)
"""


def cpu_seconds():
    """Of all the processes below this one, living or dead."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    total = sum(os.times()[2:4])
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def run(program, calls, on, prefix, environ, with_numpy=True):
    """The CPU milliseconds for each call, and the seconds in all."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        path = os.environ.get("PYTHONPATH", "")
        if not with_numpy:
            Path(folder, "numpy.py").write_text("raise ImportError")
            path = f"{folder}:{path}"
        variables = {**environ, "GPUCE_HOME": f"{folder}/state", "PYTHONPATH": path}
        python = [*prefix, "env", "-C", folder, *map("=".join, variables.items()), sys.executable]
        Path(folder, "main.py").write_text(program)
        cpu, began = cpu_seconds(), time.monotonic()
        try:
            subprocess.run([*python, "main.py", on, str(calls)], check=True)
            seconds = time.monotonic() - began
            time.sleep(1)  # Jobs and shepherds may still be ending.
            return (cpu_seconds() - cpu) * 1000 / calls, seconds
        finally:
            subprocess.run([*python, "-m", "gpuce", "daemon", "stop"], capture_output=True)
            time.sleep(1)


def compare(on, prefix, environ, callers):
    print(f"{on:<20} calls   CPU ms a call   of submitit's   without NumPy   seconds in all")
    peers = [
        run(START + SUBMITIT + END, FEW, on, prefix, environ, with_numpy) for with_numpy in (True, False)
    ]
    rows = [("submitit", FEW, peers[0]), ("submitit, no NumPy", FEW, peers[1])]
    rows += [
        (name, calls, run(START + body + END, calls, on, prefix, environ)) for name, body, calls in callers
    ]
    for name, calls, (cpu, seconds) in rows:
        shares = "".join(f"{cpu / peer:16.2f}" for peer, _ in peers)
        print(f"{name:<20} {calls:5}{cpu:16.1f}{shares}{seconds:17.1f}")


def main():
    become_subreaper()
    if sys.argv[1:] == ["slurm"]:
        packed = [("gpuce, packed map", MAP.format("pack=8"), calls) for calls in (FEW, MANY)]
        with lab.running("slurm") as slurm:
            compare("slurm", slurm.user, {}, [("gpuce, map", MAP.format(""), FEW), *packed])
        return
    with tempfile.TemporaryDirectory() as folder:
        cards = Standin(build_library(Path(folder)), Path(folder)).environ
        maps = [("gpuce, map", MAP.format(""), calls) for calls in (FEW, MANY)]
        compare("local", [], cards, [*maps, ("gpuce, submit", SUBMIT, FEW), ("a warm pool", POOL, MANY)])
        run(FOLLOWING, 1, "local", [], cards)


if __name__ == "__main__":
    main()
