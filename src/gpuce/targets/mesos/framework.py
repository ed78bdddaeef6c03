"""gpuce as a framework of one cluster: it stays subscribed, answers offers, and asks after its tasks."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from math import inf
from typing import Any, TypeVar

from gpuce.model.context import Context
from gpuce.model.errors import GpuceError
from gpuce.model.job import StoredJob
from gpuce.model.life import Acknowledged, Ended, OutOfTouch
from gpuce.model.users import user_name
from gpuce.shepherd import files
from gpuce.shepherd.environment import named_variables
from gpuce.system import disk
from gpuce.system.owners import acting_as
from gpuce.targets import jobfiles
from gpuce.targets.jobfiles import context_file
from gpuce.targets.mesos import tasks
from gpuce.targets.mesos.api import MesosClient, Message, Subscription
from gpuce.targets.mesos.attempts import MesosAttempt, MesosAttempts, MesosHandle, terms_of
from gpuce.targets.mesos.offers import Offer, amounts
from gpuce.targets.orders import order_for
from gpuce.targets.target import Target

log = logging.getLogger(__name__)
T = TypeVar("T")

_MISSED_HEARTBEATS = 5
_FILTERS = {"refuse_seconds": 5}
_MAX_BACK_OFF = 15
# So many jobs of one request may be launched on one offer.
_DEPTH = 64
# Any call may be dropped on its way, so these are repeated.
_REVIVE_SECONDS = 60
_RECONCILE_SECONDS = 60
# A master does not know a task while it is authorising the launch.
_LAUNCH_SECONDS = 5


def task_for(target: Target[MesosHandle], job: StoredJob, context: Context) -> Message:
    order = order_for(job, target.site.home, target.site.settings)
    user = target.settings.user or job.submission.owner.user
    return tasks.task(job, order, named_variables(order, context), user)


class Framework:
    def __init__(self, target: Target[MesosHandle], master: str, attempts: MesosAttempts) -> None:
        # Why it is not subscribed.
        self.trouble: str | None = None
        self.woken = asyncio.Event()
        self.to_kill: set[MesosAttempt] = set()
        self._target, self._master, self._attempts = target, master, attempts
        self._queue = target.queue
        self._id_key = f"mesos/{target.name}/{master}"
        # Threads of its own, so that a silent master delays nothing else.
        self._threads = ThreadPoolExecutor(4, f"target-{target.name}")
        self._back_off = 0.0

    async def run(self) -> None:
        while True:
            self.woken.clear()
            if not (self._open_attempts() or self._ready_jobs()):
                self.trouble = None
                await self.woken.wait()
                continue
            try:
                await self._stay_subscribed()
            except* (GpuceError, KeyError, TypeError) as errors:
                error = errors.exceptions[0]
                said = error if isinstance(error, GpuceError) else f"cannot make sense of an event: {error!r}"
                self.trouble = f"cannot subscribe to {self._target.name}: {said}"
                log.warning("%s", self.trouble)
            for attempt in self._open_attempts():
                attempt.report(OutOfTouch())
            self._back_off = min(max(2 * self._back_off, 0.5), _MAX_BACK_OFF)
            await asyncio.sleep(self._back_off)

    async def _stay_subscribed(self) -> None:
        self._offers: dict[str, Offer] = {}
        self._reconciled_at = self._revived_at = -inf
        self._unanswered_for = 1.0
        self._longest_silence: float = self._target.settings.request_timeout
        # The jobs for which offers were last asked. None while it is not known whether they are suppressed.
        self._asked_for: set[int] | None = None
        self._subscribed = asyncio.Event()
        self._id = self._queue.recall(self._id_key)
        known = {"value": self._id} if self._id else None
        info = self._info()
        call: Message = {"type": "SUBSCRIBE", "subscribe": {"framework_info": info}}
        if known:
            call = {**call, "framework_id": known, "subscribe": {"framework_info": {**info, "id": known}}}
        self._subscription: Subscription = await self._blocking(
            MesosClient(self._target.settings).subscribe, self._master, call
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
            try:
                events = await asyncio.wait_for(
                    self._blocking(self._subscription.events), self._longest_silence
                )
            except TimeoutError:
                raise self._subscription.silent() from None
            for event in events:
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
        self._queue.remember(self._id_key, self._id)
        await self._queue.durable()
        heartbeat = subscribed.get("heartbeat_interval_seconds", 15)
        self._longest_silence = _MISSED_HEARTBEATS * heartbeat
        self.trouble = None
        self._subscribed.set()

    def _dismissed(self, message: str) -> None:
        if message == "Framework has been removed":
            self._queue.remember(self._id_key, None)
            for attempt in self._open_attempts():
                said = "Mesos removed gpuce's framework, and its tasks with it"
                self._attempts.end(attempt, {"cause": "lost", "message": said})
        raise GpuceError(message)

    async def _updated(self, status: Message) -> None:
        name = status["task_id"]["value"]
        about = {key: status[key] for key in ("task_id", "agent_id") if key in status}
        job_id = re.search(r"\.([0-9]{1,18})\.[0-9]+$", name)
        if (
            job_id
            and (attempt := self._target.attempts.get(int(job_id[1])))
            and attempt.job.native_id == name
        ):
            self._attempts.update(attempt, status)
        elif status["state"] in tasks.LIVE:
            # It was given up as lost, and must not hold its GPUs or run beside a later attempt.
            await self._call("KILL", **about)
        if "uuid" in status:
            # Once acknowledged, it is never sent again.
            await self._queue.durable()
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
            await self._reconcile([one for one in self._open_attempts() if "ending" not in one.handle])
            await self._kill_those_due()
            self._back_off = 0
            await self.woken.wait()
        raise GpuceError("its settings have changed")

    async def _answer(self, offer: Offer) -> None:
        chosen = self._choose(offer)
        await self._queue.durable()
        launches = []
        for attempt, resources in chosen:
            try:
                task = await self._blocking(self._task, attempt)
                launches.append({**task, "agent_id": {"value": offer.agent}, "resources": resources})
            except GpuceError as error:
                attempt.report(Ended({"cause": "refused", "message": str(error)}))
        if launches:
            operation = {"type": "LAUNCH", "launch": {"task_infos": launches}}
            await self._call("ACCEPT", offer_ids=[offer.id], operations=[operation], filters=_FILTERS)
        else:
            await self._call("DECLINE", offer_ids=[offer.id], filters=_FILTERS)

    def _choose(self, offer: Offer) -> list[tuple[MesosAttempt, list[Message]]]:
        """Opens an attempt for each job that fits in what the better ones leave."""
        chosen = []
        for job in self._ready_jobs():
            if resources := offer.take(amounts(job.spec), terms_of(job.submission)["wishes"]):
                handle = MesosHandle(
                    framework=self._id or "",
                    agent=offer.agent,
                    url=offer.url,
                    node=offer.node,
                    launched_at=time.time(),
                )
                attempt = self._queue.begin(job, self._target, handle)
                attempt.report(Acknowledged(tasks.task_id(job), f"starting on {offer.node}", "starting"))
                self._attempts.follow(attempt)
                chosen.append((attempt, resources))
        return chosen

    def _task(self, attempt: MesosAttempt) -> Message:
        job, home = attempt.job, self._target.site.home
        try:
            jobfiles.provide(job, home)
            with acting_as(job.submission.owner.uid):
                # No shepherd will take it, and a damaged store must not launch it again.
                files.take(attempt.files, files.Taker(token=attempt.token))
                context = disk.read_json(context_file(job.submission, home))
                return task_for(self._target, job, context)
        except OSError as error:
            raise GpuceError(f"cannot use the job's files: {error}") from None
        except (ValueError, TypeError, LookupError, AttributeError):
            # Its owner can put anything there, and other users' jobs must not suffer for it.
            raise GpuceError("the file of the job's variables is missing or damaged") from None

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

    async def _reconcile(self, attempts: list[MesosAttempt]) -> None:
        """A master that waits for an agent says nothing of its tasks, so it is asked again, ever less often."""
        unanswered = any(attempt.job.stale for attempt in attempts)
        gap = self._unanswered_for if unanswered else _RECONCILE_SECONDS
        before = time.time() - _LAUNCH_SECONDS
        settled = [one for one in attempts if one.handle.get("heard") or one.handle["launched_at"] < before]
        if settled and time.monotonic() - self._reconciled_at > gap:
            self._reconciled_at = time.monotonic()
            self._unanswered_for = min(2 * gap, _RECONCILE_SECONDS) if unanswered else 1
            await self._call("RECONCILE", tasks=list(map(_about, settled)))

    async def _kill_those_due(self) -> None:
        while self.to_kill:
            attempt = self.to_kill.pop()
            await self._queue.durable()
            if attempt.life is not None and "ending" not in attempt.handle:
                await self._call("KILL", **_about(attempt))

    def _open_attempts(self) -> list[MesosAttempt]:
        return [one for one in self._target.attempts.values() if one.job.submission.pool == self._master]

    def _ready_jobs(self) -> list[StoredJob]:
        return [job for job in self._queue.line(self._target, _DEPTH) if job.submission.pool == self._master]

    async def _call(self, kind: str, **fields: object) -> None:
        call = {
            "framework_id": {"value": self._id},
            "type": kind,
            **({kind.lower(): fields} if fields else {}),
        }
        await self._blocking(self._subscription.call, call)

    async def _blocking(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


def _about(attempt: MesosAttempt) -> Message:
    return {"task_id": {"value": tasks.task_id(attempt.job)}, "agent_id": {"value": attempt.handle["agent"]}}
