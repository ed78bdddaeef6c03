"""The system daemon's speed: a job's start beside a private queue's, and status calls beside a million jobs.

python benchmarks/site.py [--jobs N] [--users N] [--only starts|crowding|status]

It needs root, and a checkout that other users can read. The users are uids with no names.
"""

import argparse
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median, quantiles

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.local_queue import GPUCE, build_stamp, median_gap, report, run, seconds
from gpuce.api import calls
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import TooLarge
from gpuce.submitting import submission
from gpuce.testing.driver import eventually
from tests.support.standin import Standin, build_library

FIRST_UID = 61000
CALLS_A_SECOND = 2
# Longer than either queue keeps a shepherd for a user's next job.
QUIET_SECONDS = 6


def become(uid):
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)


def as_user(uid):
    return "setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", GPUCE


def lone_start(environ, stamp, typed):
    """From the submission to the program's first act. The program leaves its time in a file."""
    stamps = Path(f"stamps.{os.urandom(4).hex()}").absolute()
    with SocketConnection(environ) as daemon:
        request = submission(environ, command=[stamp], options={"stdout": str(stamps)})
        daemon.call(calls.STATUS, {})
        began = time.monotonic()
        if typed:
            job = subprocess.check_output([GPUCE, "submit", "--stdout", stamps, "--", stamp], env=environ)
        else:
            job = daemon.call(calls.SUBMIT, request)["id"]
        daemon.wait([str(int(job))], calls.LONGEST_WAIT)
    return float(stamps.read_text().split()[0]) - began


def sweep(environ, stamp, *words):
    stamps = Path(f"stamps.{os.urandom(4).hex()}").absolute()
    command = [GPUCE, "submit", "--wait", *words, "--env", "N={n}", "--stdout", stamps, "--", stamp]
    took = seconds(lambda: subprocess.run(command, env=environ, check=True, capture_output=True))
    return took, stamps.read_text().splitlines()


def starts(queues, stamp, rounds):
    """As one user, and in the two queues by turns."""

    def compare(what, measure, rounds, pause=0.2):
        times = []
        for _ in range(rounds):
            times.append([(time.sleep(pause), measure(environ))[1] for environ in queues])
        private, shared = (median(column) * 1000 for column in zip(*times, strict=True))
        report(what, f"{shared / private:.2f} x ({shared:.1f} ms; private: {private:.1f} ms)", "1.5 x")

    for environ in queues:
        lone_start(environ, stamp, typed=True)
    compare("a lone job, from typing submit", lambda one: lone_start(one, stamp, True), rounds)
    compare("a lone job, from the call", lambda one: lone_start(one, stamp, False), rounds)
    compare("the same after a quiet spell", lambda one: lone_start(one, stamp, False), 3, QUIET_SECONDS / 2)
    one_at_a_time = "--param", "n=1..200", "--max-running", "1"
    compare(
        "a sweep, from one job to the next", lambda one: median_gap(sweep(one, stamp, *one_at_a_time)[1]), 3
    )
    compare("a sweep of 1,000 jobs, 8 wide", lambda one: sweep(one, stamp, "--param", "n=1..1000")[0], 3)
    subprocess.run([GPUCE, "daemon", "stop"], env=queues[0], check=True, capture_output=True)


def ask_for_status(uid, done, results):
    """On a new connection each time, as a command does."""
    become(uid)
    waits = []
    while not done.wait(random.expovariate(CALLS_A_SECOND)):
        with SocketConnection() as daemon:
            waits.append(seconds(daemon.call, calls.STATUS, {}) * 1000)
    results.put(waits)


def status_beside(what, users, work):
    done, results = multiprocessing.Event(), multiprocessing.SimpleQueue()
    others = [
        multiprocessing.Process(target=ask_for_status, args=(FIRST_UID + number, done, results))
        for number in range(1, users)
    ]
    for other in others:
        other.start()
    try:
        took = seconds(work)
    finally:
        done.set()
    waits = [wait for _ in others for wait in results.get()]
    most = quantiles(waits, n=100, method="inclusive")[98]
    report(f"status at the 99th percentile, {what}", f"{most:.1f} ms", "50 ms")
    print(
        f"  {len(waits):,} calls in {took:.0f} s; median {median(waits):.1f} ms, slowest {max(waits):.0f} ms"
    )


def status(users, count):
    def submit(*words):
        subprocess.run([*as_user(FIRST_UID), "submit", *words], check=True, stdout=subprocess.DEVNULL)

    Path("commands").write_text("".join(f"python train.py --seed {n}\n" for n in range(count)))
    status_beside("at rest", users, lambda: time.sleep(5))
    status_beside("--param", users, lambda: submit("--param", f"n=1..{count}", "--", "true", "{n}"))
    status_beside("--commands", users, lambda: submit("--commands", "commands"))


def in_process(uid, work):
    user = multiprocessing.Process(target=lambda: (become(uid), work()))
    user.start()
    user.join()
    assert user.exitcode == 0


def crowding(users):
    """What one user can do to the others within the limits, and just past them."""

    def store_large_commands():
        request = submission(os.environ, command=["echo", *["x" * 100_000] * 10], options={})
        with SocketConnection() as daemon, suppress(TooLarge):
            while True:
                daemon.call(calls.SUBMIT, {**request, "nonce": os.urandom(16).hex()})

    def list_on_many_connections():
        connections = [SocketConnection() for _ in range(500)]
        with ThreadPoolExecutor(len(connections)) as threads:
            list(threads.map(lambda daemon: daemon.call(calls.RECENT, {}), connections))

    def send_too_much():
        for lines in ["x" * 100_000] * 1400, ["x"] * 5_000_000:
            with SocketConnection() as daemon, suppress(TooLarge):
                daemon.call(calls.SUBMIT, submission(os.environ, command=[], options={}, lines=lines))

    def list_all(*command):
        for _ in range(3):
            subprocess.run([*command, "ls", "--all"], check=True, stdout=subprocess.DEVNULL)

    uid = FIRST_UID + users
    status_beside("1 MB commands", users, lambda: in_process(uid, store_large_commands))
    status_beside("another's ls", users, lambda: list_all(*as_user(FIRST_UID)))
    status_beside("root's ls --all", users, lambda: list_all(GPUCE))
    status_beside("500 ls at once", users, lambda: in_process(FIRST_UID, list_on_many_connections))
    status_beside("huge requests", users, lambda: in_process(uid, send_too_much))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--users", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", choices=["starts", "crowding", "status"])
    options = parser.parse_args()
    multiprocessing.set_start_method("fork")
    with tempfile.TemporaryDirectory(prefix="gpuce-benchmark-", dir="/var/tmp") as name:
        (folder := Path(name)).chmod(0o777)
        os.chdir(folder)
        Path("config.toml").touch()
        os.environ.pop("GPUCE_HOME", None)
        os.environ.update(Standin(build_library(folder), folder).environ, HOME=name)
        os.environ.update(GPUCE_SYSTEM=f"{folder}/system", GPUCE_CONFIG=f"{folder}/config.toml")
        with (
            open("system.log", "w") as log,
            subprocess.Popen([GPUCE, "daemon", "system"], stderr=log) as daemon,
        ):
            try:
                eventually(lambda: SocketConnection().call_if_running(calls.STATUS, {}), "the system daemon")
                doctor = subprocess.run([GPUCE, "doctor"], capture_output=True, text=True).stdout
                print(*(line for line in doctor.splitlines() if "cgroup" in line), sep="\n")
                report("", "measured", "target: under")
                if options.only in (None, "starts"):
                    queues = [{**os.environ, "GPUCE_HOME": f"{folder}/private"}, dict(os.environ)]
                    stamp = build_stamp(folder)
                    in_process(FIRST_UID, lambda: starts(queues, stamp, options.rounds))
                run(GPUCE, "drain", "local")
                if options.only in (None, "crowding"):
                    crowding(options.users)
                if options.only in (None, "status"):
                    status(options.users, options.jobs)
                peak = Path(f"/proc/{daemon.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
                print(f"the daemon's memory was at most {int(peak) * 1024 / 1e6:.0f} MB")
            finally:
                daemon.terminate()


if __name__ == "__main__":
    main()
