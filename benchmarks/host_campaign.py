"""The fault campaign over SSH: a laptop gives jobs to two hosts and to the Slurm behind a login node.

Links are cut, and ssh, agents, commands and the daemons at both ends are killed, also during submissions.
`host_promises.py` judges the outcome. The seed fixes the jobs and the faults, but not their timing. As root:

    GPUCE_TEST_LAB=1 python -m benchmarks.host_campaign [--jobs 500] [--faults 90] [--seed 1]
"""

import argparse
import contextlib
import json
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.host_promises import JOB, PLACES, Wish, Witness, broken_promises
from gpuce.api.handover import GIVEN_BACK
from tests.support.hosts import kill, sshd_lab
from tests.support.standin import build_library

# The user submits more once fewer than one of these are unfinished. The low one lets places fall idle.
BACKLOGS = 15, *[80] * 7
# Some cuts are shorter than the hosts' `timeout`, and some longer.
TIMEOUT, LONGEST_CUT = "4s", 9
HOPELESS_SECONDS = 200


class Stuck(Exception):
    pass


class User:
    """Does what a person would, and remembers what gpuce has acknowledged."""

    def __init__(self, hosts, seed):
        self.laptop, self.shared = hosts.laptop, hosts.shared
        self.wishes = {}
        self.done = Counter()
        self.submitting = threading.Event()
        self._random = random.Random(seed)
        self._sweeps, self._needed, self._held = [], set(), []

    def work(self, jobs):
        while (first := len(self.wishes)) < jobs:
            size = min(self._random.choice([1, 4, 12, 12, 20, 30]), jobs - first)
            self._submit(range(first, first + size))
            print(f"{time.strftime('%T')} {first + size} submitted", file=sys.stderr)
            self._meddle()
            self._wait_until_fewer_than(self._random.choice(BACKLOGS))
        self._wait_until_fewer_than(1)
        self._retry()
        self._wait_until_fewer_than(1)

    def listed(self):
        return json.loads(self._command("ls", "--all", "--json").stdout)

    def fetch_files(self):
        """One job's `output` brings all that its sweep wrote in that place."""
        ran = {job["id"]: job["target"] for job in self.listed() if job["state"] in ("succeeded", "failed")}
        copies = {(wish.version, ran[wish.id]): wish.id for wish in self.wishes.values() if wish.id in ran}
        for job in copies.values():
            self._command("output", job)

    def _submit(self, numbers):
        chance, everywhere = self._random, list(PLACES.values())
        places = everywhere if chance.random() < 0.7 else [chance.choice(everywhere)]
        asked = {"gpus": chance.choice([1, 1, 1, 2]), "retries": chance.choice([0, 1, 2])}
        if len(places) == 1 and chance.random() < 0.5:
            asked["max_running"] = 3
        options = [f"--{name.replace('_', '-')}={value}" for name, value in asked.items()]
        sweep = [Wish(0, number, numbers[0], places, **asked) for number in numbers]
        options += self._depend(sweep)
        options += ["--on", ",".join(places), "--key", numbers[0], "--grace", "1s"]
        options += ["--param", f"n={numbers[0]}..{numbers[-1]}"]
        self.laptop.write("version", str(numbers[0]))
        self.submitting.set()
        printed = self._command("submit", *options, "--", "sh", "job.sh", self.shared, "{n}").stdout
        self.submitting.clear()
        for wish, job in zip(sweep, printed.split(), strict=True):
            wish.id = int(job)
            self.wishes[wish.number] = wish
        self._sweeps.append(sweep)
        self.done["submissions"] += 1

    def _depend(self, sweep):
        """Makes some sweeps wait for a recent one, and gives the options for that."""
        kind = self._random.choice(["after", "after-any", "after-each", None, None, None])
        recent = [one for one in self._sweeps[-4:] if kind != "after-each" or len(one) == len(sweep)]
        # In long chains, one failure would cancel much of the campaign.
        recent = [one for one in recent if kind == "after-any" or not one[0].after]
        if kind is None or not recent:
            return []
        other = self._random.choice(recent)
        numbers = [wish.number for wish in other]
        self._needed.update(numbers, (wish.number for wish in sweep))
        self.done["dependent submissions"] += 1
        for place, wish in enumerate(sweep):
            wish.after = {"after": numbers[-1:], "after-each": numbers[place : place + 1]}.get(kind, [])
            wish.after_any = numbers if kind == "after-any" else []
        return [f"--{kind}", other[-1].id if kind == "after" else f"sweep:{other[0].id}"]

    def _meddle(self):
        chance, latest = self._random, self._sweeps[-1]
        if chance.random() < 0.6:
            wish = chance.choice(latest)
            wish.updated = True
            if self._control("update", [wish], "--gpus", 3 - wish.gpus, "--env", "WORD=updated"):
                self._mark("updated", [wish])
        held, self._held = self._held, chance.sample(latest, min(len(latest), chance.choice([0, 1, 3])))
        self._mark("held", self._control("hold", self._held))
        if chance.random() < 0.6:
            victims = [chance.choice(sweep) for sweep in self._sweeps[-3:]]
            for wish in victims:
                wish.cancelled = True
            self._control("cancel", victims)
        self._release(held)

    def _retry(self):
        """Of the failed jobs that have nothing to do with others."""
        failed = {job["id"]: job["attempts"] for job in self.listed() if job["state"] == "failed"}
        alone = [wish for wish in self.wishes.values() if wish.number not in self._needed]
        for wish in self._control("retry", [one for one in alone if one.id in failed and not one.cancelled]):
            wish.retried_after = failed[wish.id]

    def _release(self, wishes):
        self._mark("releasing", wishes)
        self._control("release", wishes)

    def _wait_until_fewer_than(self, count):
        before, changed_at = None, time.monotonic()
        while len(left := {job["id"]: job for job in self.listed() if not job["ended_at"]}) >= count:
            if len(left) != before:
                before, changed_at = len(left), time.monotonic()
            elif time.monotonic() > changed_at + HOPELESS_SECONDS:
                reasons = {job: (one["target"], one["state"], one["reason"]) for job, one in left.items()}
                raise Stuck(f"these jobs never ended: {reasons}")
            time.sleep(2)
            held = {job for job, one in left.items() if one["state"] == "held"}
            self._release([wish for wish in self.wishes.values() if wish.id in held])

    def _control(self, verb, wishes, *options):
        """Those that gpuce says it has changed. A job may have started, and its host may be out of reach."""
        if not wishes:
            return []
        printed = self._command(verb, "--json", *(wish.id for wish in wishes), *options, statuses=(0, 1, 2))
        words = json.loads(printed.stdout)["changed"] if printed.stdout else []
        changed = {job for word in words for job in _ids_in(word)}
        self.done[f"{verb}s".replace("retrys", "retries")] += len(changed)
        return [wish for wish in wishes if wish.id in changed]

    def _command(self, *words, statuses=(0,)):
        """It is given again if it is killed."""
        while (result := self.laptop(*words, status=None)).returncode == -signal.SIGKILL:
            pass
        if result.returncode not in statuses:
            raise Stuck(f"gpuce {words} exited with {result.returncode}: {result.stderr}")
        return result

    def _mark(self, kind, wishes):
        with (self.shared / "trace").open("a") as trace:
            trace.write("".join(f"{kind} {wish.number}\n" for wish in wishes))


def _ids_in(word):
    first, _, last = str(word).partition("-")
    return range(int(first), int(last or first) + 1)


class Faults:
    def __init__(self, hosts, seed):
        self.done, self.in_submissions = Counter(), 0
        self._hosts, self._random = hosts, random.Random(-seed)
        # When to mend each link that is cut.
        self._cut = {}

    def strike(self, user, is_busy, jobs, faults):
        trace, was_submitting = self._hosts.shared / "trace", False
        while is_busy():
            time.sleep(0.1)
            self._mend(time.monotonic())
            # Half are in step with the jobs, so that they are spread alike on any machine.
            due = faults / 2 * trace.read_text().count("start") / jobs
            is_new = user.submitting.is_set() and not was_submitting
            was_submitting = user.submitting.is_set()
            if is_new and self.in_submissions < faults / 2:
                time.sleep(self._random.uniform(0.1, 0.9))
                is_inside = user.submitting.is_set()
                self.in_submissions += self._one() and is_inside
            elif self.done.total() - self.in_submissions < due:
                self._one()
        self._mend(float("inf"))

    def _one(self):
        """False if there was nothing of the kind to strike."""
        chance, hosts = self._random, self._hosts
        host = hosts[chance.choice(hosts.names)]
        victims = {
            "ssh": lambda: [one for one in hosts.on_laptop() if _name(one) == "ssh"],
            "agents": lambda: host.running("gpuce stdio"),
            "daemons on the laptop": lambda: [
                one for one in hosts.on_laptop() if _name(one) == "gpuce-daemon"
            ],
            "daemons on hosts": lambda: [one for one in host.running() if _name(one) == "gpuce-daemon"],
            "submit commands": lambda: [
                one for one in hosts.on_laptop("gpuce submit") if _name(one) != "ssh"
            ],
        }
        kind, which, seconds = chance.choice([*victims, "cut", "cut"]), chance.random(), chance.random()
        if kind == "cut":
            link = hosts if which < 0.25 else host
            link.cut()
            self._cut.setdefault(link, time.monotonic() + seconds * LONGEST_CUT)
        elif found := victims[kind]():
            kill([found[int(which * len(found))]])
        else:
            return False
        self.done["links cut" if kind == "cut" else f"{kind} killed"] += 1
        return True

    def _mend(self, now):
        for link in [link for link, until in self._cut.items() if until <= now]:
            link.mend()
            del self._cut[link]


def _name(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process.pid}/comm").read_text().strip()


def prepare(hosts):
    hosts.add("box1", timeout=TIMEOUT)
    hosts.add("box2", timeout=TIMEOUT)
    login = hosts.add("big", "login", on="slurm", timeout=TIMEOUT)
    login.there.configure('[targets.slurm]\npoll_interval = "1s"\n')
    hosts.laptop.write("job.sh", JOB)
    (hosts.shared / "trace").touch()
    (hosts.shared / "trace").chmod(0o666)


def campaign(hosts, options):
    """Prints what was done, and returns the broken promises."""
    user, faults, began = User(hosts, options.seed), Faults(hosts, options.seed), time.monotonic()
    with ThreadPoolExecutor(1) as thread:
        work = thread.submit(user.work, options.jobs)
        faults.strike(user, lambda: not work.done(), options.jobs, options.faults)
    try:
        work.result()
        user.fetch_files()
    except Stuck as error:
        return [str(error)]
    listed, witness = user.listed(), Witness((hosts.shared / "trace").read_text())
    for job in listed:
        if job["state"] == "cancelled":
            job["attempt_history"] = (
                hosts.laptop.show(job["id"])["attempt_history"] if job["attempts"] else []
            )
    usage = {row["target"]: row["jobs"] for row in hosts.laptop.json("usage", "--by", "target")["rows"]}
    for title, counts in (
        ("jobs", Counter(job["state"] for job in listed)),
        ("attempts", Counter(run.place for runs in witness.runs.values() for run in runs)),
        (f"faults, {faults.in_submissions} of them in submissions", faults.done),
    ):
        print(f"{counts.total()} {title}: " + ", ".join(f"{n} {kind}" for kind, n in counts.most_common()))
    print(", ".join(f"{n} {kind}" for kind, n in user.done.items()), f"in {time.monotonic() - began:.0f} s")
    broken = list(broken_promises(user.wishes, witness, listed, usage, hosts.laptop.folder))
    there = {name: hosts[name].there.json("ls", "--all") for name in hosts.names}
    print(sum(job["reason_code"] == GIVEN_BACK for jobs in there.values() for job in jobs), "jobs were moved")
    for name, jobs in there.items():
        if left := [job["id"] for job in jobs if not job["ended_at"]]:
            broken.append(f"{name} is left with its jobs {left}")
    return broken


def keep_evidence(hosts):
    folder = Path(tempfile.mkdtemp(prefix="gpuce-campaign-"))
    shutil.copy(hosts.shared / "trace", folder)
    for name, home in (
        ("laptop", hosts.laptop.home),
        *((name, hosts[name].there.home) for name in hosts.names),
    ):
        subprocess.run(["cp", "-a", home, folder / name], check=False)
    print(f"the trace and the state folders are in {folder}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=500)
    parser.add_argument("--faults", type=int, default=90, help="about how many")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as library:
        Path(library).chmod(0o755)
        with sshd_lab(build_library(Path(library)), slurm=True) as make, contextlib.closing(make()) as hosts:
            prepare(hosts)
            broken = ["it was cut short"]
            try:
                broken = campaign(hosts, options)
            finally:
                if broken:
                    keep_evidence(hosts)
    print("\n".join(broken[:50]) or "no promise was broken")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
