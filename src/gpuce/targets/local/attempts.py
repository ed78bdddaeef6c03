"""Local attempts, from the order to the receipt, whatever dies on the way.

An attempt is committed before its order is sent. When its shepherd is out of touch, its files decide:
a receipt ends it; if the daemon can take it, it never started; and if its shepherd took it and died,
its survivors are ended and it is lost.
"""

from __future__ import annotations

import asyncio
import contextvars
import errno
import logging
import signal
import subprocess
import time
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, TypeVar

from gpuce.connections.channel import Channel
from gpuce.devices import claims
from gpuce.model.attempt import Receipt
from gpuce.model.device import Device, Grant, Reading
from gpuce.model.job import Job
from gpuce.model.states import FINAL, State
from gpuce.shepherd import files, undo
from gpuce.shepherd.stopping import Stop
from gpuce.system import owners, tree
from gpuce.system.interpreter import python_command
from gpuce.targets.local.fairshare import FairShare
from gpuce.targets.local.shepherds import Pool, Shepherd
from gpuce.targets.orders import files_of, order_for
from gpuce.targets.target import Site

log = logging.getLogger(__name__)
T = TypeVar("T")
_UNDO_SECONDS = 120
# What a job's owner can bring about with modes, links and special files.
_SPOILT = errno.EACCES, errno.EPERM, errno.EINVAL, errno.ELOOP, errno.ENXIO, errno.ENOTDIR, errno.ENAMETOOLONG


class Attempts:
    """`released` is called with the UUIDs of the devices that an attempt has left."""

    def __init__(self, site: Site, released: Callable[[list[str]], None]) -> None:
        self.pool = Pool(site, self._heard)
        self.fair_share = FairShare(site)
        self.running: dict[int, Job] = {}
        # The shepherd that is in touch about a job. Behind `gpuce run`, there is one before the job starts.
        self.shepherds: dict[int, Shepherd] = {}
        # Why nothing is started for the moment, and until when.
        self.pause: tuple[str, float] = ("", -inf)
        self._site = site
        self._ledger = site.ledger
        self._released = released
        self._boot = tree.boot_id()
        self._inquests: set[asyncio.Task[None]] = set()

    def recover(self, job: Job) -> None:
        self.running[job.id] = job
        self._hold_inquest(job, witnessed=False)

    def start(
        self,
        job: Job,
        devices: list[Device],
        readings: list[Reading],
        grant: Grant,
        held: list[claims.Claim],
    ) -> None:
        shepherd = self.shepherds[job.id] if job.spec.foreground else self.pool.take(job.submission.owner.uid)
        shepherd.job, self.shepherds[job.id], self.running[job.id] = job.id, shepherd, job
        now = time.time()
        uuids = [device.uuid for device in devices]
        handle = {"pid": shepherd.pid, "birth": shepherd.birth, "boot": self._boot, "uuids": uuids, "at": now}
        started: Receipt = {
            "node": self._site.home.instance.partition("+")[0],
            "started_at": now,
            "devices": [{"index": one.index, "uuid": one.uuid, "model": one.model} for one in devices],
        }
        self._ledger.begin(job, handle, started)
        order = order_for(job, self._site.home, self._site.settings)
        order["devices"] = [device.to_json() for device in devices]
        order["readings"] = [reading.counters() for reading in readings]
        order["grant"] = grant.to_json()
        if job.spec.foreground:
            order["stdout"] = job.spec.stdout and order["stdout"]
            order["stderr"] = job.spec.stderr and order["stderr"]

        def send() -> None:
            shepherd.tell("run", held, order=order)
            claims.release(held)

        self._ledger.database.after_commit(send)

    def instruct(self, job: Job) -> None:
        """Tells its shepherd what is wanted now. One that is out of touch is told when it attaches."""
        if shepherd := self.shepherds.get(job.id):
            verb = "cancel" if job.cancelling else "suspend" if job.state is State.SUSPENDED else "resume"
            self._ledger.database.after_commit(lambda: shepherd.tell(verb))

    def attach(self, channel: Channel, pid: int, job: Job | None, token: str | None, said: list[Any]) -> None:
        """A shepherd that this daemon did not start: an earlier daemon's, or one behind `gpuce run`."""
        shepherd = self.pool.adopt(channel, pid)
        runs_it = job is not None and job.id in self.running and token == job.token
        awaits_it = job is not None and job.spec.foreground and job.state not in FINAL
        if job is not None and (other := self.shepherds.get(job.id)) and other.pid != pid:
            awaits_it = False  # A second `gpuce run` with the same key only waits for the first one's job.
        if job is None or not (runs_it or awaits_it):
            shepherd.tell("leave")
            return
        shepherd.job, self.shepherds[job.id] = job.id, shepherd
        if runs_it:
            self.instruct(job)
        elif job.id in self.running:
            self._hold_inquest(job, witnessed=False)
        for message in said:
            self._heard(shepherd, message)
        self._released([])

    def changed(self, job: Job) -> None:
        if job.state in FINAL and job.spec.foreground and (shepherd := self.shepherds.pop(job.id, None)):
            shepherd.job = None
            self._ledger.database.after_commit(lambda: shepherd.tell("leave"))

    def _heard(self, shepherd: Shepherd, message: Any) -> None:
        job = None if shepherd.job is None else self._ledger.jobs.get(shepherd.job)
        if message is None:
            if job is not None and self.shepherds.get(job.id) is shepherd:
                del self.shepherds[job.id]
                if job.id in self.running:
                    self._hold_inquest(job, witnessed=True)
                elif job.state not in FINAL:
                    self.abandon(job)
            return
        if job is not None and job.id in self.running:
            if message.get("ended") == job.token:
                self._close(job, message["receipt"])
            elif message.get("declined") == job.token and self._is_owners_fault(job):
                self._lose(job, f"cannot create the job's files: {message['why']}")
            elif message.get("declined") == job.token:
                self._site.room.give_up_reserve()
                self._pause(f"cannot create the job's files: {message['why']}")
                self._close(job, None)
        if message.get("confirm"):
            self._ledger.database.after_commit(lambda: shepherd.tell("stored"))
        elif self.shepherds.get(shepherd.job or 0) is not shepherd:
            self.pool.give_back(shepherd)

    def _is_owners_fault(self, job: Job) -> bool:
        """One user's folder or disk quota must not pause everyone's queue."""
        return owners.is_other(job.submission.owner.uid) and self._site.room.enough()

    def abandon(self, job: Job) -> None:
        self._ledger.cancel(job, "the `gpuce run` that waited for it has gone")

    def _close(self, job: Job, receipt: Receipt | None) -> None:
        """Without a receipt, the attempt never started."""
        uuids = job.handle["uuids"]
        self.fair_share.charge(job)
        del self.running[job.id]
        if not job.spec.foreground:
            self.shepherds.pop(job.id, None)
        if receipt is None:
            self._ledger.void(job)
        else:
            self._ledger.finish(job, receipt)
        self._released(uuids)

    def _pause(self, reason: str) -> None:
        log.warning("starting no job for a second: %s", reason)
        self.pause = reason, time.monotonic() + 1

    def _hold_inquest(self, job: Job, witnessed: bool) -> None:
        """`witnessed` says that the shepherd was alive a moment ago, so its pid has not been reused."""
        task = asyncio.create_task(self._inquest(job, job.token, witnessed), context=contextvars.Context())
        self._inquests.add(task)
        task.add_done_callback(self._inquests.discard)

    async def _inquest(self, job: Job, token: str, witnessed: bool) -> None:
        path, handle = files_of(job, self._site.home), job.handle
        rebooted = handle["boot"] != self._boot
        stop, kill_at = None, inf
        delay = 0.005
        found_none = False
        while job.id in self.running and job.token == token:
            # In this order: a shepherd may write its receipt and exit between the two looks.
            alive = (
                not rebooted and handle["birth"] is not None and tree.birth(handle["pid"]) == handle["birth"]
            )
            try:
                if receipt := _as_owner(job, partial(files.read_receipt, token=token), path):
                    return self._close(job, receipt)
                if rebooted:
                    # The mark of a taken attempt may not have reached the disk, so its absence proves nothing.
                    return self._lose(job, "the machine restarted while it ran")
                if _as_owner(job, files.void, path):
                    if witnessed:
                        self._pause("a shepherd died before it took its job; see the daemon's log")
                    return self._close(job, None)
            except OSError as error:
                self._site.room.give_up_reserve()
                log.warning("cannot settle job %d yet: %s", job.id, error)
                delay = 1
            else:
                if alive and job.id in self.shepherds:
                    return None
                witnessed = witnessed or alive
                if not alive:
                    left = await asyncio.to_thread(_survivors, job, token, handle["pid"], witnessed)
                    for complaint in () if left else await asyncio.to_thread(self._undo, job, token):
                        log.warning("job %d: %s", job.id, complaint)
                    # One look can miss a process in the middle of a fork or an exec.
                    if found_none and not left and job.id in self.running and job.token == token:
                        return self._lose(job, f"{_mishap(job, path)}, so its exit status is unknown")
                    found_none = not left
                    if left and stop is None:
                        kill_at = time.monotonic() + job.spec.grace
                        stop = await asyncio.to_thread(Stop, left)
                    elif time.monotonic() >= kill_at:
                        tree.send(left, signal.SIGKILL)
                    elif stop is not None:
                        await asyncio.to_thread(stop.go_on, left.copy)
            await asyncio.sleep(delay)
            delay = min(delay * 2, 0.25)
        return None

    def _undo(self, job: Job, token: str) -> list[str]:
        """Notes name code to run, so they are acted on in a process of their owner's."""
        uid = job.submission.owner.uid
        if not owners.is_other(uid):
            return undo.settle(token)
        environ = owners.login_environment(uid, self._site.environ)
        command = [*python_command("gpuce.shepherd.undo"), token]
        try:
            done = subprocess.run(
                command, env=environ, capture_output=True, timeout=_UNDO_SECONDS, **owners.spawn_options(uid)
            )
        except subprocess.TimeoutExpired:
            return [f"clearing up after it took over {_UNDO_SECONDS} s, and was given up"]
        return list(done.stdout.decode(errors="replace").splitlines())

    def _lose(self, job: Job, message: str) -> None:
        known = self._ledger.receipts(job)[-1]
        progress = (
            _as_owner(job, partial(files.read_progress, token=job.token), files_of(job, self._site.home))
            or {}
        )
        self._close(job, {**known, **progress, "cause": "lost", "message": message})


def _as_owner(job: Job, action: Callable[[str], T], path: str) -> T | None:
    """None if its owner has spoilt the job's files, which then tell nothing."""
    try:
        with owners.acting_as(job.submission.owner.uid):
            return action(path)
    except OSError as error:
        if error.errno in _SPOILT:
            return None
        raise


def _mishap(job: Job, path: str) -> str:
    return (
        "its receipt is damaged"
        if _as_owner(job, files.has_damaged_receipt, path)
        else "its shepherd was killed"
    )


def _survivors(job: Job, token: str, shepherd: int, witnessed: bool) -> list[int]:
    marked = tree.survivors(token, None)
    # A pooled shepherd leads a session. Its number is trusted only if it cannot have passed to another.
    if not job.spec.foreground and (witnessed or any(tree.session_of(pid) == shepherd for pid in marked)):
        return tree.survivors(token, shepherd)
    return marked
