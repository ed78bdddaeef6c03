"""The fault campaign on the lab's Slurm: daemons and clients are killed while jobs are submitted and cancelled.

As root: GPUCE_TEST_LAB=1 python -m benchmarks.slurm_campaign [--jobs 300] [--kills 60]
"""

import argparse
import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.campaign import User
from gpuce.testing.driver import Driver, eventually
from tests.support import lab
from tests.support.jobs import kill, services


class Submitter(User):
    # Its arguments are the campaign's folder and the job's number.
    job = 'cd "$0"; echo "start $1" >>trace; sleep 0.$(($1 % 5)); echo "end $1" >>trace; exit $(($1 % 4))'
    options = "--on", "slurm"


def is_client(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()[1:3] == ["-m", "gpuce"]


def faults(chance, user, work, kills, trace, jobs):
    done = Counter()
    while not work.done():
        time.sleep(chance.uniform(0, 0.4))
        if done.total() < kills * min((trace.read_text().count("start") + 20) / jobs, 1):
            kind = chance.choice(["daemon", "daemon", "client"])
            if kind == "client":
                # Inside the lab, the command is a child of the process that entered it.
                victims = [one for one in services(user.gpuce, None) if is_client(one)]
            else:
                victims = services(user.gpuce, kind)
            kill(*victims[:1])
            done[kind] += bool(victims)
    return done


def untruths(user, trace, slurm):
    seen = Counter((kind, int(number)) for kind, number in map(str.split, trace.read_text().splitlines()))
    jobs = {job["id"]: job for job in user.gpuce.json("ls", "--all")}
    print(dict(Counter(job["state"] for job in jobs.values())))
    yield from (f"id {job} was never acknowledged" for job in jobs.keys() - user.numbers.keys())
    for job, number in user.numbers.items():
        reported = job in jobs and (jobs[job]["state"], jobs[job]["exit_code"])
        truth = "failed" if number % 4 else "succeeded", number % 4
        cancelled = job in user.cancelled and reported and reported[0] == "cancelled"
        if seen["start", number] > 1 or not (cancelled or (reported == truth and seen["end", number])):
            yield f"job {number} started {seen['start', number]} times, and is reported as {reported}"
    eventually(lambda: not slurm.admin("squeue", "--noheader"), "Slurm's queue to empty")
    tasks = slurm.admin("squeue", "--noheader", "--array", "--states=COMPLETED,FAILED").splitlines()
    if len(tasks) > len(jobs):
        yield f"Slurm ran {len(tasks)} tasks for {len(jobs)} jobs"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=300)
    parser.add_argument("--kills", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with (
        lab.running("slurm") as slurm,
        tempfile.TemporaryDirectory() as name,
        ThreadPoolExecutor() as threads,
    ):
        folder = Path(name)
        (folder / "user").mkdir()
        (trace := folder / "trace").touch()
        for path in folder, folder / "user", trace:
            path.chmod(0o777)
        user = Submitter(Driver(folder / "user", prefix=slurm.user), options.seed)
        batches = [range(first, min(first + 10, options.jobs)) for first in range(0, options.jobs, 10)]
        work = threads.submit(user.work, batches)
        print(
            "killed:",
            dict(faults(random.Random(options.seed), user, work, options.kills, trace, options.jobs)),
        )
        work.result()
        broken = list(untruths(user, trace, slurm))
        user.gpuce.close()
    print("\n".join(broken) or "no promise was broken")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
