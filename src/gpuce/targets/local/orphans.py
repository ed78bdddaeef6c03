"""How an attempt ends whose shepherd is out of touch.

Its files decide. A receipt ends it. If the daemon can take it, it never started. If its shepherd took it and has
died, its survivors are ended, and it is lost.
"""

from __future__ import annotations

import asyncio
import errno
import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import NotRequired, TypedDict, TypeVar

from gpuce.home import Home
from gpuce.model.attempt import Receipt
from gpuce.model.job import StoredJob
from gpuce.model.life import Ended, NeverStarted, Phase, Started
from gpuce.model.receipts import checked
from gpuce.shepherd import files, undo
from gpuce.shepherd.stopping import Stop
from gpuce.system import owners, tree
from gpuce.system.cgroups import Cgroup
from gpuce.system.interpreter import python_command
from gpuce.targets import workspaces
from gpuce.targets.jobfiles import files_of
from gpuce.targets.target import OpenAttempt, Site

log = logging.getLogger(__name__)

T = TypeVar("T")

BOOT = tree.boot_id()
UNDO_SECONDS = 120
# What a job's owner can bring about with modes, links and special files.
_SPOILT = errno.EACCES, errno.EPERM, errno.EINVAL, errno.ELOOP, errno.ENXIO, errno.ENOTDIR, errno.ENAMETOOLONG


class LocalHandle(TypedDict):
    # The shepherd. Its birth tells it from a later process with the same pid, and is None if it had gone already.
    pid: int
    birth: int | None
    boot: str
    uuids: list[str]
    # Under the system daemon: its start by the monotonic clock, and its cgroup as that was then.
    began: NotRequired[float]
    cgroup: NotRequired[dict[str, str]]
    counters: NotRequired[tuple[float | None, int | None]]
    memory: NotRequired[int | None]


LocalAttempt = OpenAttempt[LocalHandle]


def is_alive(handle: LocalHandle) -> bool:
    return (
        handle["boot"] == BOOT
        and handle["birth"] is not None
        and tree.birth(handle["pid"]) == handle["birth"]
    )


def handle_from_files(job: StoredJob, serial: int, home: Home) -> LocalHandle:
    """For an attempt that the store has lost. Its owner wrote the mark, so it must name a shepherd of theirs."""
    handle, path = LocalHandle(pid=-1, birth=None, boot=BOOT, uuids=[]), files_of(job, home, serial)
    with suppress(OSError):
        taker = files.taker(path)
        if taker and taker.pid and os.stat(f"/proc/{taker.pid}").st_uid == job.submission.owner.uid:
            with open(f"/proc/{taker.pid}/comm") as name:
                if name.read().strip() == "gpuce-shepherd":
                    handle["pid"], handle["birth"] = taker.pid, tree.birth(taker.pid)
    if (
        home.system
        and (cgroup := Cgroup.of_shepherd(handle["pid"], handle["birth"] or 0))
        and cgroup.exists()
    ):
        handle["cgroup"] = cgroup.folders
    return handle


async def ending_of(
    attempt: LocalAttempt, site: Site, just_died: bool, in_touch: Callable[[], bool]
) -> Ended | NeverStarted | None:
    """None once its shepherd is `in_touch` again. After `just_died`, its pid cannot have passed to another."""
    job, path, token = attempt.job, attempt.files, attempt.token
    stop, kill_at = None, inf
    delay, found_none, forged = 0.005, False, False
    while (life := attempt.life) is not None:
        # In this order: a shepherd may write its receipt and exit between the two looks.
        alive = is_alive(attempt.handle)
        try:
            receipt = await _as_owner(job, lambda: files.read_receipt(path, token))
            if receipt and site.home.system and not (alive or forged):
                # A shepherd writes it when the last process has gone. Its owner can write it at any time.
                forged = bool(await asyncio.to_thread(_survivors, attempt, just_died))
            if receipt and not (site.home.system and (alive or forged)):
                return Ended(receipt)
            if attempt.handle["boot"] != BOOT:
                # The mark of a taken attempt may not have reached the disk, so its absence proves nothing.
                return await _lost(attempt, site, "the machine restarted while it ran")
            if await _as_owner(job, lambda: files.void(path)):
                return NeverStarted()
            if life.phase is Phase.OFFERED:
                attempt.report(Started(await _as_owner(job, lambda: files.read_progress(path, token)) or {}))
            if alive and in_touch():
                return None
            just_died = just_died or alive
            if not alive:
                left = await asyncio.to_thread(_survivors, attempt, just_died)
                for complaint in () if left else await asyncio.to_thread(_undo, attempt, site):
                    log.warning("job %d: %s", job.id, complaint)
                # One look can miss a process in the middle of a fork or an exec.
                if found_none and not left:
                    damaged = not forged and await _as_owner(job, lambda: files.has_damaged_receipt(path))
                    mishap = "its receipt is damaged" if damaged else "its shepherd was killed"
                    return await _lost(attempt, site, f"{mishap}, so its exit status is unknown")
                found_none = not left
                if left and stop is None:
                    kill_at = time.monotonic() + job.spec.grace
                    stop = await asyncio.to_thread(Stop, left)
                elif time.monotonic() >= kill_at:
                    tree.send(left, signal.SIGKILL)
                elif stop is not None:
                    await asyncio.to_thread(stop.go_on, left.copy)
        except OSError as error:
            site.reserve.give_up()
            log.warning("cannot settle job %d yet: %s", job.id, error)
            delay = 1
        await asyncio.sleep(delay)
        delay = min(delay * 2, 0.25)
    return None


async def _lost(attempt: LocalAttempt, site: Site, message: str) -> Ended:
    progress = await _as_owner(attempt.job, lambda: files.read_progress(attempt.files, attempt.token))
    known: Receipt = {**site.queue.receipt(attempt.job), **(checked(progress) or {})}
    if attempt.job.spec.snapshot:
        with owners.on_behalf_of(attempt.job.submission.owner.uid):
            known = await asyncio.to_thread(workspaces.after_lost_shepherd, attempt.job, site.home, known)
        if "ended_at" in known:
            return Ended(known)
    return Ended({**known, "cause": "lost", "message": message})


async def _as_owner(job: StoredJob, action: Callable[[], T]) -> T | None:
    """None if its owner has spoilt the job's files, which then tell nothing."""
    try:
        with owners.on_behalf_of(job.submission.owner.uid):
            return await asyncio.to_thread(action)
    except OSError as error:
        if error.errno in _SPOILT:
            return None
        raise


def _survivors(attempt: LocalAttempt, just_died: bool) -> list[int]:
    marked, shepherd = tree.survivors(attempt.token, None), attempt.handle["pid"]
    # A pooled shepherd leads a session. Its number is trusted only if it cannot have passed to another.
    if not attempt.job.spec.foreground and (
        just_died or any(tree.session_of(pid) == shepherd for pid in marked)
    ):
        return tree.survivors(attempt.token, shepherd)
    return marked


def _undo(attempt: LocalAttempt, site: Site) -> list[str]:
    """Notes name code to run, so they are acted on in a process of their owner's."""
    uid = attempt.job.submission.owner.uid
    if not owners.is_other(uid):
        return undo.settle(attempt.token)
    environ = owners.login_environment(uid, site.environ)
    command = [*python_command("gpuce.shepherd.undo"), attempt.token]
    try:
        done = subprocess.run(
            command, env=environ, capture_output=True, timeout=UNDO_SECONDS, **owners.spawn_options(uid)
        )
    except subprocess.TimeoutExpired:
        return [f"clearing up after it took over {UNDO_SECONDS} s, and was given up"]
    return list(done.stdout.decode(errors="replace").splitlines())
