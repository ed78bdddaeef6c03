"""2,000 trivial jobs on eight slots: a bare spawn loop, gpuce, task-spooler and HyperQueue, in one run.

    pip install hyperqueue; apt install task-spooler; python benchmarks/peers.py

HyperQueue listens on all addresses, so it is run in a network namespace of its own, which needs root.
"""

import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.local_queue import GPUCE, run, seconds, spawn_loop
from tests.support.standin import Standin, build_library

JOBS = 2000
ROUNDS = 5
# Its own wait polls once a second, so a last task notes the time.
HYPERQUEUE = """
import sys, time
from hyperqueue import Job
from hyperqueue.cluster import LocalCluster, WorkerConfig
with LocalCluster(sys.argv[1], WorkerConfig(cores=8)) as cluster:
    client, job = cluster.client(), Job(default_workdir=sys.argv[1])
    tasks = [job.program(["true"]) for _ in range(int(sys.argv[2]))]
    job.program(["date", "+%s.%N"], deps=tasks, stdout=sys.argv[1] + "/end")
    time.sleep(1)
    began = time.time()
    client.wait_for_jobs([client.submit(job)])
    print(float(open(sys.argv[1] + "/end").read()) - began)
"""


def gpuce():
    return seconds(run, GPUCE, "submit", "--wait", "--param", f"n=1..{JOBS}", "--", "true", "{n}")


def gpuce_with_slow_readings(standin):
    for index in range(8):
        standin.set(index, fail="GetUtilizationRates:-2")
    took = gpuce()
    for index in range(8):
        standin.set(index, fail=None)
    return took


def task_spooler(folder):
    os.environ.update(TS_SOCKET=f"{folder}/socket", TMPDIR=folder)
    run("tsp", "-S", "8")
    took = seconds(run, "sh", "-c", f"for n in $(seq {JOBS}); do tsp true; done >/dev/null; tsp -w")
    run("tsp", "-K")
    return took


def hyperqueue(folder):
    private = (
        "unshare",
        "--net",
        "--uts",
        "sh",
        "-c",
        'ip link set lo up; hostname localhost; exec "$@" 2>/dev/null',
        "sh",
    )
    return float(run(*private, sys.executable, "-c", HYPERQUEUE, folder, str(JOBS)).split()[-1])


def main():
    with tempfile.TemporaryDirectory(prefix="gpuce-benchmark-", dir="/var/tmp") as name:
        standin = Standin(build_library(Path(name)), Path(name))
        os.environ.update(standin.environ, GPUCE_HOME=f"{name}/state", GPUCE_CONFIG=os.devnull)
        runners = {
            "spawn loop": lambda: seconds(spawn_loop, JOBS),
            "gpuce": gpuce,
            "gpuce, 2 ms a reading": lambda: gpuce_with_slow_readings(standin),
        }
        if shutil.which("tsp"):
            runners["task-spooler"] = lambda: task_spooler(tempfile.mkdtemp(dir=name))
        if importlib.util.find_spec("hyperqueue") and os.geteuid() == 0:
            runners["HyperQueue"] = lambda: hyperqueue(tempfile.mkdtemp(dir=name))
        run(GPUCE, "gpus")
        rounds = [[runner() for runner in runners.values()] for _ in range(ROUNDS)]
        run(GPUCE, "daemon", "stop")
    for position, what in enumerate(runners):
        ratios = [times[position] / times[0] for times in rounds]
        spread = f"{median(ratios):.1f} times ({min(ratios):.1f} to {max(ratios):.1f})"
        print(f"{what:24}{median(times[position] for times in rounds):6.2f} s  {spread}")


if __name__ == "__main__":
    main()
