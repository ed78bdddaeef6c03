"""How long one client's calls take while another submits, lists, cancels and purges a million jobs.

python benchmarks/million.py [--jobs N]
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.local_queue import GPUCE, run
from gpuce.api import calls
from gpuce.connections.local import SocketConnection
from gpuce.submitting import submission

SANDBOX_FILES = 60_000


def other_client(job):
    """Its calls, in turn: what `daemon status`, `show` and `submit` send."""
    daemon = SocketConnection()
    request = submission(os.environ, command=["true"], options={"gpus": 0})
    for number in itertools.count():
        yield lambda: daemon.call(calls.STATUS, {})
        yield lambda: daemon.call(calls.SHOW, {"job": job})
        if number % 5 == 0:
            yield lambda: daemon.call(calls.SUBMIT, {**request, "nonce": os.urandom(16).hex()})


def beside(what, others, *words):
    began, waits = time.perf_counter(), []
    with subprocess.Popen([GPUCE, *map(str, words)], stdout=subprocess.DEVNULL) as command:
        while command.poll() is None or len(waits) < 2:
            asked = time.perf_counter()
            next(others)()
            waits.append((time.perf_counter() - asked) * 1000)
            time.sleep(0.01)
    assert command.returncode == 0
    took, most = time.perf_counter() - began, quantiles(waits, n=100, method="inclusive")[98]
    print(f"{what:34}{took:7.1f} s{len(waits):8}{median(waits):8.1f}{most:8.1f}{max(waits):8.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=1_000_000)
    count = parser.parse_args().jobs
    with tempfile.TemporaryDirectory(prefix="gpuce-benchmark-", dir="/var/tmp") as folder:
        os.environ.update(GPUCE_HOME=f"{folder}/state", GPUCE_CONFIG=os.devnull, GPUCE_PRETEND="1")
        try:
            fill = f"seq {SANDBOX_FILES} | xargs touch"
            sandbox = run(GPUCE, "submit", "--wait", "--output", "1", "--", "sh", "-c", fill).strip()
            run(GPUCE, "drain", "0")
            others = other_client(run(GPUCE, "submit", "--", "true").strip())
            print(f"{'while one client':34}{'takes':>9}{'calls':>8}{'median':>8}{'99%':>8}{'most':>8} ms")
            beside(
                f"submits {count:,} jobs",
                others,
                "submit",
                "--name",
                "m",
                "--param",
                f"n=1..{count}",
                "--",
                "true",
                "{n}",
            )
            run(GPUCE, "submit", "--after", f"3-{count}", "--name", "m", "--", "true")
            beside("lists them", others, "ls", "--name", "m", "--json")
            beside("cancels them, with a dependant", others, "cancel", "--name", "m")
            beside("purges them", others, "purge", "--name", "m")
            beside(f"purges a sandbox of {SANDBOX_FILES:,} files", others, "purge", sandbox)
            status = Path(f"/proc/{json.loads(run(GPUCE, 'daemon', 'status', '--json'))['pid']}/status")
            peak = int(status.read_text().partition("VmHWM:")[2].split()[0])
            print(f"the daemon's memory was at most {peak * 1024 / 1e6:.0f} MB")
        finally:
            run(GPUCE, "daemon", "stop")
        (store,) = Path(folder).rglob("store.db")
        print(f"the store is left with {store.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
