"""Keeping a remote job off the daemon's socket, where it would have all of its account's rights and not its token's."""

from __future__ import annotations

import asyncio

from gpuce.api import calls
from gpuce.model.errors import Forbidden
from gpuce.model.job import StoredJob
from gpuce.queue.queue import Queue
from gpuce.system import tree
from gpuce.targets.local import orphans

# What would outlast the job, or run where and how its token may not.
_WIDENING = calls.SUBMIT.name, calls.ADD_TOKEN.name


async def refuse_remote_job(queue: Queue, uid: int, pid: int, method: str) -> None:
    """A job is known by its processes' ancestors. It could shed those, as through cron, so where the token's holder
    has no other way into the account, all of the account is kept from what matters most.
    """
    jobs = [
        job for job in queue.ledger.open.values() if (one := job.submission.owner).remote and one.uid == uid
    ]
    if not jobs:
        return
    # A process outside the daemon's namespace has no pid here, and is none of its jobs.
    if pid and await _is_within(queue, pid, jobs):
        raise Forbidden(
            "a job that came with a token cannot use the queue's socket; give it a token of its own"
        )
    guest = next((job for job in jobs if job.submission.owner.guest), None)
    if guest and queue.site.home.system and uid != 0 and method in _WIDENING:
        raise Forbidden(
            f"job {guest.id} came with a token that this account did not make itself; "
            "until it has ended, the account cannot make tokens, and can submit only with one"
        )


async def _is_within(queue: Queue, pid: int, jobs: list[StoredJob]) -> bool:
    attempts = queue.targets.local.attempts
    shepherds = [attempts[job.id].handle for job in jobs if job.id in attempts]
    lineage = await asyncio.to_thread(tree.lineage, pid)
    return (
        not lineage
        or not {job.token for job in jobs}.isdisjoint(lineage.values())
        # A job that has killed its shepherd has no ancestor left to tell by.
        or any(one["pid"] in lineage or not orphans.is_alive(one) for one in shepherds)
    )
