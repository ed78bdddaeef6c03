"""Cancel, hold, release, suspend, resume, retry and purge."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict

from gpuce.api.calls import Verb
from gpuce.api.types import Changed
from gpuce.daemon.selection import Selection
from gpuce.daemon.site import Targets
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.ids import to_ranges
from gpuce.model.job import Job
from gpuce.model.states import FINAL, UNFINISHED, VERBS, State
from gpuce.store.ledger import Ledger

# States in which there is nothing left for a command to do, so that repeating it is no error.
_ALREADY = {
    "cancel": FINAL,
    "hold": {State.HELD},
    "release": UNFINISHED,
    "suspend": {State.SUSPENDED},
    "resume": {State.RUNNING},
}
_MAX_PROBLEMS = 10


async def control(targets: Targets, verb: Verb, selection: Selection, asked_at: float) -> Changed:
    """Acts on the jobs that the verb applies to. A job that was named, and is not one, is a problem."""
    ledger = targets.site.ledger
    changed: list[int] = []
    problems: list[str] = []
    at_targets: dict[str, list[Job]] = defaultdict(list)
    for count, job in enumerate(selection.jobs(), 1):
        if count % 500 == 0:
            await asyncio.sleep(0)
        try:
            if ledger.jobs.get(job.id) is not job:
                continue
            if verb == "retry" and _retried_since(ledger, job, asked_at):
                changed.append(job.id)  # Done already, by a daemon that died before it could say so.
            elif job.state not in VERBS[verb]:
                if job.id in selection.named and job.state not in _ALREADY.get(verb, ()):
                    raise Refused(_wrong_state(verb, job))
            elif job.open:
                if verb == "cancel":
                    ledger.cancel(job)
                at_targets[job.spec.target].append(job)
            else:
                _act(ledger, verb, job)
                changed.append(job.id)
        except Refused as error:
            problems.append(str(error))
    for name, jobs in at_targets.items():
        try:
            await targets.get(name).control(verb, jobs)
            changed += [job.id for job in jobs]
        except GpuceError as error:
            problems.append(str(error))
    return {"changed": to_ranges(changed), "count": len(changed), "problems": problems[:_MAX_PROBLEMS]}


def _retried_since(ledger: Ledger, job: Job, asked_at: float) -> bool:
    # An event in the future is an old one, from before the clock was set back.
    return any(event == "retry" and asked_at <= at <= time.time() for at, event in ledger.events(job))


def _act(ledger: Ledger, verb: str, job: Job) -> None:
    """On a job that has no open attempt."""
    if verb == "cancel":
        ledger.cancel(job)
    elif verb == "hold":
        ledger.move(job, State.HELD, "held on request", "held")
    elif verb == "release":
        ledger.move(job, State.WAITING)
    elif verb == "purge":
        ledger.purge(job)
    elif job.spec.foreground:
        raise Refused(f"job {job.id} ran in the foreground; start it again with `gpuce run`")
    else:
        ledger.retry(job)


def _wrong_state(verb: str, job: Job) -> str:
    remedy = {
        ("hold", State.RUNNING): "; `gpuce suspend` pauses a running job",
        ("suspend", State.WAITING): "; `gpuce hold` keeps a waiting job back",
    }.get((verb, job.state), "; cancel it first" if verb == "purge" else "")
    return f"cannot {verb} job {job.id}: its state is {job.state}, not {' or '.join(sorted(VERBS[verb]))}{remedy}"
