"""Local attempts, from the order to the receipt. An attempt is on the disk before its order is sent."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Callable, Sequence

from gpuce.connections.channel import Channel
from gpuce.devices import claims
from gpuce.devices.machine import Machine
from gpuce.model.attempt import DeviceUse, FromShepherd, Order, Receipt
from gpuce.model.device import Device, Reading
from gpuce.model.job import StoredJob
from gpuce.model.life import Ended, NeverStarted, Phase, Started
from gpuce.model.states import FINAL
from gpuce.system import owners, tree
from gpuce.targets.local import orphans
from gpuce.targets.local.confinement import Allowance
from gpuce.targets.local.orphans import LocalAttempt, LocalHandle
from gpuce.targets.local.shepherds import ShepherdPool, ShepherdProcess
from gpuce.targets.local.warden import Warden
from gpuce.targets.orders import order_for
from gpuce.targets.target import Target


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
        self._warden = Warden(self._site) if self._site.home.system else None
        # The jobs whose last processes it is ending, each with what is to follow.
        self._finishing: dict[int, Callable[[], None] | None] = {}

    def start(
        self,
        job: StoredJob,
        allowance: Allowance,
        readings: list[Reading],
        machine: Machine,
        held: list[claims.Claim],
    ) -> None:
        """Raises OSError, and changes nothing, if there is no shepherd to be had."""
        shepherd = (
            self.shepherds[job.id]
            if job.spec.foreground
            else self.pool.take(job.submission.owner.uid, bool(allowance.memory))
        )
        shepherd.job, self.shepherds[job.id] = job.id, shepherd
        devices = allowance.devices
        uuids = [device.uuid for device in devices]
        handle = LocalHandle(pid=shepherd.pid, birth=shepherd.birth, boot=orphans.BOOT, uuids=uuids)
        if self._warden:
            self._warden.note_start(handle, shepherd, allowance)
        attempt = self._queue.begin(job, self._target, handle)
        started: Receipt = {
            "node": self._site.home.instance.partition("+")[0],
            "started_at": attempt.opened_at,
            "devices": [_held(device, job) for device in devices],
        }
        attempt.report(Started(started))
        order = order_for(job, self._site.home, self._site.settings)
        order["devices"] = [device.to_json() for device in devices]
        order["readings"] = [reading.counters() for reading in readings]
        order["grant"] = machine.grant(devices).to_json()
        if job.spec.foreground:
            order["stdout"] = job.spec.stdout and order["stdout"]
            order["stderr"] = job.spec.stderr and order["stderr"]
        self._unsent.add(job.id)

        async def confine_and_send(warden: Warden) -> None:
            try:
                await warden.confine(attempt, shepherd, order, allowance, machine)
            except OSError as error:
                failure = Ended({"cause": "not_started", "message": f"cannot set up its cgroup: {error}"})
                self._close(attempt, failure, None if job.spec.foreground else shepherd.dismiss)
            await self._queue.durable()
            self._send(attempt, shepherd, order, held)

        if self._warden:
            self._site.spawn(confine_and_send(self._warden))
        else:
            self._queue.after_commit(lambda: self._send(attempt, shepherd, order, held))

    async def tidy(self) -> None:
        """For about once a second."""
        attempts = list(self._target.attempts.values())
        if self._warden:
            self._warden.watch(attempts)
        await self.pool.tidy(
            {one for attempt in attempts for one in attempt.handle.get("cgroup", {}).values()}
        )
        self.pool.guard()

    def instruct(self, attempt: LocalAttempt) -> None:
        """Tells its shepherd what is wanted now. One that is out of touch is told when it attaches."""
        job, life = attempt.job, attempt.life
        if life is not None and job.id not in self._unsent and (shepherd := self.shepherds.get(job.id)):
            if job.submission.revision and job.submission.edition > 1:
                shepherd.tell({"do": "limit", "seconds": job.spec.time})
            paused = life.phase is Phase.SUSPENDED
            ending = life.stop is not None and life.stop.cause != "timeout"
            shepherd.tell({"do": "cancel" if ending else "suspend" if paused else "resume"})

    def stop(self, attempt: LocalAttempt, force: bool) -> None:
        """A shepherd keeps to the time limit by itself, unless it has been stopped."""

        async def insist(warden: Warden) -> None:
            if self._is_open(attempt) and await warden.force(attempt):
                self._close(attempt, Ended({"cause": "lost", "message": "its files could not be read"}))

        self.instruct(attempt)
        if force and self._warden:
            self._site.spawn(insist(self._warden))
        elif orphans.is_alive(attempt.handle):
            tree.send([attempt.handle["pid"]], signal.SIGCONT)

    def recover(self, attempt: LocalAttempt) -> None:
        async def look() -> None:
            if self._warden:
                await self._warden.recover(attempt)
            await self._settle(attempt, just_died=False)

        self._site.spawn(look())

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
        shepherd.has_spoken = True
        attempt = self._target.attempts.get(job.id) if job else None
        # Every process of a job knows its token.
        runs_it = (
            attempt is not None
            and token == attempt.token
            and not (self._warden and pid != attempt.handle["pid"])
        )
        awaits_it = job is not None and job.spec.foreground and job.state not in FINAL
        if job is not None and (other := self.shepherds.get(job.id)) and other.pid != pid:
            awaits_it = False  # A second `gpuce run` with the same key only waits for the first one's job.
        if job is None or not (runs_it or awaits_it):
            shepherd.dismiss()
            return
        shepherd.job, self.shepherds[job.id] = job.id, shepherd
        if attempt is not None and runs_it:
            if self._warden:
                self._warden.welcome_back(attempt, shepherd, list(self._target.attempts.values()))
            self.instruct(attempt)
        elif attempt is not None:
            self._site.spawn(self._settle(attempt, just_died=False))
        for message in said:
            self._heard(shepherd, message)
        self._released([])

    def ended(self, job: StoredJob) -> None:
        if job.spec.foreground and (shepherd := self.shepherds.pop(job.id, None)):
            shepherd.job = None
            self._queue.after_commit(shepherd.dismiss)

    def abandon(self, job: StoredJob) -> None:
        self._queue.cancel(job, "the `gpuce run` that waited for it has gone")

    async def _settle(self, attempt: LocalAttempt, just_died: bool, was_owners: bool = False) -> None:
        """For an attempt whose shepherd is out of touch. `was_owners` says that another user could have killed it."""
        ending = await orphans.ending_of(
            attempt, self._site, just_died, lambda: attempt.job.id in self.shepherds
        )
        if ending is None or attempt.life is None:
            return
        if isinstance(ending, NeverStarted) and was_owners:
            # They could have removed its mark too, to run again and again for nothing.
            ending = Ended(
                {"cause": "lost", "message": "its shepherd was killed, so its exit status is unknown"}
            )
        elif isinstance(ending, NeverStarted) and just_died:
            self.pool.failed("a shepherd died before it took its job; see the daemon's log")
        self._close(attempt, ending, certain=just_died and isinstance(ending, NeverStarted))

    def _send(
        self, attempt: LocalAttempt, shepherd: ShepherdProcess, order: Order, held: list[claims.Claim]
    ) -> None:
        self._unsent.discard(attempt.job.id)
        if self._is_open(attempt):
            shepherd.tell({"do": "run", "order": order}, held)
        claims.release(held)
        if (life := attempt.life) and (
            life.stop or life.phase is Phase.SUSPENDED or attempt.job.submission.revision
        ):
            self.instruct(attempt)

    def _heard(self, shepherd: ShepherdProcess, message: FromShepherd | None) -> None:
        """None says that its connection has ended."""
        job_id = shepherd.job or 0
        attempt = self._target.attempts.get(job_id)
        if message is None:
            if self.shepherds.get(job_id) is shepherd:
                del self.shepherds[job_id]
                if attempt is not None and self._is_open(attempt):
                    was_owners = shepherd.has_spoken and owners.is_other(attempt.job.submission.owner.uid)
                    self._site.spawn(self._settle(attempt, just_died=True, was_owners=was_owners))
                elif attempt is None and (job := self._queue.job(job_id)):
                    self.abandon(job)
            return

        def answer() -> None:
            if "ended" in message and message.get("confirm"):
                self._queue.after_commit(lambda: shepherd.tell({"do": "stored"}))
            elif shepherd.job in (None, job_id) and self.shepherds.get(job_id) is not shepherd:
                self.pool.give_back(shepherd)

        if attempt is not None and "ended" in message and message["ended"] == attempt.token:
            self._close(attempt, Ended(message["receipt"]), answer)
        elif attempt is not None and "declined" in message and message["declined"] == attempt.token:
            self._declined(attempt, message["why"], answer)
        elif "port" in message:
            if attempt is not None and message["token"] == attempt.token and self._is_open(attempt):
                attempt.report(Started({**self._queue.receipt(attempt.job), "port": message["port"]}))
        else:
            answer()

    def _declined(self, attempt: LocalAttempt, why: str | None, then: Callable[[], None]) -> None:
        job = attempt.job
        if why is None and not job.spec.foreground:
            # It was taken before, and the store has lost that.
            self.shepherds.pop(job.id, None)
            self._site.spawn(self._follow_its_taker(attempt))
            then()
        elif owners.is_other(job.submission.owner.uid) and self._site.reserve.enough():
            # One user's folder or disk quota must not pause everyone's queue.
            message = f"cannot create the job's files: {why}"
            self._close(
                attempt, Ended({**self._queue.receipt(job), "cause": "lost", "message": message}), then
            )
        else:
            self._site.reserve.give_up()
            self.pool.failed(f"cannot create the job's files: {why}")
            self._close(attempt, NeverStarted(), then, certain=not job.spec.foreground)

    async def _follow_its_taker(self, attempt: LocalAttempt) -> None:
        job = attempt.job
        with owners.on_behalf_of(job.submission.owner.uid):
            handle = await asyncio.to_thread(orphans.handle_from_files, job, job.serial, self._site.home)
        if attempt.life is not None:
            self._released(attempt.handle["uuids"])
            attempt.keep(handle)
            await self._settle(attempt, just_died=False)

    def _close(
        self,
        attempt: LocalAttempt,
        ending: Ended | NeverStarted,
        then: Callable[[], None] | None = None,
        certain: bool = False,
    ) -> None:
        """Under the system daemon, the attempt stays open until its processes have gone."""

        async def finish(warden: Warden) -> None:
            true_ending = await warden.finish(attempt, ending, certain)
            follow = self._finishing.pop(attempt.job.id)
            self._report(attempt, true_ending)
            if follow:
                follow()

        if self._warden is None:
            self._report(attempt, ending)
            if then:
                then()
        elif self._is_open(attempt):
            self._finishing[attempt.job.id] = then
            self._site.spawn(finish(self._warden))
        elif attempt.life is not None and then:
            self._finishing[attempt.job.id] = then

    def _is_open(self, attempt: LocalAttempt) -> bool:
        return attempt.life is not None and attempt.job.id not in self._finishing

    def _report(self, attempt: LocalAttempt, ending: Ended | NeverStarted) -> None:
        if not attempt.job.spec.foreground:
            self.shepherds.pop(attempt.job.id, None)
        attempt.report(ending)
        self._released(attempt.handle["uuids"])


def _held(device: Device, job: StoredJob) -> DeviceUse:
    held: DeviceUse = {
        "index": device.index,
        "uuid": device.uuid,
        "model": device.model,
        "vendor": device.vendor,
        "kind": device.kind,
    }
    if job.spec.share and job.spec.gpu_mem and device.memory_bytes:
        held["share"] = round(min(job.spec.gpu_mem / device.memory_bytes, 1), 4)
    return held
