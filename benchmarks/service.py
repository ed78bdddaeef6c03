"""The REST service on loopback: submissions from many clients, a job's status, and a large sandbox.

python benchmarks/service.py
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from itertools import repeat
from pathlib import Path
from statistics import quantiles
from urllib.parse import urlsplit

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpuce.testing.driver import Driver
from tests.support.service import serving

MEBIBYTE = 1 << 20
JOB = {"command": ["true"], "options": {"gpus": 0}}


class Client:
    """The standard library's, which leaves most of the CPU to the service."""

    def __init__(self, url, token):
        self._connection = HTTPConnection(urlsplit(url).netloc, timeout=600)
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def open(self, method, path, body=None, headers=None):
        self._connection.request(method, f"/api/v1{path}", body, self._headers | (headers or {}))
        response = self._connection.getresponse()
        assert response.status < 300, response.read()
        return response

    def get(self, path):
        return json.load(self.open("GET", path))

    def submit(self, job):
        return json.load(self.open("POST", "/jobs", json.dumps(job).encode()))["id"]

    def close(self):
        self._connection.close()


def report(what, figure, target):
    print(f"{what:40}{figure:66}{target}", flush=True)


def together(connect, clients, each, action):
    """Every result, and how many there were in a second."""

    def work(_):
        with closing(connect()) as client:
            return [action(client) for _ in range(each)]

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        results = [result for batch in pool.map(work, range(clients)) for result in batch]
    return results, len(results) / (time.perf_counter() - began)


def submissions(gpuce, connect, clients, each):
    _, idle_rate = together(connect, clients, each, lambda client: client.get("/health"))
    ids, rate = together(connect, clients, each, lambda client: client.submit(JOB))
    figure = f"{rate:.0f} a second, {rate / idle_rate:.2f} x the health route's"
    report(f"submissions from {clients} clients", figure, "200 a second")
    gpuce.kill_daemon()
    lost = len(ids) - len(set(ids) & {job["id"] for job in gpuce.json("ls", "--all")})
    report("lost once the daemon is killed", f"{lost} of {len(ids):,}", "none")


def status(connect, stored, rounds):
    def worst_ms(paths):
        times = []
        for path in paths:
            began = time.perf_counter()
            client.get(path)
            times.append(time.perf_counter() - began)
        return 1000 * quantiles(times, n=100, method="inclusive")[-1]

    with closing(connect()) as client:
        first = client.submit({**JOB, "command": ["true", "{n}"], "params": {"n": f"1..{stored}"}})
        health = worst_ms(repeat("/health", rounds))
        job = worst_ms(f"/jobs/{first + random.randrange(stored)}" for _ in range(rounds))
    figure = f"{job:.1f} ms at the 99th percentile, {job / health:.1f} x the health route's"
    report(f"status among {stored:,} more jobs", figure, "50 ms")


def peak_mebibytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def round_trip(connect, mebibytes):
    """A file goes up, through a job, and down again."""
    size = mebibytes * MEBIBYTE
    with closing(connect()) as client:
        pieces = repeat(os.urandom(MEBIBYTE), mebibytes)
        client.open("PUT", "/uploads/large/in", pieces, {"Content-Length": str(size)}).read()
        sandbox = {"inputs": [["in", "in"]], "outputs": [["out", None]]}
        job = client.submit({**JOB, "command": ["mv", "in", "out"], "upload": "large", "sandbox": sandbox})
        while not client.get(f"/wait?id={job}&timeout=30")["done"]:
            pass
        response = client.open("GET", f"/jobs/{job}/output/out")
        assert sum(map(len, iter(lambda: response.read(MEBIBYTE), b""))) == size


def sandbox(gpuce, connect, mebibytes):
    """This goes first, while neither process has a higher peak from other work."""
    pids = {"service": int((gpuce.folder / "serve.pid").read_text()), "daemon": gpuce.daemon_pid()}
    round_trip(connect, 8)
    small = {name: peak_mebibytes(pid) for name, pid in pids.items()}
    round_trip(connect, mebibytes)
    for name, pid in pids.items():
        peak = peak_mebibytes(pid)
        figure = f"{peak:.0f} MiB, {peak / small[name]:.2f} x that with a sandbox of 8 MiB"
        report(f"{name}'s peak, sandbox of {mebibytes} MiB", figure, "flat")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--each", type=int, default=30, help="submissions from each client")
    parser.add_argument("--stored", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=1000, help="requests for a status")
    parser.add_argument("--mebibytes", type=int, default=1024, help="the sandbox's size")
    asked = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, closing(Driver(Path(folder))) as gpuce:
        gpuce.configure("[serve]\nmax_rate = 1000000")
        token = gpuce("token", "create").stdout.strip()
        with serving(gpuce) as url:
            connect = partial(Client, url, token)
            report("", "", "target")
            sandbox(gpuce, connect, asked.mebibytes)
            # So that no job competes with the requests that are timed.
            gpuce("drain", "local")
            submissions(gpuce, connect, asked.clients, asked.each)
            status(connect, asked.stored, asked.rounds)


if __name__ == "__main__":
    main()
