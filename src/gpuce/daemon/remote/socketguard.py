"""Keeping a remote job off the daemon's socket, where it would have all of its account's rights and not its token's."""

from __future__ import annotations

import asyncio
import os
from pathlib import Path

from gpuce.api import calls
from gpuce.model.errors import Forbidden
from gpuce.model.job import StoredJob
from gpuce.queue.queue import Queue
from gpuce.system import owners, tree
from gpuce.targets.local import confinement, orphans

# What would outlast the job, or run where and how its token may not.
_WIDENING = calls.SUBMIT.name, calls.ADD_TOKEN.name


class CallerGone(ConnectionError):
    """The connection is closed with no answer, so a process that has inherited it makes its own and asks again."""


async def refuse_remote_job(queue: Queue, uid: int, pid: int, method: str) -> None:
    """A process outside the daemon's namespace has a `pid` of 0, and is in none of its local jobs."""
    is_user = queue.site.home.system and owners.is_other(uid)
    # It may have been of a job that has ended since it sent its request.
    if is_user and pid and tree.birth(pid) is None:
        raise CallerGone
    own = [job for job in queue.ledger.open.values() if job.submission.owner.uid == uid]
    if not (remote := [job for job in own if job.submission.owner.remote]):
        return
    cgroups = await asyncio.to_thread(_cgroups_of, pid)
    if _in_cgroup_of(queue, remote, cgroups) or (pid and await _descends_from(queue, remote, pid)):
        raise Forbidden(
            "a job that came with a token cannot use the queue's socket; give it a token of its own"
        )
    if not (is_user and method in _WIDENING):
        return
    # A job can have cron start a process for it, and a guest has no other way into the account.
    if guest := next((job for job in remote if job.submission.owner.guest), None):
        raise Forbidden(
            f"job {guest.id} came with a token that this account did not make itself; "
            "until it has ended, the account cannot make tokens, and can submit only with one"
        )
    # A batch system may run a job on this host, where nothing marks its processes that they cannot drop.
    batch = next((job for job in remote if job.id not in queue.targets.local.attempts), None)
    if batch and not (is_login(cgroups, uid) or _in_cgroup_of(queue, own, cgroups)):
        raise Forbidden(
            f"job {batch.id} came with a token, and gpuce cannot tell this process from one of that job's; "
            "until it has ended, make tokens and submit from a login that systemd knows, or submit with a token"
        )


def is_login(cgroups: list[str], uid: int) -> bool:
    """Only systemd can move a process from a batch system's cgroups into its user's slice."""
    return any(path.startswith(f"/user.slice/user-{uid}.slice/") for path in cgroups)


def _cgroups_of(pid: int) -> list[str]:
    try:
        lines = Path(f"/proc/{pid}/cgroup").read_text(errors="replace").split("\n")
    except OSError:
        return []
    return [line.split(":", 2)[-1] for line in lines]


def _in_cgroup_of(queue: Queue, jobs: list[StoredJob], cgroups: list[str]) -> bool:
    attempts = queue.targets.local.attempts
    theirs = filter(None, (confinement.cgroup_of(attempts[job.id]) for job in jobs if job.id in attempts))
    names = {os.path.basename(folder) for cgroup in theirs for folder in cgroup.folders.values()}
    return not names.isdisjoint(map(os.path.basename, cgroups))


async def _descends_from(queue: Queue, jobs: list[StoredJob], pid: int) -> bool:
    """For a job with no cgroup, a container that has its own, and a process that is leaving it as it exits."""
    attempts = queue.targets.local.attempts
    shepherds = [attempts[job.id].handle for job in jobs if job.id in attempts]
    lineage = await asyncio.to_thread(tree.lineage, pid)
    return (
        not lineage
        or not {job.token for job in jobs}.isdisjoint(lineage.values())
        # A job that has killed its shepherd has no ancestor left to tell by.
        or any(one["pid"] in lineage or not orphans.is_alive(one) for one in shepherds)
    )
