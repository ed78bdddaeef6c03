"""The fault campaign on the lab's Slurm: daemons, shepherds and clients are killed among submissions and cancels.

As root: GPUCE_TEST_LAB=1 python -m benchmarks.slurm_campaign [--jobs 300] [--kills 60]
"""

import argparse
import contextlib
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.campaign import User
from gpuce.shepherd import files
from gpuce.testing.driver import Driver, eventually
from tests.support import lab
from tests.support.jobs import kill, services


class Submitter(User):
    # Its arguments are the campaign's folder and the job's number.
    job = 'cd "$0"; echo "start $1" >>trace; sleep 0.$(($1 % 5)); echo "end $1" >>trace; exit $(($1 % 4))'
    options = "--on", "slurm"


def victims_of(kind, user):
    if kind == "daemon":
        return services(user.gpuce, kind)
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if kind == "shepherd":
                ours = "shepherd.pyz" in process.cmdline() and Path(process.cwd()).is_relative_to(
                    user.gpuce.home
                )
            else:
                # Inside the lab, the command is a child of the process that entered it.
                is_client = process.cmdline()[1:3] == ["-m", "gpuce"]
                ours = is_client and process.environ().get("GPUCE_HOME") == str(user.gpuce.home)
            found += [process] * ours
    return found


def pid_in_lab(process):
    """A shepherd signs the attempt that it takes with this."""
    with contextlib.suppress(OSError):
        return re.search(r"^NSpid:.*\s(\d+)$", Path(f"/proc/{process.pid}/status").read_text(), re.M)[1]


def faults(chance, user, work, kills, trace, jobs):
    """How many of each kind were killed, and the pids of the shepherds among them."""
    done, shepherds = Counter(), set()
    while not work.done():
        time.sleep(chance.uniform(0, 0.4))
        if done.total() < kills * min((trace.read_text().count("start") + 20) / jobs, 1):
            kind = chance.choice(["daemon", "client", "shepherd", "shepherd"])
            for victim in victims_of(kind, user)[:1]:
                if kind == "shepherd":
                    shepherds.add(pid_in_lab(victim))
                kill(victim)
                done[kind] += 1
    return done, shepherds


def lost_its_shepherd(user, job, killed):
    """One that was killed before it took the attempt leaves a job that never started."""
    marks = user.gpuce.home.glob(f"submissions/**/{job['id']}.*.taken")
    takers = {files.taker(str(mark.with_suffix(""))) for mark in marks}
    if job["reason_code"] == "not_started":
        return takers == {files.VOID}
    return job["state"] == "lost" and any(str(taker.pid) in killed for taker in takers)


def untruths(user, trace, slurm, killed):
    seen = Counter((kind, int(number)) for kind, number in map(str.split, trace.read_text().splitlines()))
    jobs = {job["id"]: job for job in user.gpuce.json("ls", "--all")}
    print(dict(Counter(job["state"] for job in jobs.values())))
    yield from (f"id {job} was never acknowledged" for job in jobs.keys() - user.numbers.keys())
    for job, number in user.numbers.items():
        reported = job in jobs and (jobs[job]["state"], jobs[job]["exit_code"])
        truth = "failed" if number % 4 else "succeeded", number % 4
        cancelled = job in user.cancelled and reported and reported[0] == "cancelled"
        excused = cancelled or (reported and lost_its_shepherd(user, jobs[job], killed))
        if seen["start", number] > 1 or not (excused or (reported == truth and seen["end", number])):
            yield f"job {number} started {seen['start', number]} times, and is reported as {reported}"
    if (casualties := sum(job["reason_code"] in ("lost", "not_started") for job in jobs.values())) > len(
        killed
    ):
        yield f"{casualties} jobs were lost or never started, and only {len(killed)} shepherds were killed"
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
        # A killed shepherd's receipt is waited for this long.
        user.gpuce.configure('[targets.slurm]\npatience = "5s"')
        batches = [range(first, min(first + 10, options.jobs)) for first in range(0, options.jobs, 10)]
        work = threads.submit(user.work, batches)
        kills, shepherds = faults(random.Random(options.seed), user, work, options.kills, trace, options.jobs)
        print("killed:", dict(kills))
        work.result()
        broken = list(untruths(user, trace, slurm, shepherds))
        user.gpuce.close()
    print("\n".join(broken) or "no promise was broken")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
