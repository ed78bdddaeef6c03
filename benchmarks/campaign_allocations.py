"""A campaign's packed sweeps: the faults that befall their allocations, and what is promised of those.

It is judged from the jobs' trace and from Slurm's own records, which are in its completion file.
A zeroed page of the store excuses two things: a job may no longer say which allocation it ran in, and the accounts'
count of jobs may be off.
"""

import contextlib
import re
from collections import Counter, defaultdict
from datetime import datetime
from pathlib import PurePath
from typing import NamedTuple

from gpuce.testing.driver import eventually

# For slurm.conf, with a partition `urgent` of a higher tier.
PREEMPTING = "PreemptType=preempt/partition_prio", "PreemptMode=CANCEL"
# Only a submission adds to a sweep's allocations, so they are listed after each.
SBATCH = """#!/bin/sh
/usr/bin/sbatch "$@" || exit
echo $(squeue --me --noheader --array --states=PENDING,RUNNING --format=%Z) >>{listings}
"""
# How Slurm's ending of an allocation is told of the job that it had.
REASON_CODES = {"CANCELLED": "cancelled", "PREEMPTED": "preempted", "TIMEOUT": "timeout"}


class Start(NamedTuple):
    number: int
    allocation: str
    node: str
    shepherd: str


class Record(NamedTuple):
    native_id: str
    state: str
    seconds: float


def starts_in(trace):
    rows = map(str.split, trace.read_text().split("\n")[:-1])
    return [Start(int(row[1]), *row[2:]) for row in rows if row[0] == "start"]


class Allocations:
    """Make it before the user's first command. `on` gives the words that put one of root's commands on a node."""

    def __init__(self, slurm, gpuce, trace, most, on=lambda node: ()):
        self._slurm, self._gpuce, self._trace, self._most, self._on = slurm, gpuce, trace, most, on
        # The ids of those that were harmed, and the node of each that is to be left to its time-out.
        self._struck, self._stopped = set(), {}
        self._listings = gpuce.write("listings", "", 0o666)
        (gpuce.folder / "bin").mkdir()
        gpuce.write("bin/sbatch", SBATCH.format(listings=self._listings), 0o755)
        gpuce.environ["PATH"] = f"{gpuce.folder}/bin:/usr/bin:/bin"

    def strike(self, fault, chance):
        """Whether there was an allocation for it. One that gpuce has yet to see at work may be cancelled too."""
        listed = self._slurm.admin("squeue", "--user=alice", "--noheader", "--array", "--format=%A %i")
        ids = dict(map(str.split, listed.splitlines()))
        at_work = {start.allocation: start for start in starts_in(self._trace) if start.allocation in ids}
        if fault == "scancel":
            if not (candidates := sorted(set(ids.values()) - self._struck)):
                return False
            native_id = chance.choice(candidates)
            self._slurm.admin("scancel", native_id, check=False)
            self._struck.add(native_id)
            return True
        if not (unharmed := sorted(one for key, one in at_work.items() if ids[key] not in self._struck)):
            return False
        victim = chance.choice(unharmed)
        if fault == "preemption":
            if victim.node in map(self._stopped.get, ids.values()):
                return False
            urgent = "--partition=urgent", f"--nodelist={victim.node}", "--exclusive", "--mem=0"
            self._slurm.admin("sbatch", *urgent, "--output=/dev/null", "--chdir=/", "--wrap=true")
            return True
        # One that was not stopped would end by itself, long before Slurm next looks at its time limits.
        line = f"kill -{'STOP' if fault == 'time-out' else 'KILL'} {victim.shepherd} && echo hit"
        if not self._slurm.admin(*self._on(victim.node), "sh", "-c", line, check=False):
            return False
        self._struck.add(native_id := ids[victim.allocation])
        if fault == "time-out":
            self._stopped[native_id] = victim.node
            self._slurm.admin("scontrol", "update", f"JobId={native_id}", "EndTime=now+5", check=False)
        return True

    def untruths(self, user, jobs, cut_short, seconds):
        """`jobs` has each by its number. Those `cut_short` are not shown as they ended, nor as the user cancelled."""
        eventually(lambda: not self._slurm.admin("squeue", "--noheader"), "the allocations to end")
        records = self._records()
        print(f"allocations: {dict(Counter(record.state for record in records.values()))}")
        yield from self._overcrowding()
        ran_in = {start.number: records[start.allocation].native_id for start in starts_in(self._trace)}
        for number, native_id in ran_in.items():
            if user.has_lost_a_page and jobs[number]["native_id"] is None:
                user.excused["allocations' ids on a zeroed page"] += 1
            elif jobs[number]["native_id"] != native_id:
                yield f"job {number} ran in {native_id}, and is shown in {jobs[number]['native_id']}"
        yield from self._needless_losses({one: jobs[one] for one in cut_short}, ran_in, records, seconds)
        yield from self._wrong_charges(records.values())
        counted = self._gpuce.json("usage")["total"]["jobs"]
        taken = sum(job["started_at"] is not None for job in jobs.values())
        if counted != taken and not user.has_lost_a_page:
            yield f"the accounts have {counted} jobs, of {taken} that started"
        if left := self._slurm.admin("pgrep", "-a", "-u", "alice", "-f", "shepherd.pyz", check=False):
            yield f"shepherds are left: {left}"

    def _records(self):
        """Of the user's allocations that started, by Slurm's number for each."""
        path = re.search(r"JobCompLoc += (.*)", self._slurm.admin("scontrol", "show", "config"))[1]
        home, records = self._gpuce.environ["GPUCE_HOME"], {}
        for line in self._slurm.admin("cat", path).splitlines():
            row = dict(word.split("=", 1) for word in line.split() if "=" in word)
            if row["WorkDir"].startswith(home) and row["NodeList"] not in ("", "(null)"):
                in_array = "ArrayTaskId" in row and f"{row['ArrayJobId']}_{row['ArrayTaskId']}"
                lasted = datetime.fromisoformat(row["EndTime"]) - datetime.fromisoformat(row["StartTime"])
                records[row["JobId"]] = Record(
                    in_array or row["JobId"], row["JobState"], lasted.total_seconds()
                )
        return records

    def _overcrowding(self):
        listings = self._listings.read_text().splitlines()
        # A batch's folder is in its sweep's.
        sweeps = (Counter(PurePath(folder).parent for folder in one.split()) for one in listings)
        counts = [count for one in sweeps for count in one.values()]
        if max(counts, default=0) != self._most:
            yield f"a sweep with --pack {self._most} had up to {max(counts, default=0)} allocations at once"

    def _needless_losses(self, jobs, ran_in, records, seconds):
        last_in, lost = {native_id: number for number, native_id in ran_in.items()}, defaultdict(list)
        for number, job in jobs.items():
            lost[ran_in.get(number, job["native_id"])].append(number)
        # A shepherd may be killed after it has made a job's mark, and before it has signed that.
        unsigned = {number: jobs[number]["reason_code"] for number in lost.pop(None, ())}
        if len(unsigned) > len(self._struck - lost.keys()) or set(unsigned.values()) - {"lost"}:
            yield f"these jobs ended in no allocation: {unsigned}"
        by_id = {record.native_id: record for record in records.values()}
        for native_id, numbers in lost.items():
            record, job = by_id.get(native_id), jobs[numbers[0]]
            told = f"job {numbers[0]} is reported as {job['state'], job['exit_code'], job['reason']}"
            # It may reach its own --pack-time, of which Slurm knows only the minutes.
            ran_out = record and job["reason_code"] == "timeout" and record.seconds >= seconds - 1
            code = record and REASON_CODES.get(record.state, "lost")
            if not record or not (native_id in self._struck or record.state == "PREEMPTED" or ran_out):
                yield f"{told}, and no harm came to its allocation {record}"
            elif len(numbers) > 1 or (numbers[0] in ran_in and numbers[0] != last_in[native_id]):
                yield f"{record} cost the jobs {numbers}, and the last that it started was {last_in.get(native_id)}"
            elif job["native_id"] and not ran_out and job["reason_code"] != code:
                yield f"{told}, and its allocation was {record}"

    def _wrong_charges(self, records):
        def runs():
            listing = self._gpuce.json("usage", "correct", "--on", "slurm")
            assert listing["found"] == len(listing["runs"]), "there are too many allocations to list"
            return [entry["run"] for entry in listing["runs"]]

        # A daemon charges the last of them at its next poll.
        expected = {record.native_id: record.seconds for record in records}
        with contextlib.suppress(AssertionError):
            eventually(lambda: self._gpuce("ls") and expected.keys() <= {run["id"] for run in runs()})
        charged = defaultdict(list)
        for run in runs():
            charged[run["id"]].append(round(run["ended_at"] - run["started_at"]))
        for native_id in sorted(expected.keys() | charged.keys()):
            if charged[native_id] != [expected.get(native_id)]:
                yield f"{native_id} lasted {expected.get(native_id)} s, and is charged for {charged[native_id]}"
