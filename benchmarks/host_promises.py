"""What the campaign over SSH asks of gpuce, judged by what the jobs themselves have written.

Jobs and the user append to one trace, so its order is the order of events:

    start NUMBER ATTEMPT ID MACHINE CARDS VERSION WORD
    end NUMBER ATTEMPT STATUS
    overlap NUMBER                  one of its cards was in use
    held, updated NUMBER            once gpuce has acknowledged that
    releasing NUMBER                before the user first asks for that
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path

# Its arguments are the folder that all machines share, and the job's number.
JOB = r"""
trace=$1/trace number=$2 attempt=$GPUCE_ATTEMPT machine=$(uname -n)
cards=${SLURM_JOB_GPUS:-$GPUCE_GPU_INDICES} node=${SLURMD_NODENAME:-$machine}
echo "start $number $attempt $GPUCE_JOB_ID $machine $cards $(cat version) ${WORD:-plain}" >>"$trace"
first=${cards%,*} last=${cards#*,}
exec 8>>"$1/$node.$first" 9>>"$1/$node.$last"
flock -n 8 && { [ $first = $last ] || flock -n 9; } || echo "overlap $number" >>"$trace"
[ $machine != box2 ] || sleep 1  # So that its jobs are moved to the others.
for line in 1 2 3; do
    echo "$number $attempt $line"
    [ $((number % 20)) = 0 ] && sleep 3 || sleep 0.$((number % 6))
done
echo "$number $attempt" >&2
echo "$number $attempt" >"made.$number.$attempt"
echo "{\"made\": \"$number.$attempt\"}" >"$GPUCE_RESULT"
status=0
[ $((number % 7)) != 3 ] || [ $attempt != 1 ] || status=3
[ $((number % 31)) != 5 ] || status=5
echo "end $number $attempt $status" >>"$trace"
exit $status
"""
# By the names that the machines give themselves.
PLACES = {"box1": "box1", "box2": "box2", "head": "big"}


@dataclass
class Wish:
    """What the user has asked of one job, which gpuce has acknowledged under this id."""

    id: int
    number: int
    # The number of its submission's first job, which the project's file `version` held then.
    version: int
    places: list[str]
    gpus: int = 1
    retries: int = 0
    max_running: int | None = None
    # Numbers of jobs.
    after: list[int] = field(default_factory=list)
    after_any: list[int] = field(default_factory=list)
    # These were asked for, whatever came of it.
    cancelled: bool = False
    updated: bool = False
    # How many attempts it had had when the user queued it again.
    retried_after: int = 0


@dataclass
class Run:
    """One start of a job. `began` and `ended` are lines of the trace."""

    began: int
    attempt: int
    id: int
    place: str
    gpus: int
    version: int
    word: str
    ended: int | None = None
    status: int | None = None


class Witness:
    def __init__(self, trace):
        self.runs = defaultdict(list)
        # The lines of the other events, by their kind and their job's number.
        self.marks = {}
        for line, (kind, number, *rest) in enumerate(map(str.split, trace.splitlines())):
            runs = self.runs[int(number)]
            if kind == "start":
                attempt, job, machine, cards, version, word = rest
                gpus = cards.count(",") + 1
                runs.append(Run(line, int(attempt), int(job), PLACES[machine], gpus, int(version), word))
            elif kind == "end":
                run = next(run for run in runs if run.attempt == int(rest[0]) and run.ended is None)
                run.ended, run.status = line, int(rest[1])
            else:
                self.marks.setdefault((kind, int(number)), line)

    def since(self, kind, number, until=None):
        """The job's runs that began after that mark, and before the other."""
        never = float("inf")
        first, last = self.marks.get((kind, number), never), self.marks.get((until, number), never)
        return [run for run in self.runs[number] if first < run.began < last]


def broken_promises(wishes, witness, listed, usage, project):
    """`wishes` are by number, and `usage` has the count for each target.

    `listed` is what `ls` gives, with the `attempt_history` of each cancelled job.
    """
    jobs, ids = {job["id"]: job for job in listed}, {wish.id for wish in wishes.values()}
    yield from (f"id {job} was never acknowledged" for job in jobs.keys() - ids)
    if len(ids) < len(wishes):
        yield "an id was given out twice"
    states = {number: jobs[wish.id]["state"] for number, wish in wishes.items() if wish.id in jobs}
    for number, wish in wishes.items():
        faults = ["was forgotten"]
        if job := jobs.get(wish.id):
            runs = witness.runs[number]
            faults = [
                *_in_starting(wish, runs, witness),
                *_in_waiting(wish, runs, witness, states),
                *_in_reporting(wish, runs, job, states),
                *_in_fetching(wish, runs, job, project),
            ]
        yield from (f"job {wish.id} (number {number}) {fault}" for fault in faults)
    yield from _in_throttling(wishes, witness)
    yield from _in_usage(wishes, witness, jobs, usage)


def _in_starting(wish, runs, witness):
    if (attempts := [run.attempt for run in runs]) != list(range(1, len(runs) + 1)):
        yield f"started as the attempts {attempts}, on {[run.place for run in runs]}"
    if len(runs) > wish.retried_after + wish.retries + 1:
        yield f"started {len(runs)} times"
    if any(not run.status or run.ended > later.began for run, later in pairwise(runs)):
        yield "started again before it had failed"
    if ("overlap", wish.number) in witness.marks:
        yield "shared a card"
    if witness.since("held", wish.number, until="releasing"):
        yield "started while it was held"
    if any(run.word != "updated" for run in witness.since("updated", wish.number)):
        yield "started without its update"
    for run in runs:
        gpus = 3 - wish.gpus if wish.updated and run.word == "updated" else wish.gpus
        if (run.id, run.version, run.gpus) != (wish.id, wish.version, gpus) or run.place not in wish.places:
            yield f"is {wish}, and started as {run}"


def _in_waiting(wish, runs, witness, states):
    for other in (*wish.after, *wish.after_any) if runs else ():
        theirs = witness.runs[other]
        if any(max(run.began, run.ended or 0) > runs[0].began for run in theirs):
            yield f"started before number {other} had ended"
        elif other in wish.after and states.get(other) != "succeeded":
            yield f"started although number {other} did not succeed"


def _in_reporting(wish, runs, job, states):
    told = job["state"], job["exit_code"], job["reason"]
    if job["stale"]:
        yield "is still stale"
    # A cancel may stop an attempt before its first line.
    if job["attempts"] - len(runs) not in ((0, 1) if job["state"] == "cancelled" else (0,)):
        yield f"is reported with {job['attempts']} attempts, and had {len(runs)}"
    elif runs and job["attempts"] == len(runs) and job["target"] != runs[-1].place:
        yield f"is reported on {job['target']}, and ran on {runs[-1].place}"
    if job["state"] == "cancelled":
        is_let_down = any(states.get(other) != "succeeded" for other in wish.after)
        if not (is_let_down if job["reason_code"] == "dependency" else wish.cancelled):
            yield f"was cancelled unasked: {job['reason']}"
    elif not runs or runs[-1].status is None:
        yield f"is reported as {told}, and never ran to its end"
    elif told[:2] != ("failed" if runs[-1].status else "succeeded", runs[-1].status):
        yield f"is reported as {told}, and exited with {runs[-1].status}"
    elif runs[-1].status and len(runs) <= wish.retried_after + wish.retries and not wish.cancelled:
        yield "failed with retries left"


def _in_fetching(wish, runs, job, project):
    def lines(runs):
        return "".join(f"{wish.number} {run.attempt} {line}\n" for run in runs for line in (1, 2, 3))

    stdout, stderr = _text(job["stdout_path"]), _text(job["stderr_path"])
    if not (stdout.startswith(lines(run for run in runs if run.ended)) and lines(runs).startswith(stdout)):
        yield f"has the log {stdout!r} after {len(runs)} attempts"
    if runs and job["state"] != "cancelled":
        last = runs[-1].attempt
        if stderr != "".join(f"{wish.number} {run.attempt}\n" for run in runs):
            yield f"has the error log {stderr!r} after {len(runs)} attempts"
        if job["result"] != {"made": f"{wish.number}.{last}"}:
            yield f"has the result {job['result']}"
        if _text(project / f"made.{wish.number}.{last}") != f"{wish.number} {last}\n":
            yield "made a file that did not come back"


def _in_throttling(wishes, witness):
    steps = defaultdict(list)
    for number, wish in wishes.items():
        for run in witness.runs[number] if wish.max_running else ():
            steps[wish.version] += [(run.began, 1), (run.ended or run.began + 0.5, -1)]
    for first, changes in steps.items():
        if (most := max(accumulate(step for _, step in sorted(changes)))) > wishes[first].max_running:
            yield f"the sweep of job {wishes[first].id} ran {most} jobs at once"


def _in_usage(wishes, witness, jobs, usage):
    started = Counter(run.place for runs in witness.runs.values() for run in runs)
    for wish in wishes.values():
        if (job := jobs.get(wish.id)) and job["state"] == "cancelled":
            unseen = job["attempt_history"][len(witness.runs[wish.number]) :]
            started.update(job["target"] for attempt in unseen if attempt["started_at"])
    if started != Counter(usage):
        yield f"usage counts {usage}, and these attempts started: {dict(started)}"


def _text(path):
    return Path(path).read_text() if path and Path(path).exists() else ""
