"""What a change of options needs besides the ledger: the consent of a target that has the job, and a second record."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gpuce.api.options import OPTIONS, Options, flag
from gpuce.model.errors import Refused
from gpuce.model.ids import IdRanges
from gpuce.model.job import StoredJob, Submission
from gpuce.model.placeholders import names_in
from gpuce.model.states import UNSTARTED
from gpuce.model.units import format_duration
from gpuce.queue import records
from gpuce.system import owners
from gpuce.system.slices import in_slices
from gpuce.targets.target import Target

if TYPE_CHECKING:
    from gpuce.queue.queue import Queue

_ONLY_THE_QUEUES = {name for name, option in OPTIONS.items() if option.change == "always"} - {"time"}


class JobChange(Protocol):
    """What an `update`, or a `retry` with options, asks for."""

    changes: Options

    async def __call__(self, job: StoredJob) -> Submission:
        """Checks it as a submission is checked, and returns the job's submission as it would then be."""


class Updated(NamedTuple):
    # These may take the new options now, and some were taken out of their target's queue for that.
    ready: list[StoredJob]
    taken_back: int
    # These have started, and this is what they cannot take any more.
    too_late: list[StoredJob]
    why: str
    # In a target's own words, why it has not changed some.
    problems: Sequence[str] = ()


async def prepare(
    queue: Queue, jobs: Sequence[StoredJob], before: Submission, after: Submission, asked: Options
) -> Updated:
    """Has the target change or give back the attempts of jobs that all have the options `before`."""
    target = queue.targets.get(before.spec.target)
    if target.is_a_queue:
        ids, problems = await target.update([target.attempts[job.id] for job in jobs if job.life], asked)
        return Updated([job for job in jobs if job.id in ids or job.life is None], 0, [], "", problems)
    needed = _for_the_target(before, after, asked)
    in_place = not needed or (needed == {"time"} and bool(after.spec.time) and target.changes_time_limits)
    unstarted = [job for job in jobs if job.life is not None and job.state in UNSTARTED]
    # A longer time may call for another of the target's queues, which shows in its terms.
    asks_anew = bool(needed) and not (in_place and before.terms == after.terms)
    if unstarted and (asks_anew or _throttle_changes(before, after, target.throttles(unstarted[0]))):
        await queue.take_back(target, [target.attempts[job.id] for job in unstarted])
    taken_back = sum(job.life is None for job in unstarted)
    still_open = [job for job in jobs if job.life is not None]
    if in_place:
        if needed and still_open and after.spec.time:
            await _change_time_limit(queue, target, still_open, after.spec.time)
        return Updated(list(jobs), taken_back, [], "")
    if others := needed - {"time"}:
        why = f"so its {', '.join(map(flag, sorted(others)))} cannot change; cancel it, and retry it so"
    elif after.spec.time:
        why = f"and {target.name} cannot change the time limit of a running job"
    else:
        why = "so its time limit can be changed but not taken away"
    return Updated([job for job in jobs if job.life is None], taken_back, still_open, why)


def _for_the_target(before: Submission, after: Submission, asked: Collection[str]) -> set[str]:
    """The options that differ, less those of which only the queue needs to know."""
    old, new = before.spec, after.spec
    names = {name for name in OPTIONS if getattr(old, name, None) != getattr(new, name, None)}
    # The URLs of `--notify` are in the same file as the variables.
    if "env" in asked and before.variables_tag != after.variables_tag:
        names.add("env")
    logs_are_named = "name" in names_in(f"{old.stdout} {old.stderr}")
    return names - (_ONLY_THE_QUEUES - {"name"} if logs_are_named else _ONLY_THE_QUEUES)


def _throttle_changes(before: Submission, after: Submission, target_throttles: bool) -> bool:
    """Whether jobs that were handed over would not keep to the new `max_running`."""
    old, new = before.spec.max_running or inf, after.spec.max_running or inf
    return new != old if target_throttles else new < old


async def _change_time_limit(
    queue: Queue, target: Target[Any], jobs: list[StoredJob], seconds: float
) -> None:
    drain = queue.site.planned_drains.get(target.name)
    async for job in in_slices(jobs):
        if (started_at := queue.receipt(job).get("started_at")) is None:
            continue
        if seconds > (job.spec.time or seconds):
            if drain and started_at + seconds + job.spec.grace > drain.at:
                raise Refused(f"{target.name} {drain}, so job {job.id} must have ended by then")
        elif seconds <= (ran := time.time() - started_at):
            # Whoever means "so much longer" must not lose the run.
            raise Refused(
                f"job {job.id} has run for {format_duration(ran)} already; --time is its whole limit"
            )
    await target.change_time_limit([target.attempts[job.id] for job in jobs if job.life is not None], seconds)


async def note(queue: Queue, revised: Mapping[tuple[int, str], IdRanges]) -> None:
    """Before the jobs can start, so that a store which loses the change does not show them as they were."""
    if not revised:
        return
    home, latest = queue.site.home, queue.store.revised_up_to

    def write(number: int) -> None:
        for (first_id, revision), ids in revised.items():
            ranges = [(some.start, some.stop) for some in ids.ranges()]
            with suppress(OSError):  # Without it, only a mending is lost.
                records.note_revision(home, first_id, records.Revised(number, revision, ranges))

    latest.set(latest.get() + 1)
    with owners.on_behalf_of(os.geteuid()):
        await asyncio.to_thread(write, latest.get())
