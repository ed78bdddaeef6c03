"""gpuce as a framework of one cluster: it stays subscribed, answers offers, and asks after its tasks."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf
from typing import Any, TypeVar

from gpuce.model.attempt import Context
from gpuce.model.errors import GpuceError
from gpuce.model.job import Job
from gpuce.model.states import State
from gpuce.model.users import user_name
from gpuce.shepherd.environment import named_variables
from gpuce.system.owners import acting_as
from gpuce.targets.mesos import tasks
from gpuce.targets.mesos.api import Client, Message, Subscription
from gpuce.targets.mesos.attempts import Attempts
from gpuce.targets.mesos.offers import Offer, amounts
from gpuce.targets.orders import order_for
from gpuce.targets.quota import Quota
from gpuce.targets.target import Target

log = logging.getLogger(__name__)
T = TypeVar("T")

_MISSED_HEARTBEATS = 5
_FILTERS = {"refuse_seconds": 5}
_MAX_BACK_OFF = 15
# Any call may be dropped on its way, so these are repeated.
_KILL_SECONDS = 10
_REVIVE_SECONDS = 60
_RECONCILE_SECONDS = 60
# A master does not know a task while it is authorising the launch.
_LAUNCH_SECONDS = 5


def task_for(target: Target, job: Job, context: Context) -> Message:
    order = order_for(job, target.site.home, target.site.settings)
    user = target.settings.user or job.submission.owner.user
    return tasks.task(job, order, named_variables(order, context), user)


class Framework:
    def __init__(self, target: Target, master: str, attempts: Attempts) -> None:
        # Why it is not subscribed.
        self.trouble: str | None = None
        self.woken = asyncio.Event()
        self._target, self._master, self._attempts = target, master, attempts
        self._ledger = target.ledger
        self._id_key = f"mesos/{target.name}/{master}"
        # Threads of its own, so that a silent master delays nothing else.
        self._threads = ThreadPoolExecutor(4, f"target-{target.name}")
        self._back_off = 0.0

    async def run(self) -> None:
        while True:
            self.woken.clear()
            if not (self._open_jobs() or self._ready_jobs()):
                self.trouble = None
                # No word comes when a job on another target makes room under the site's limits.
                await self._rest(_REVIVE_SECONDS)
                continue
            try:
                await self._stay_subscribed()
            except* (GpuceError, KeyError, TypeError) as errors:
                error = errors.exceptions[0]
                said = error if isinstance(error, GpuceError) else f"cannot make sense of an event: {error!r}"
                self.trouble = f"cannot subscribe to {self._target.name}: {said}"
                log.warning("%s", self.trouble)
            for job in self._open_jobs():
                job.stale = True
            self._back_off = min(max(2 * self._back_off, 0.5), _MAX_BACK_OFF)
            await asyncio.sleep(self._back_off)

    async def _stay_subscribed(self) -> None:
        self._offers: dict[str, Offer] = {}
        self._killed_at: dict[str, float] = {}
        self._by_task = {tasks.task_id(job): job for job in self._open_jobs()}
        self._reconciled_at = self._revived_at = -inf
        self._unanswered_for = 1.0
        # The jobs for which offers were last asked. None while it is not known whether they are suppressed.
        self._asked_for: set[int] | None = None
        self._subscribed = asyncio.Event()
        self._id = self._ledger.database.recall(self._id_key)
        known = {"value": self._id} if self._id else None
        info = self._info()
        call: Message = {"type": "SUBSCRIBE", "subscribe": {"framework_info": info}}
        if known:
            call = {**call, "framework_id": known, "subscribe": {"framework_info": {**info, "id": known}}}
        self._subscription: Subscription = await self._blocking(
            Client(self._target.settings).subscribe, self._master, call
        )
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._listen())
                group.create_task(self._tend(info))
        finally:
            self._subscription.close()

    def _info(self) -> Message:
        settings = self._target.settings
        return {
            "user": user_name(os.getuid()),
            "name": f"gpuce {user_name(os.getuid())}@{self._target.site.home.instance}",
            "roles": [settings.role],
            # Without these two, a restart of an agent or of the daemon would kill the tasks.
            "checkpoint": True,
            "failover_timeout": float(settings.failover_timeout),
            "capabilities": [{"type": name} for name in ("GPU_RESOURCES", "MULTI_ROLE", "PARTITION_AWARE")],
            **({"principal": settings.principal} if settings.principal else {}),
        }

    async def _listen(self) -> None:
        while True:
            for event in await self._blocking(self._subscription.events):
                kind = event.get("type")
                if kind == "SUBSCRIBED":
                    await self._welcomed(event["subscribed"])
                elif kind == "OFFERS":
                    self._offers |= {
                        one["id"]["value"]: Offer(one) for one in event["offers"].get("offers", ())
                    }
                elif kind == "RESCIND":
                    self._offers.pop(event["rescind"]["offer_id"]["value"], None)
                elif kind == "UPDATE":
                    await self._updated(event["update"]["status"])
                elif kind == "ERROR":
                    self._dismissed(event["error"]["message"])
            self.woken.set()

    async def _welcomed(self, subscribed: Message) -> None:
        self._id = subscribed["framework_id"]["value"]
        self._ledger.database.remember(self._id_key, self._id)
        await self._ledger.database.durable()
        heartbeat = subscribed.get("heartbeat_interval_seconds", 15)
        self._subscription.expect_events_every(_MISSED_HEARTBEATS * heartbeat)
        self.trouble = None
        self._subscribed.set()

    def _dismissed(self, message: str) -> None:
        if message == "Framework has been removed":
            self._ledger.database.remember(self._id_key, None)
            for job in self._open_jobs():
                if "ending" not in job.handle:
                    said = "Mesos removed gpuce's framework, and its tasks with it"
                    self._attempts.end(job, {"cause": "lost", "message": said})
        raise GpuceError(message)

    async def _updated(self, status: Message) -> None:
        name = status["task_id"]["value"]
        about = {key: status[key] for key in ("task_id", "agent_id") if key in status}
        if (job := self._by_task.get(name)) and job.open and tasks.task_id(job) == name:
            self._attempts.update(job, status)
        elif status["state"] in tasks.LIVE:
            # It was given up as lost, and must not hold its GPUs or run beside a later attempt.
            await self._call("KILL", **about)
        if "uuid" in status:
            # Once acknowledged, it is never sent again.
            await self._ledger.database.durable()
            await self._call("ACKNOWLEDGE", **about, uuid=status["uuid"])

    async def _tend(self, info: Message) -> None:
        await self._subscribed.wait()
        # An empty list asks for all live tasks, and so finds those that were given up.
        await self._call("RECONCILE", tasks=[])
        while info == self._info():
            self.woken.clear()
            while self._offers:
                await self._answer(self._offers.pop(next(iter(self._offers))))
            await self._ask_for_offers()
            self._by_task = {tasks.task_id(job): job for job in self._open_jobs()}
            live = [job for job in self._by_task.values() if "ending" not in job.handle]
            await self._reconcile(live)
            await self._stop(live)
            self._back_off = 0
            await self._rest(1)
        raise GpuceError("its settings have changed")

    async def _rest(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.woken.wait()

    async def _answer(self, offer: Offer) -> None:
        chosen = self._choose(offer) if self._target.site.room.enough() else []
        await self._ledger.database.durable()
        launches = []
        for job, resources in chosen:
            try:
                task = await self._blocking(self._task, job)
                launches.append({**task, "agent_id": {"value": offer.agent}, "resources": resources})
            except GpuceError as error:
                self._ledger.finish(job, {"cause": "refused", "message": str(error)})
        if launches:
            operation = {"type": "LAUNCH", "launch": {"task_infos": launches}}
            await self._call("ACCEPT", offer_ids=[offer.id], operations=[operation], filters=_FILTERS)
            self._target.wake()
        else:
            await self._call("DECLINE", offer_ids=[offer.id], filters=_FILTERS)

    def _choose(self, offer: Offer) -> list[tuple[Job, list[Message]]]:
        """Opens an attempt for each job that fits in what the better ones leave."""
        chosen = []
        quota = Quota(self._target.site)
        for job in self._ready_jobs():
            wishes = job.submission.terms["wishes"]
            if quota.room(job) and (resources := offer.take(amounts(job.spec), wishes)):
                quota.take(job)
                where = {"framework": self._id, "agent": offer.agent, "url": offer.url, "node": offer.node}
                self._ledger.begin(job, {**where, "launched_at": time.time()})
                job.native_id = tasks.task_id(job)
                self._ledger.move(job, State.WAITING, f"starting on {offer.node}", "starting")
                self._by_task[job.native_id] = job
                chosen.append((job, resources))
        return chosen

    def _task(self, job: Job) -> Message:
        path = self._target.site.home.context_file(job.submission.id)
        try:
            with acting_as(job.submission.owner.uid), open(path, "rb") as file:
                return task_for(self._target, job, json.load(file))
        except (OSError, ValueError) as error:
            raise GpuceError(f"cannot read the job's variables: {error}") from None

    async def _ask_for_offers(self) -> None:
        """What was declined or left over may suit a job that has become ready since."""
        ready = {job.id for job in self._ready_jobs()}
        overdue = time.monotonic() - self._revived_at > _REVIVE_SECONDS
        if ready and (overdue or ready - (self._asked_for or set())):
            self._revived_at = time.monotonic()
            await self._call("REVIVE")
        elif not ready and self._asked_for != set():
            await self._call("SUPPRESS")
        self._asked_for = ready

    async def _reconcile(self, jobs: list[Job]) -> None:
        """A master that waits for an agent says nothing of its tasks, so it is asked again, ever less often."""
        unanswered = any(job.stale for job in jobs)
        gap = self._unanswered_for if unanswered else _RECONCILE_SECONDS
        before = time.time() - _LAUNCH_SECONDS
        settled = [job for job in jobs if job.handle.get("heard") or job.handle["launched_at"] < before]
        if settled and time.monotonic() - self._reconciled_at > gap:
            self._reconciled_at = time.monotonic()
            self._unanswered_for = min(2 * gap, _RECONCILE_SECONDS) if unanswered else 1
            await self._call("RECONCILE", tasks=list(map(_about, settled)))

    async def _stop(self, jobs: list[Job]) -> None:
        now = time.monotonic()
        self._killed_at = {token: at for token, at in self._killed_at.items() if now - at < _KILL_SECONDS}
        for job in jobs:
            if job.open and job.token not in self._killed_at and "ending" not in job.handle:
                # While its state is stale, it may have ended in good time.
                overdue = time.time() - job.handle.get("started_at", inf) > (job.spec.time or inf)
                if overdue and not job.stale:
                    self._attempts.remember(job, timed_out_at=job.handle.get("timed_out_at") or time.time())
                if job.cancelling or "timed_out_at" in job.handle:
                    self._killed_at[job.token] = now
                    about = _about(job)
                    await self._ledger.database.durable()
                    await self._call("KILL", **about)

    def _open_jobs(self) -> list[Job]:
        return [job for job in self._target.open_jobs() if job.submission.terms["master"] == self._master]

    def _ready_jobs(self) -> list[Job]:
        """Those that may start now, best first."""
        if self._target.name in self._target.site.drains:
            return []
        running = Counter(job.submission.id for job in self._open_jobs())
        ready = []
        for lane in self._ledger.jobs.heads(self._target.name).values():
            submission, limit = lane[0].submission, lane[0].spec.max_running
            if submission.terms["master"] == self._master:
                ready += lane[: max(limit - running[submission.id], 0)] if limit else lane
        return sorted(
            filter(Quota(self._target.site).room, ready), key=lambda job: (-job.spec.priority, job.id)
        )

    async def _call(self, kind: str, **fields: object) -> None:
        call = {
            "framework_id": {"value": self._id},
            "type": kind,
            **({kind.lower(): fields} if fields else {}),
        }
        await self._blocking(self._subscription.call, call)

    async def _blocking(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


def _about(job: Job) -> Message:
    return {"task_id": {"value": tasks.task_id(job)}, "agent_id": {"value": job.handle["agent"]}}
