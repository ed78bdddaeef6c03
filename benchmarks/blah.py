"""The BLAH server: how soon a job's end reaches a status reply, and a burst of pipelined submissions.

python benchmarks/blah.py [--slurm]
"""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpuce.testing.driver import Driver
from tests.support import lab
from tests.support.blah import BlahClient, escape

COMPLETED = 4


def report(what, figure, target):
    print(f"{what:42}{figure:58}{target}", flush=True)


def end_to_status(gpuce, blah, target, rounds):
    """The program's last act is to read the clock."""
    delays = []
    for _ in range(rounds):
        job = blah.submit(
            """Cmd = "/bin/sh"; Arguments = "-c 'sleep 1; date +%s.%N'"; Out = "end" """, target
        )
        while blah.status(job)["JobStatus"] != COMPLETED:
            time.sleep(0.02)
        delays.append(time.time() - float((gpuce.folder / "end").read_text()))
    figure = f"median {median(delays):.2f} s, worst {max(delays):.2f} s"
    report(f"a job's end to a status reply, on {target}", figure, "5 s")


def burst(gpuce, blah, count):
    """With the target drained, so that no job competes with the server."""
    gpuce("drain", "local")
    began = time.perf_counter()
    for _ in range(20):
        gpuce.submit("--gpus", 0, "--", "/bin/true")
    one_command = (time.perf_counter() - began) / 20

    server, ad = psutil.Process(blah.process.pid), escape('[GridType = "local"; Cmd = "/bin/true"]')
    began = time.perf_counter()
    blah.send("\r\n".join(f"BLAH_JOB_SUBMIT {request} {ad}" for request in range(1, count + 1)))
    assert all(blah.read() == ["S"] for _ in range(count))
    results, children = [], 0
    while len(results) < count:
        time.sleep(0.02)
        results += blah.results()
        children = max(children, len(server.children()))
    took = time.perf_counter() - began
    jobs = len({job for _, code, _, job in results if code == "0"})
    figure = f"{jobs:,} jobs in {took:.1f} s: {took / count / one_command:.2f} x a `gpuce submit` each"
    report(f"{count:,} pipelined submissions", figure, "all answered")
    figure = f"{children} children, {server.num_threads()} threads, {server.memory_info().rss >> 20} MiB"
    report("the server meanwhile", figure, "no process for each")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--slurm", action="store_true", help="only the first, on Slurm; needs GPUCE_TEST_LAB=1"
    )
    parsed = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuce-bench-")))
        folder.chmod(0o777)
        gpuce = Driver(folder, prefix=stack.enter_context(lab.running("slurm")).user if parsed.slurm else ())
        stack.callback(gpuce.close)
        blah = stack.enter_context(BlahClient(gpuce.start("blahp")))
        end_to_status(gpuce, blah, "slurm" if parsed.slurm else "local", parsed.rounds)
        if not parsed.slurm:
            burst(gpuce, blah, parsed.count)


if __name__ == "__main__":
    main()
