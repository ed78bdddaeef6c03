"""A sweep as one row: its counts, why it waits and how long it still needs. It reads only a few of its jobs."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from math import inf
from statistics import fmean, median

from gpuce.api.listing import SweepView
from gpuce.api.types import JobView
from gpuce.daemon.access import Caller
from gpuce.daemon.jobreader import JobReader
from gpuce.daemon.shortjobs import packing_hint
from gpuce.daemon.views import timestamp
from gpuce.model.job import StoredJob, Submission
from gpuce.model.names import sweep_name
from gpuce.model.states import FINAL, State
from gpuce.store.store import Store
from gpuce.system.slices import in_slices

# An estimate rests on so many of the running jobs, and so many that have succeeded.
_SAMPLE = 16
# A sweep is in the first of these that one of its jobs is in.
_MOST_TELLING = (
    *(State.RUNNING, State.SUSPENDED, State.WAITING, State.HELD),
    *(State.FAILED, State.LOST, State.CANCELLED, State.SUCCEEDED),
)


async def sweep_view(reader: JobReader, caller: Caller, submission: Submission) -> SweepView | None:
    """None if it has been purged meanwhile."""
    store, ids = reader.store, submission.ids
    first = store.jobs.first(ids)
    if first is None or (shown := await job_shown(reader, caller, first)) is None:
        return None
    counts, gpus, revisions = Counter[State](), 0, set[str]()
    for tally in store.tallies.of(submission.id):
        counts[tally.state] += tally.jobs
        revisions.add(tally.revision)
        if tally.state is State.RUNNING:
            spec = store.submissions.outline(submission.id, tally.revision).spec
            gpus += tally.jobs * spec.gpus * spec.nodes
    if not counts:
        return None
    targets = await _targets(store, submission, revisions) or [shown["target"]]
    ended_at = store.tallies.last_ending(submission.id) if counts.keys() <= FINAL else None
    running = store.jobs.in_state(State.RUNNING, ids, _SAMPLE, outlines=True)
    waiting = store.jobs.in_state(
        State.WAITING if counts[State.WAITING] else State.HELD, ids, 1, outlines=True
    )
    next_up = await job_shown(reader, caller, waiting[0]) if waiting else None
    seconds_left, at_most = await _estimate(store, caller, range(first.id, ids.stop), counts, running)
    starts = list(filter(None, (_first_start(store, job) for job in (first, *running[:1]))))
    whole = reader.as_seen_by(caller, first) if shown["name"] else None
    return {
        "id": submission.id,
        "name": sweep_name(whole) if whole else "",
        "user": shown["user"],
        "target": shown["target"],
        "targets": targets,
        "host": shown["host"],
        "state": next(filter(counts.get, _MOST_TELLING)).value,
        "stale": any(job.stale for job in (*running, *waiting)),
        "count": counts.total(),
        "counts": {state.value: counts[state] for state in _MOST_TELLING if counts[state]},
        "params": list(shown["params"]),
        "request": shown["request"],
        "gpus_running": gpus,
        "reason": next_up["reason"] if next_up else None,
        "reason_code": next_up["reason_code"] if next_up else None,
        "seconds_left": seconds_left,
        "left_at_most": at_most and seconds_left is not None,
        "hint": packing_hint(store, submission) if caller.owns(first) else None,
        "submitted_at": shown["submitted_at"],
        "started_at": timestamp(min(starts)) if starts else None,
        "ended_at": None if ended_at is None else timestamp(ended_at),
    }


async def _targets(store: Store, submission: Submission, revisions: set[str]) -> list[str]:
    """For a sweep of `--on a,b`, those at which it has jobs."""
    found = set()
    async for revision in in_slices(revisions if submission.places else ()):
        if store.submissions.exists(submission.id):
            found.add(store.submissions.outline(submission.id, revision).spec.target)
    return [name for name in submission.places if name in found]


async def job_shown(reader: JobReader, caller: Caller, outline: StoredJob) -> JobView | None:
    views = [view async for view in reader.views(caller, [outline])]
    return views[0] if views else None


async def seconds_run(store: Store, caller: Caller, job: StoredJob) -> float | None:
    """In all of its attempts, though of another's job only the latest is read. None if it has never started."""
    if not job.attempts:
        return None
    history, now = store.history, time.time()
    receipts = history.each_receipt(job) if caller.may_see(job) else [history.last_receipt(job) or {}]
    spans = [
        max((receipt.get("ended_at") or now) - started_at, 0)
        async for receipt in in_slices(receipts)
        if (started_at := receipt.get("started_at"))
    ]
    return sum(spans) if spans else None


def time_to_finish(
    usual: float, elapsed: Sequence[float], running: int, waiting: int, limit: float = inf
) -> float | None:
    """If a waiting job starts whenever one ends. `elapsed` is of some running jobs. None if only late ones are left."""
    if not waiting and min(elapsed) >= usual:
        return None
    # A job that is late is taken to need as long again as it is late.
    lengths = [max(usual, min(2 * seconds - usual, limit)) for seconds in elapsed]
    remaining = sorted(max(length - seconds, 0) for length, seconds in zip(lengths, elapsed, strict=True))
    if not waiting:
        return remaining[-1]
    # If most are late, those that wait will be too. One straggler holds up only itself.
    each = median(lengths)
    full_rounds, place = divmod(waiting - 1, running)
    last_start = min(remaining[place * len(remaining) // running], each) + full_rounds * each
    return max(last_start + each, remaining[-1])


async def _estimate(
    store: Store, caller: Caller, ids: range, counts: Counter[State], running: list[StoredJob]
) -> tuple[float | None, bool]:
    """The seconds, and whether they rest on the time limit."""
    if not running:
        return None, False
    succeeded: dict[int, StoredJob] = {}
    if counts[State.SUCCEEDED]:
        # The first are a fair sample, since none is missing for being slow. The latest show a drift.
        for part, backwards in (ids, False), (range(ids.start, running[-1].id), True):
            found = store.jobs.near_end(State.SUCCEEDED, part, _SAMPLE // 2, backwards)
            succeeded |= {job.id: job for job in found}
    taken = [await seconds_run(store, caller, job) or 0 async for job in in_slices(succeeded.values())]
    spec = running[0].spec
    # A job that is resumed may run for many times its limit.
    limit = None if spec.resume_on else spec.time
    if (usual := fmean(taken) if taken else limit) is None:
        return None, False
    elapsed = [await seconds_run(store, caller, job) or 0 async for job in in_slices(running)]
    left = time_to_finish(usual, elapsed, counts[State.RUNNING], counts[State.WAITING], limit or inf)
    return left, not taken


def _first_start(store: Store, job: StoredJob) -> float | None:
    receipt = next(store.history.each_receipt(job), None) if job.attempts else None
    return receipt.get("started_at") if receipt else None
