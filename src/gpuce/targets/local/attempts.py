"""Local attempts, from the order to the receipt. An attempt is on the disk before its order is sent."""

from __future__ import annotations

import asyncio
import logging
import signal
from collections.abc import Callable, Sequence

from gpuce.connections.channel import Channel
from gpuce.devices import claims
from gpuce.model.attempt import FromShepherd, Order, Receipt
from gpuce.model.device import Device, Grant, Reading
from gpuce.model.job import StoredJob
from gpuce.model.life import Ended, NeverStarted, Phase, Started
from gpuce.model.states import FINAL
from gpuce.system import owners, tree
from gpuce.targets.local import orphans
from gpuce.targets.local.orphans import LocalAttempt, LocalHandle
from gpuce.targets.local.shepherds import ShepherdPool, ShepherdProcess
from gpuce.targets.orders import order_for
from gpuce.targets.target import Target

log = logging.getLogger(__name__)


class LocalAttempts:
    """`released` is called with the UUIDs of the devices that an attempt has left."""

    def __init__(self, target: Target[LocalHandle], released: Callable[[list[str]], None]) -> None:
        self.pool = ShepherdPool(target.site, self._heard)
        # The shepherd that is in touch about a job. Behind `gpuce run`, there is one before the job starts.
        self.shepherds: dict[int, ShepherdProcess] = {}
        self._target, self._site, self._queue = target, target.site, target.queue
        self._released = released
        # The jobs whose orders wait for the disk.
        self._unsent: set[int] = set()

    def start(
        self,
        job: StoredJob,
        devices: list[Device],
        readings: list[Reading],
        grant: Grant,
        held: list[claims.Claim],
    ) -> None:
        """Raises OSError, and changes nothing, if there is no shepherd to be had."""
        shepherd = self.shepherds[job.id] if job.spec.foreground else self.pool.take(job.submission.owner.uid)
        shepherd.job, self.shepherds[job.id] = job.id, shepherd
        uuids = [device.uuid for device in devices]
        handle = LocalHandle(pid=shepherd.pid, birth=shepherd.birth, boot=orphans.BOOT, uuids=uuids)
        attempt = self._queue.begin(job, self._target, handle)
        started: Receipt = {
            "node": self._site.home.instance.partition("+")[0],
            "started_at": attempt.opened_at,
            "devices": [{"index": one.index, "uuid": one.uuid, "model": one.model} for one in devices],
        }
        attempt.report(Started(started))
        order = order_for(job, self._site.home, self._site.settings)
        order["devices"] = [device.to_json() for device in devices]
        order["readings"] = [reading.counters() for reading in readings]
        order["grant"] = grant.to_json()
        if job.spec.foreground:
            order["stdout"] = job.spec.stdout and order["stdout"]
            order["stderr"] = job.spec.stderr and order["stderr"]
        self._unsent.add(job.id)
        self._queue.after_commit(lambda: self._send(attempt, shepherd, order, held))

    def instruct(self, attempt: LocalAttempt) -> None:
        """Tells its shepherd what is wanted now. One that is out of touch is told when it attaches."""
        job, life = attempt.job, attempt.life
        if life is not None and job.id not in self._unsent and (shepherd := self.shepherds.get(job.id)):
            paused = life.phase is Phase.SUSPENDED
            shepherd.tell({"do": "cancel" if job.cancelling else "suspend" if paused else "resume"})

    def stop(self, attempt: LocalAttempt, force: bool) -> None:
        """A shepherd keeps to the time limit by itself, unless it has been stopped."""
        self.instruct(attempt)
        if not orphans.is_alive(attempt.handle):
            return
        # Only on a shared machine is it worth losing the exit status. Its survivors are ended as after any death.
        if kill := force and self._site.home.system:
            log.warning("job %d: its shepherd has not ended it, and is killed", attempt.job.id)
        tree.send([attempt.handle["pid"]], signal.SIGKILL if kill else signal.SIGCONT)

    def attach(
        self,
        channel: Channel,
        pid: int,
        job: StoredJob | None,
        token: str | None,
        said: Sequence[FromShepherd],
    ) -> None:
        """A shepherd that this daemon did not start: an earlier daemon's, or one behind `gpuce run`."""
        shepherd = self.pool.adopt(channel, pid)
        attempt = self._target.attempts.get(job.id) if job else None
        runs_it = attempt is not None and token == attempt.token
        awaits_it = job is not None and job.spec.foreground and job.state not in FINAL
        if job is not None and (other := self.shepherds.get(job.id)) and other.pid != pid:
            awaits_it = False  # A second `gpuce run` with the same key only waits for the first one's job.
        if job is None or not (runs_it or awaits_it):
            shepherd.tell({"do": "leave"})
            return
        shepherd.job, self.shepherds[job.id] = job.id, shepherd
        if attempt is not None:
            self.instruct(attempt) if runs_it else self.look_into(attempt, just_died=False)
        for message in said:
            self._heard(shepherd, message)
        self._released([])

    def ended(self, job: StoredJob) -> None:
        if job.spec.foreground and (shepherd := self.shepherds.pop(job.id, None)):
            shepherd.job = None
            self._queue.after_commit(lambda: shepherd.tell({"do": "leave"}))

    def abandon(self, job: StoredJob) -> None:
        self._queue.cancel(job, "the `gpuce run` that waited for it has gone")

    def look_into(self, attempt: LocalAttempt, just_died: bool) -> None:
        """For an attempt whose shepherd is out of touch."""

        async def settle() -> None:
            ending = await orphans.ending_of(
                attempt, self._site, just_died, lambda: attempt.job.id in self.shepherds
            )
            if ending is not None and attempt.life is not None:
                if just_died and isinstance(ending, NeverStarted):
                    self.pool.failed("a shepherd died before it took its job; see the daemon's log")
                self._close(attempt, ending)

        self._site.spawn(settle())

    def _send(
        self, attempt: LocalAttempt, shepherd: ShepherdProcess, order: Order, held: list[claims.Claim]
    ) -> None:
        self._unsent.discard(attempt.job.id)
        shepherd.tell({"do": "run", "order": order}, held)
        claims.release(held)
        if (life := attempt.life) and (life.stop or life.phase is Phase.SUSPENDED):
            self.instruct(attempt)

    def _heard(self, shepherd: ShepherdProcess, message: FromShepherd | None) -> None:
        """None says that its connection has ended."""
        job_id = shepherd.job or 0
        attempt = self._target.attempts.get(job_id)
        if message is None:
            if self.shepherds.get(job_id) is shepherd:
                del self.shepherds[job_id]
                if attempt is not None:
                    self.look_into(attempt, just_died=True)
                elif job := self._queue.job(job_id):
                    self.abandon(job)
            return
        if attempt is not None and "ended" in message and message["ended"] == attempt.token:
            self._close(attempt, Ended(message["receipt"]))
        elif attempt is not None and "declined" in message and message["declined"] == attempt.token:
            self._declined(attempt, message["why"])
        if "ended" in message and message.get("confirm"):
            self._queue.after_commit(lambda: shepherd.tell({"do": "stored"}))
        elif self.shepherds.get(job_id) is not shepherd:
            self.pool.give_back(shepherd)

    def _declined(self, attempt: LocalAttempt, why: str | None) -> None:
        job = attempt.job
        if why is None and not job.spec.foreground:
            # It was taken before, and the store has lost that.
            self.shepherds.pop(job.id, None)
            self._site.spawn(self._follow_its_taker(attempt))
        elif owners.is_other(job.submission.owner.uid) and self._site.reserve.enough():
            # One user's folder or disk quota must not pause everyone's queue.
            message = f"cannot create the job's files: {why}"
            self._close(attempt, Ended({**self._queue.receipt(job), "cause": "lost", "message": message}))
        else:
            self._site.reserve.give_up()
            self.pool.failed(f"cannot create the job's files: {why}")
            self._close(attempt, NeverStarted())

    async def _follow_its_taker(self, attempt: LocalAttempt) -> None:
        job = attempt.job
        with owners.on_behalf_of(job.submission.owner.uid):
            handle = await asyncio.to_thread(orphans.handle_from_files, job, job.serial, self._site.home)
        if attempt.life is not None:
            self._released(attempt.handle["uuids"])
            attempt.keep(handle)
            self.look_into(attempt, just_died=False)

    def _close(self, attempt: LocalAttempt, ending: Ended | NeverStarted) -> None:
        if not attempt.job.spec.foreground:
            self.shepherds.pop(attempt.job.id, None)
        attempt.report(ending)
        self._released(attempt.handle["uuids"])
