"""The fault campaign: two queues share eight stand-in GPUs while their processes are killed at random.

One card is busy, one hot and one lost throughout; outsiders and faults come and go on the others. Stores are
damaged and hosts renamed, as `mishaps.py` describes. Each job writes its own trace and locks its cards, and those
traces are compared with what gpuce reports. As root, the queues belong to two Unix users; renaming needs root.
The seed fixes the jobs and the faults, but not their timing.

    python benchmarks/campaign.py --jobs 10000 --kills 500 --damages 60 --renames 60
    python benchmarks/campaign.py --sabotage twice     # must fail
"""

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks import mishaps  # noqa: E402
from benchmarks.campaign_user import User, at_work  # noqa: E402
from gpuce.devices import claims  # noqa: E402
from gpuce.shepherd import files  # noqa: E402
from gpuce.testing.driver import Driver, eventually  # noqa: E402
from tests.support.jobs import kill, services  # noqa: E402
from tests.support.standin import Standin, build_library  # noqa: E402

# Its arguments are the campaign's folder and the job's number.
JOB = r"""
cd "$0"
echo "start $1 $GPUCE_GPU_INDICES" >> trace
first=${GPUCE_GPU_INDICES%,*} last=${GPUCE_GPU_INDICES#*,}
exec 8< card$first 9< card$last
flock -n 8 && { [ $first = $last ] || flock -n 9; } || echo "overlap $1" >> trace
[ $(($1 % 25)) = 0 ] && sleep 1 || sleep 0.0$(($1 % 7))
echo "end $1" >> trace
exit $(($1 % 4))
"""
BATCH = 25
FAULTS = [{"mem_used": 4096}, {"temp": 97}, {"fail": "*:15"}]
SOUND = {"mem_used": 0, "temp": 35, "fail": None}

# Guarantees to break in a copy of the source: the file, the text, and what takes its place.
SABOTAGE = {
    "twice": ("shepherd/files.py", "return taker(files) == VOID", "return True"),
    "share": ("devices/claims.py", "/{name}", "/{os.getpid()}/{name}"),
    "busy": ("targets/local/cards.py", "if verdict.state == FREE:", "if True:"),
    "status": ("shepherd/supervisor.py", "self._status = status", "self._status = 0"),
    "forget": (
        "queue/recovery.py",
        "await queue.intake.add(record, _missing(queue, record), restored=True)",
        "pass",
    ),
}


class Campaign:
    def __init__(self, folder, seed, environ, program, stack):
        self.random = random.Random(seed)
        self.standin = Standin(build_library(folder), folder)
        self.trace = folder / "trace"
        for path in self.trace, *(folder / f"card{index}" for index in range(8)):
            path.touch()
            path.chmod(0o666)
        self.users = []
        for uid in 54321, 54322:
            (own := folder / str(uid)).mkdir()
            own.chmod(0o777)
            become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
            host = stack.enter_context(mishaps.own_host()) if os.geteuid() == 0 else None
            gpuce = Driver(own, {**self.standin.environ, **environ}, [*host.enter, *become] if host else [])
            gpuce.program = [program] if program else gpuce.program
            self.users.append(User(gpuce, host, seed + uid, JOB))
        self.kills = Counter()
        self.killed_shepherds = set()
        self.spoilt = None
        for index, fault in enumerate(FAULTS):
            self.standin.set(index, **fault)

    def run(self, jobs, kills, planned):
        batches = [range(first, min(first + BATCH, jobs)) for first in range(0, jobs, BATCH)]
        with at_work(self.users, batches) as busy:
            while busy():
                time.sleep(self.random.uniform(0, 0.1))
                # In step with the jobs, so that the faults are spread alike on any machine.
                progress = min(self.trace.read_text().count("start") / (0.8 * jobs), 1)
                if self.kills.total() < kills * progress:
                    self.kill_one()
                planned.keep_up(progress, self.random.choice(self.users))
                if self.random.random() < 0.1:
                    self.spoil_another_card()

    def kill_one(self):
        user, kind = self.random.choice(self.users), self.random.choice(["daemon", "shepherd", "client"])
        if kind == "client" and (clients := list(user.clients)):
            clients[int(self.random.random() * len(clients))].kill()
            self.kills[kind] += 1
        elif found := services(user.gpuce, kind):
            victim = found[int(self.random.random() * len(found))]
            self.killed_shepherds.add(victim.pid if kind == "shepherd" else None)
            kill(victim)
            self.kills[kind] += 1

    def spoil_another_card(self):
        with self.trace.open("a", buffering=1) as trace:
            if self.spoilt is not None:
                print("mending", self.spoilt, file=trace)
                self.standin.set(self.spoilt, **SOUND)
            self.spoilt = self.random.randrange(len(FAULTS), 8)
            self.standin.set(self.spoilt, **self.random.choice(FAULTS))
            print("spoilt", self.spoilt, file=trace)

    def check(self):
        """How many jobs ended in each state, and the broken promises."""
        events = [line.split() for line in self.trace.read_text().splitlines()]
        seen = Counter((kind, int(number)) for kind, number, *_ in events)
        cards = {int(number): rest[0].count(",") + 1 for kind, number, *rest in events if kind == "start"}
        states, broken = Counter(), list(misuse_of_cards(events))
        for user in self.users:
            jobs = {job["id"]: job for job in user.gpuce.json("ls", "--all")}
            states.update(job["state"] for job in jobs.values())
            broken += user.forgetting(jobs)
            for job, number in user.numbers.items():
                if wrong := self.untruth(user, jobs.get(job), number, seen):
                    broken.append(f"job {number} {wrong}")
                elif job in jobs and number in cards and jobs[job]["request"]["gpus"] != cards[number]:
                    broken.append(f"job {number} had {cards[number]} cards, which is not its request")
        return states, broken + self.leftovers()

    def untruth(self, user, job, number, seen):
        if seen["start", number] > 1:
            return f"started {seen['start', number]} times"
        if job is None:
            return None  # `forgetting` has judged that.
        if job["state"] == "cancelled":
            return None if job["id"] in user.cancelled else "was cancelled unasked"
        if job["state"] == "lost":
            marks = user.gpuce.home.glob(f"submissions/**/{job['id']}.*.taken")
            takers = {files.taker(str(mark.with_suffix(""))).pid for mark in marks}
            return None if takers & set(self.killed_shepherds) else "was lost beside its shepherd"
        truth = ("failed" if number % 4 else "succeeded", number % 4) if seen["end", number] else "cut short"
        reported = job["state"], job["exit_code"]
        return None if user.is_told(job, truth) else f"is reported as {reported}, and was {truth}"

    def leftovers(self):
        for user in self.users:
            user.gpuce("daemon", "stop")
        try:
            eventually(lambda: not self.processes(), timeout=30)
        except AssertionError:
            return [f"{process} was left behind" for process in self.processes()]
        names = [uuid + suffix for uuid in self.standin.uuids for suffix in ("", "/next")]
        return [f"the claim {name} was left behind" for name in names if claims.holder(name)]

    def processes(self):
        homes = {str(user.gpuce.home) for user in self.users}
        everything = psutil.process_iter(["environ"])
        return [
            process for process in everything if (process.info["environ"] or {}).get("GPUCE_HOME") in homes
        ]


def misuse_of_cards(events):
    # How many more starts each spoilt card may see: one job may have been on its way when it went bad.
    allowed = dict.fromkeys(map(str, range(len(FAULTS))), 0)
    for kind, subject, *rest in events:
        if kind == "overlap":
            yield f"job {subject} shared a card"
        elif kind == "spoilt":
            allowed[subject] = 1
        elif kind == "mending":
            del allowed[subject]
        elif kind == "start":
            for card in allowed.keys() & rest[0].split(","):
                allowed[card] -= 1
                if allowed[card] < 0:
                    yield f"job {subject} was given card {card}, which was not idle"


def sabotage(name, folder):
    """The variables under which a broken copy of gpuce runs."""
    path, sound, broken = SABOTAGE[name]
    copy = shutil.copytree(ROOT / "src/gpuce", folder / "broken/gpuce")
    source = (copy / path).read_text()
    assert sound in source, f"{path} no longer holds {sound!r}"
    (copy / path).write_text(source.replace(sound, broken))
    return {"PYTHONPATH": str(copy.parent)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=50)
    mishaps.add_options(parser, damages=10, renames=10 if os.geteuid() == 0 else 0)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--program", help="an installed gpuce command to try, in place of this checkout's")
    parser.add_argument("--sabotage", choices=SABOTAGE, help="break this guarantee in a copy of the source")
    options = parser.parse_args()
    if options.renames and os.geteuid() != 0:
        parser.error("only root can rename a host")

    folder = Path(tempfile.mkdtemp(prefix="gpuce-campaign-"))
    folder.chmod(0o755)
    environ = sabotage(options.sabotage, folder) if options.sabotage else {}
    planned = mishaps.Plan(options)
    with ExitStack() as stack:
        campaign = Campaign(folder, options.seed, environ, options.program, stack)
        try:
            campaign.run(options.jobs, options.kills, planned)
            states, broken = campaign.check()
        except BaseException:
            print(f"the traces and logs are in {folder}")
            raise
        finally:
            while left := campaign.processes():
                kill(*left)
    excused = sum((user.excused for user in campaign.users), Counter())
    for title, counts in (
        ("jobs", states),
        ("kills", campaign.kills),
        ("mishaps", planned.done),
        ("excused", excused),
    ):
        print(
            f"{counts.total():,} {title}: " + ", ".join(f"{n:,} {kind}" for kind, n in counts.most_common())
        )
    if broken and not options.sabotage:
        print(f"the traces and logs are in {folder}")
    else:
        shutil.rmtree(folder)
    print("\n".join([f"{len(broken)} broken promises", *broken[:20]]))
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
