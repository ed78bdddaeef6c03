"""One submission from the requests for several targets. It goes to those that take it."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from gpuce.daemon import bounds
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.ids import IdRanges
from gpuce.model.job import StoredJob, Submission
from gpuce.model.states import FINAL, UNFINISHED, State
from gpuce.queue.queue import Queue
from gpuce.system.slices import in_slices
from gpuce.workspace.layout import some_of

T = TypeVar("T")


async def those_that_take(asked: Mapping[str, Awaitable[T]], refusals: dict[str, GpuceError]) -> dict[str, T]:
    """Asks all targets at once, and adds to `refusals`. If none takes it, that is an error."""
    if len(asked) == 1 and not refusals:
        return {name: await answer for name, answer in asked.items()}
    answers = await _answers(asked, refusals)
    if not answers:
        raise _refusal_by_all(refusals)
    return answers


def left_out(refusals: Mapping[str, GpuceError]) -> list[str]:
    return [f"{name} gets none of it: {_own_words(name, error)}" for name, error in refusals.items()]


def combined(drafts: Sequence[Submission]) -> Submission:
    """The first, with a revision for each of the others."""
    first, *others = drafts
    if not others:
        return first
    places = {first.spec.target: ""}
    for draft in others:
        places[draft.spec.target] = first.revision_to(replace(draft, variables_tag=secrets.token_hex(6)))
    warnings = dict.fromkeys(warning for draft in drafts for warning in draft.warnings)
    return replace(first, places=places, warnings=bounds.first_warnings(list(warnings)))


async def accept(queue: Queue, submission: Submission) -> list[str]:
    """Returns, with remarks for its client, once its targets have what they can take of a stored submission.

    If all refuse it, it is withdrawn.
    """
    refusals: dict[str, GpuceError] = {}
    while True:
        firsts, new = await _first_jobs(queue, submission), dict[str, GpuceError]()
        await _answers({name: queue.targets.get(name).accept(job) for name, job in firsts.items()}, new)
        refusals |= new
        if not new:
            said = [warning for job in firsts.values() if job.life for warning in job.life.warnings]
            return left_out(refusals) + said + await remarks(queue, submission)
        for name in new:
            if not (submission.places and await queue.router.leave(submission, name)):
                return await _give_up(queue, submission, _refusal_by_all(refusals))


async def remarks(queue: Queue, submission: Submission) -> list[str]:
    targets = filter(None, map(queue.targets.if_made, submission.targets))
    return [remark for target in targets for remark in await target.remarks(submission)]


async def _give_up(queue: Queue, submission: Submission, refusal: GpuceError) -> list[str]:
    """Some of its jobs may have been taken before the refusal. It then stays, and only the others end."""
    if not isinstance(refusal, Refused):
        raise refusal
    have_run = FINAL - {State.CANCELLED}
    if not (
        queue.ledger.load.attempts_of_submission[submission.id]
        or queue.store.tallies.any(have_run, submission.id)
    ):
        await queue.cleaner.withdraw(submission)
        raise refusal
    refused, why = IdRanges(), str(refusal).replace("\n", " ")
    async for job in in_slices(queue.unfinished(submission)):
        if job.life is None and not job.attempts:
            queue.ledger.cancel(job, why, "refused")
            refused.update([job.id])
    if not len(refused):
        return []
    return [f"job{'s' * (len(refused) > 1)} {some_of(refused.words())} will not run: {why}"]


async def _answers(asked: Mapping[str, Awaitable[T]], refusals: dict[str, GpuceError]) -> dict[str, T]:
    answers = {}
    for name, answer in zip(
        asked, await asyncio.gather(*asked.values(), return_exceptions=True), strict=True
    ):
        if isinstance(answer, GpuceError):
            refusals[name] = answer
        elif isinstance(answer, BaseException):
            raise answer
        else:
            answers[name] = answer
    return answers


def _refusal_by_all(refusals: Mapping[str, GpuceError]) -> GpuceError:
    if len(set(map(str, refusals.values()))) == 1:
        return next(iter(refusals.values()))
    reasons = [f"On {name}: {_own_words(name, error)}" for name, error in refusals.items()]
    return Refused("\n".join(["no target takes it.", *reasons]))


def _own_words(name: str, error: GpuceError) -> str:
    return str(error).removeprefix(f"{name} refused the job: ")


async def _first_jobs(queue: Queue, submission: Submission) -> dict[str, StoredJob]:
    """By target."""
    if not submission.places:
        return {submission.spec.target: first} if (first := queue.job(submission.id)) else {}
    dealt = {tally.revision for tally in queue.store.tallies.of(submission.id) if tally.state in UNFINISHED}
    # Without a search, so that no target has answered for its jobs before it is asked.
    ready = (queue.store.jobs.first_ready(queue.store.submissions.get(submission.id, one)) for one in dealt)
    offered = (job for job in queue.ledger.open.values() if job.submission.id == submission.id)
    firsts = {
        job.spec.target: job for job in sorted([*filter(None, ready), *offered], key=lambda job: -job.id)
    }
    async for job in in_slices(queue.unfinished(submission)):
        if len(firsts) >= len(dealt):
            break
        firsts.setdefault(job.spec.target, job)
    return {name: firsts[name] for name in submission.places if name in firsts}
