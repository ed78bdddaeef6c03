"""The fault campaign on the lab's Slurm: daemons, shepherds and clients are killed among submissions and cancels.

The store is damaged and the login node renamed too, as `mishaps.py` describes. As root:

    GPUCE_TEST_LAB=1 python -m benchmarks.slurm_campaign [--jobs 300] [--kills 60] [--damages 9] [--renames 9]

With `--pack N` the sweeps are packed, and their jobs are held and updated too. Their allocations are then cancelled,
killed, preempted and timed out, as `campaign_allocations.py` describes.
"""

import argparse
import contextlib
import random
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks import mishaps
from benchmarks.campaign_allocations import PREEMPTING, Allocations
from benchmarks.campaign_user import User, at_work
from gpuce.shepherd import files
from gpuce.testing.driver import Driver, eventually
from tests.support import lab
from tests.support.jobs import kill, services

# Its arguments are the campaign's folder and the job's number.
JOB = """cd "$0"; echo "start $1 $SLURM_JOB_ID $SLURMD_NODENAME $PPID" >>trace
sleep 0.$(($1 % 5)); echo "end $1" >>trace; exit $(($1 % 4))"""
# Short enough that allocations stop taking jobs, and are replaced.
PACK_SECONDS = 8
# In turn. A time-out takes Slurm half a minute, so there are few.
PACKED_FAULTS = (
    *("scancel", "daemon", "shepherd", "client", "preemption", "daemon", "time-out"),
    *("scancel", "shepherd", "daemon", "preemption", "scancel", "shepherd", "client", "daemon"),
)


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
                words = process.cmdline()
                is_client = words[1:3] == ["-m", "gpuce"] and words[3] in User.REPEATABLE
                ours = is_client and process.environ().get("GPUCE_HOME") == str(user.gpuce.home)
            found += [process] * ours
    return found


def pid_in_lab(process):
    """A shepherd signs the attempt that it takes with this."""
    with contextlib.suppress(OSError):
        return re.search(r"^NSpid:.*\s(\d+)$", Path(f"/proc/{process.pid}/status").read_text(), re.M)[1]


def faults(user, busy, planned, trace, options):
    """How many of each kind were killed, and the pids of the shepherds among them."""
    chance, done, shepherds = random.Random(options.seed), Counter(), set()
    while busy():
        time.sleep(chance.uniform(0, 0.4))
        progress = min((trace.read_text().count("start") + 20) / options.jobs, 1)
        planned.keep_up(progress, user)
        if done.total() < options.kills * progress:
            kind = chance.choice(["daemon", "client", "shepherd", "shepherd"])
            for victim in victims_of(kind, user)[:1]:
                if kind == "shepherd":
                    shepherds.add(pid_in_lab(victim))
                kill(victim)
                done[kind] += 1
    return done, shepherds


def packed_faults(user, busy, planned, trace, options, allocations):
    chance, done = random.Random(options.seed), Counter()
    while busy():
        time.sleep(chance.uniform(0, 0.4))
        progress = min((trace.read_text().count("start") + 20) / options.jobs, 1)
        planned.keep_up(progress, user)
        if done.total() < options.kills * progress:
            kind = PACKED_FAULTS[done.total() % len(PACKED_FAULTS)]
            if kind in ("daemon", "client"):
                kill(*(victims := victims_of(kind, user)[:1]))
                done[kind] += len(victims)
            else:
                done[kind] += allocations.strike(kind, chance)
    return done


def lost_its_shepherd(user, job, killed):
    """One that was killed before it took the attempt leaves a job that never started."""
    marks = user.gpuce.home.glob(f"submissions/**/{job['id']}.*.taken")
    takers = {files.taker(str(mark.with_suffix(""))) for mark in marks}
    if job["reason_code"] == "not_started":
        return takers == {files.VOID}
    return job["state"] == "lost" and any(str(taker.pid) in killed for taker in takers)


def outcomes(user, trace):
    """The broken promises so far, the jobs by their numbers, and the truth about each that is shown otherwise."""
    seen = Counter((row[0], int(row[1])) for row in map(str.split, trace.read_text().splitlines()))
    listed = {job["id"]: job for job in user.gpuce.json("ls", "--all")}
    print(dict(Counter(job["state"] for job in listed.values())))
    broken = [*user.forgetting(listed), *(f"job {number} started while held" for number in user.escaped)]
    jobs, doubtful = {}, {}
    for job_id, number in user.numbers.items():
        if seen["start", number] > 1:
            broken.append(f"job {number} started {seen['start', number]} times")
        if (job := listed.get(job_id)) is None:
            continue  # `forgetting` has judged that.
        jobs[number] = job
        truth = ("failed" if number % 4 else "succeeded", number % 4) if seen["end", number] else "cut short"
        if not ((job_id in user.cancelled and job["state"] == "cancelled") or user.is_told(job, truth)):
            doubtful[number] = truth
    return broken, jobs, doubtful


def untruths(user, trace, slurm, killed):
    broken, jobs, doubtful = outcomes(user, trace)
    yield from broken
    for number, truth in doubtful.items():
        if not lost_its_shepherd(user, job := jobs[number], killed):
            yield f"job {number} is reported as {job['state'], job['exit_code'], job['reason']}, and was {truth}"
    if (casualties := sum(job["reason_code"] in ("lost", "not_started") for job in jobs.values())) > len(
        killed
    ):
        yield f"{casualties} jobs were lost or never started, and only {len(killed)} shepherds were killed"
    eventually(lambda: not slurm.admin("squeue", "--noheader"), "Slurm's queue to empty")
    tasks = slurm.admin("squeue", "--noheader", "--array", "--states=COMPLETED,FAILED").splitlines()
    if len(tasks) > len(user.numbers):
        yield f"Slurm ran {len(tasks)} tasks for {len(user.numbers)} jobs"


def packed_untruths(user, trace, allocations, seconds):
    broken, jobs, cut_short = outcomes(user, trace)
    print(
        f"held: {len(user.held)}\ncut short: {dict(Counter(jobs[one]['reason_code'] for one in cut_short))}"
    )
    return [*broken, *allocations.untruths(user, jobs, cut_short, seconds)]


def packing_user(gpuce, host, trace, seed, most, seconds, *options):
    options += "--on", "slurm", "--pack", most, "--pack-time", f"{seconds}s"
    return User(gpuce, host, seed, JOB, options, trace=trace)


def sweeps(jobs, size):
    return [range(first, min(first + size, jobs)) for first in range(0, jobs, size)]


def plain_campaign(slurm, gpuce, host, trace, planned, options):
    user = User(gpuce, host, options.seed, JOB, options=("--on", "slurm"), updates=options.updates)
    with at_work([user], sweeps(options.jobs, 10)) as busy:
        kills, shepherds = faults(user, busy, planned, trace, options)
    return user, kills, list(untruths(user, trace, slurm, shepherds))


def packed_campaign(slurm, gpuce, host, trace, planned, options):
    slurm.restart(*PREEMPTING, "PartitionName=urgent Nodes=n1,n2 PriorityTier=9")
    allocations = Allocations(slurm, gpuce, trace, options.pack)
    user = packing_user(gpuce, host, trace, options.seed, options.pack, PACK_SECONDS)
    with at_work([user], sweeps(options.jobs, 50)) as busy:
        kills = packed_faults(user, busy, planned, trace, options, allocations)
    return user, kills, packed_untruths(user, trace, allocations, PACK_SECONDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=300)
    parser.add_argument("--kills", type=int, default=60)
    mishaps.add_options(parser, damages=9, renames=9)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--updates", action="store_true", help="also take jobs back from Slurm to change them"
    )
    parser.add_argument("--pack", type=int, metavar="N", help="pack each sweep into this many allocations")
    options = parser.parse_args()
    planned = mishaps.Plan(options)
    with lab.running("slurm") as slurm, mishaps.own_host(slurm.root) as host:
        folder = Path(tempfile.mkdtemp(prefix="gpuce-campaign-"))
        print(f"unless it passes, the traces and logs stay in {folder}")
        (folder / "user").mkdir()
        (trace := folder / "trace").touch()
        for path in folder, folder / "user", trace:
            path.chmod(0o777)
        gpuce = Driver(folder / "user", prefix=[*host.enter, *lab.AS_ALICE])
        # A killed shepherd's receipt is waited for this long.
        gpuce.configure('[targets.slurm]\npatience = "5s"')
        campaign = packed_campaign if options.pack else plain_campaign
        user, kills, broken = campaign(slurm, gpuce, host, trace, planned, options)
        print(f"killed: {dict(kills)}\nmishaps: {dict(planned.done)}\nexcused: {dict(user.excused)}")
        user.gpuce.close()
    if not broken:
        shutil.rmtree(folder)
    print("\n".join(broken) or "no promise was broken")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
