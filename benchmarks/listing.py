"""What a thousand times the jobs cost `ls`, and the call behind the page's first screen.

python benchmarks/listing.py
"""

import asyncio
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.local_queue import seconds
from gpuce.api import calls
from gpuce.connections.local import SocketConnection
from gpuce.home import Home
from gpuce.model.job import EDITION, JobSpec, Principal, StoredJob, Submission
from gpuce.model.states import State
from gpuce.store.store import Store
from gpuce.store.submissions import Key
from gpuce.testing.driver import Driver
from tests.support.terminal import lines_on_terminal

SIZES = 100, 100_000
ROUNDS = 11
SPEC = JobSpec(command=("python", "train.py", "--seed", "{seed}"))


async def fill(gpuce, total, each, state):
    """Writes submissions of `each` jobs straight into the store. Those that wait are kept back by a drain."""
    home = Home(gpuce.environ)
    home.create()
    store, now = Store(home.store, sys.exit), time.time()
    for first in range(1, total + 1, each):
        submission = Submission(
            id=first,
            count=each,
            sweep=each > 1,
            owner=Principal(os.getuid()),
            spec=SPEC,
            submitted_at=now,
            tag="t",
            edition=EDITION,
        )
        store.submissions.add(submission, Key(str(first), ""))
        store.submissions.set_whole(first, True)
        jobs = [
            StoredJob(
                id=number, submission=submission, name="train.py", params={"seed": str(number)}, state=state
            )
            for number in submission.ids
        ]
        for job in jobs if state is State.SUCCEEDED else ():
            job.attempts, job.serial, job.ended_at = 1, 1, now
            receipt = {"started_at": now - 60, "ended_at": now, "exit_code": 0, "result": {"acc": 1 / job.id}}
            store.history.keep_receipt(job, 1, receipt)
        store.jobs.add(jobs)
    store.next_id.set(total + 1)
    store.compared_up_to.set(total + 1)
    store.drains.set({"local": "for the benchmark"})
    store.database.close()


def stored(state, as_sweep):
    return lambda gpuce, total: asyncio.run(fill(gpuce, total, total if as_sweep else 1, state))


def under_way(gpuce, total):
    """Its time left is worked out, so some of its jobs really run."""
    gpuce("submit", "--param", f"n=1..{total}", "--", "sh", "-c", "test {n} -le 20 || exec sleep 1000")
    gpuce.reach(22, "running")


CASES = {
    "a sweep under way": under_way,
    "a sweep that has ended": stored(State.SUCCEEDED, as_sweep=True),
    "single jobs that wait": stored(State.WAITING, as_sweep=False),
    "single jobs that have ended": stored(State.SUCCEEDED, as_sweep=False),
}
MEASURES = {
    "ls on a terminal": lambda gpuce, connection: lines_on_terminal(gpuce, "ls"),
    "ls in a pipe": lambda gpuce, connection: gpuce("ls"),
    "the listing call": lambda gpuce, connection: find(connection),
    "the same for failed jobs": lambda gpuce, connection: find(connection, states=["failed"]),
    "a name that no job has": lambda gpuce, connection: find(connection, search="nothing"),
}


def find(connection, **wanted):
    return connection.call(calls.LISTING, calls.listing_params(calls.job_filter(**wanted)))


def compare(prepare):
    """Both queues are there at once and take turns, so that the machine's load falls on both alike."""
    with ExitStack() as stack:
        queues = []
        for size in SIZES:
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="gpuce-benchmark-", dir="/var/tmp")
            )
            gpuce = Driver(Path(folder), {"GPUCE_PRETEND": "2"})
            stack.callback(stop, gpuce)
            prepare(gpuce, size)
            connection = stack.enter_context(SocketConnection({**os.environ, **gpuce.environ}))
            assert sum(find(connection)["counts"].values()) == size
            queues.append((gpuce, connection))
        for what, measure in MEASURES.items():
            rounds = [[seconds(measure, *queue) for queue in queues] for _ in range(ROUNDS)]
            few, many = map(median, zip(*rounds, strict=True))
            print(
                f"  {what:28}{few * 1000:10.1f} ms{many * 1000:10.1f} ms{many / few:7.2f} times", flush=True
            )


def stop(gpuce):
    """Cancelling the jobs that only wait would take longer than all the rest."""
    gpuce("drain", "local")
    if running := [job["id"] for job in gpuce.json("ls", "--state", "running")]:
        gpuce("cancel", *running)
        gpuce("wait", *running, status=None)
    gpuce("daemon", "stop")


def main():
    for case, prepare in CASES.items():
        print(f"{case:30}{SIZES[0]:13,}{SIZES[1]:13,}")
        compare(prepare)


if __name__ == "__main__":
    main()
