"""What a daemon does about the others that share its state folder.

It reads their jobs, passes calls on to them, and takes over the batch jobs of those that have gone.
"""

from __future__ import annotations

import asyncio
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count
from math import inf
from typing import cast

from gpuce.api import calls
from gpuce.api.calls import Call, ControlParams, Params, Result
from gpuce.api.types import Changed, unchanged
from gpuce.connections.envelope import DaemonReply
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding
from gpuce.daemon.hosts import messages, presence
from gpuce.daemon.hosts.neighbour import Neighbour
from gpuce.daemon.hosts.takeover import take_over
from gpuce.daemon.jobreader import JobReader
from gpuce.daemon.selection import select
from gpuce.daemon.settings import SettingsFollower
from gpuce.model.errors import KINDS, GpuceError
from gpuce.model.job import Submission
from gpuce.model.states import FINAL, UNFINISHED, State
from gpuce.queue.queue import Queue
from gpuce.shepherd import files
from gpuce.store import names
from gpuce.store.selection import Selection
from gpuce.store.store import Store
from gpuce.system.slices import in_slices
from gpuce.targets import keepers
from gpuce.targets.jobfiles import files_of

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 15
# How long a command waits for a take-over, and how long after one that failed the next is tried.
_TAKEOVER_SECONDS = 5
_RETRY_SECONDS = 60
# An allocation that has been quiet for this long is left out of a plain `ls`.
_LATELY_SECONDS = 24 * 3600
_MAX_COPIES = 32


class Neighbourhood:
    """With `read_only`, this host's store is read as the others are, and nothing is taken over."""

    def __init__(self, queue: Queue, settings: SettingsFollower, read_only: bool = False) -> None:
        self._settings, self._read_only = settings, read_only
        self._queue, self._home = queue, queue.site.home
        self._known: dict[str, Neighbour] = {}
        self._taking = asyncio.Lock()
        self._rescues: dict[str, asyncio.Task[None]] = {}
        self._tried_at: dict[str, float] = {}
        self._awaited = queue.prerequisites.elsewhere

    async def listed(self, lately: bool) -> list[JobReader]:
        """A listing inside an allocation is of that allocation's jobs alone."""
        if self._home.system or self._home.in_allocation:
            return await self._readers([self._home.instance] * self._read_only)
        return await self._readers(
            await asyncio.to_thread(self._instances, self._is_lately_used if lately else None)
        )

    async def holding(self, ranges: Sequence[range]) -> list[JobReader]:
        """Those that may have some of these ids. Any host may have taken a job over, but no allocation."""

        def find() -> tuple[list[str], set[str]]:
            others = self._instances(None)
            origins = names.origins(self._home, ranges) if others else set()
            return [instance for instance in others if "+" not in instance or instance in origins], origins

        if self._home.system:
            return []
        instances, origins = await asyncio.to_thread(find)
        last_id = max(ids.stop for ids in ranges) - 1
        for instance in origins & self._known.keys():
            self._known[instance].expect_job(last_id)
        return await self._readers(instances)

    async def control(self, reader: JobReader, caller: Caller, params: ControlParams) -> Changed:
        """Has the other host carry it out. If that has gone, what can be is taken over, for our caller to act on."""
        neighbour, verb = self._neighbour(reader.host), params["verb"]
        neighbour.expect_change()
        reader = await neighbour.reader() or reader
        selection = await select(reader.store, caller, params, looking=False)
        if caller.principal.subject is not None:
            # The other host acts with the rights of the whole account, which subjects may share.
            params = {**params, "ids": (await selection.ids()).words()}
        if not neighbour.gone:
            try:
                # Its clock may differ from ours, and it removes the message once it has acted.
                params = {**params, "asked_at": 1e18}
                return await self.pass_on(reader.host, caller, calls.CONTROL, params)
            except GpuceError as error:
                return unchanged(str(error))
        if verb == "cancel":
            selection = selection.only(UNFINISHED)
        first_ids = {job.submission.id async for page in selection.pages() for job in page}
        named = {first_id: reader.store.submissions.get(first_id) for first_id in sorted(first_ids)}
        await self._take_over(neighbour, reader, named.values(), to_purge=verb == "purge")
        # Another command may have taken some of them meanwhile.
        if all(map(self._queue.store.submissions.exists, named)):
            return unchanged()
        problem = (
            f"no daemon is running on {reader.host}, and this host cannot reach its jobs; {verb} them there"
        )
        if verb == "cancel":
            await asyncio.to_thread(messages.leave_cancel, self._home, reader.host, params)
            await self._ask_shepherds_to_stop(selection)
            problem = (
                f"no daemon is running on {reader.host}, so the cancel takes full effect only once one does"
            )
        return unchanged(problem)

    async def pass_on(self, host: str, caller: Caller, call: Call[Params, Result], params: Params) -> Result:
        """That host answers with the rights of the whole account. Its silence is no refusal."""
        name, passed = secrets.token_hex(8), messages.PassedCall(call.name, params, caller.settings)
        await asyncio.to_thread(messages.ask, self._home, host, name, passed)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            await asyncio.sleep(0.2)
            if reply := await asyncio.to_thread(messages.collect_answer, self._home, host, name):
                self._neighbour(host).expect_change()
                if "error" in reply:
                    raise KINDS.get(reply.get("kind", ""), GpuceError)(reply["error"])
                return cast(Result, reply["result"])
        if passed.is_cancel:
            raise GpuceError(f"gpuce on {host} has not answered; it will cancel the jobs when it does")
        await asyncio.to_thread(messages.withdraw, self._home, host, name)
        raise GpuceError(
            f"gpuce on {host} has not answered within {_ANSWER_SECONDS} s; look at the jobs, and try again"
        )

    def has_gone(self, host: str) -> bool:
        """As of its last reader."""
        return host in self._known and self._known[host].gone

    async def holder_of(self, key: str) -> str | None:
        """The other host that has taken a key. A copy of its store may not show that yet, or ever."""
        host = None if self._home.system else await asyncio.to_thread(names.foreign_holder, self._home, key)
        if host is not None:
            self._neighbour(host).expect_change()
        return host

    async def reader_of(self, host: str) -> JobReader | None:
        return next(iter(await self._readers([host])), None)

    async def inherit_key(self, host: str, key: str) -> None:
        """From a host whose daemon ended after it had taken the key, and before it had stored any job under it."""
        if lock := await asyncio.to_thread(presence.keep_away, self._home, host):
            with lock:
                reader = await self._neighbour(host).reader(fresh=True)
                if (
                    reader
                    and not reader.store.submissions.with_key(key)
                    and await self.holder_of(key) == host
                ):
                    await asyncio.to_thread(names.move_key, self._home, key)
                    return
        raise GpuceError(
            f"{host} may have the job already, and nothing shows until a daemon runs there again"
        )

    def expect_changes(self) -> None:
        for neighbour in self._known.values():
            neighbour.expect_change()

    async def run(self, bindings: Iterable[Binding]) -> None:
        """`bindings` answer the calls that other hosts pass on."""
        handlers = {one.call.name: one.handler for one in bindings}
        if self._home.system:
            return
        if await asyncio.to_thread(self._instances, None):
            await self._note_awaited(
                map(self._queue.store.submissions.get, self._queue.store.tallies.submissions(UNFINISHED))
            )
        self._queue.site.spawn(self._watch_the_others())
        for second in count():
            with suppress(OSError):
                mail = await asyncio.to_thread(messages.read, self._home, self._home.instance)
                if mail.taken:
                    raise keepers.TakenOver(f"another host has taken over submission {mail.taken[0]}")
                for name, call in mail.asked.items():
                    sender = messages.SENDER._replace(settings=call.settings)
                    try:
                        reply: DaemonReply = {"result": await handlers[call.method](sender, call.params)}
                    except GpuceError as error:
                        kind = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in KINDS)
                        reply = {"error": str(error), "kind": kind}
                    await self._queue.durable()
                    await asyncio.to_thread(messages.answer, self._home, name, reply)
            if second % presence.BEAT_SECONDS == 0:
                self._queue.site.spawn(asyncio.to_thread(presence.beat, self._home))
            await asyncio.sleep(1)

    async def _watch_the_others(self) -> None:
        for second in count():
            with suppress(OSError, GpuceError):  # Another host's store may be damaged.
                if second % presence.BEAT_SECONDS == 0 and not self._home.in_allocation:
                    await self._readers(await asyncio.to_thread(self._instances, self._may_have_orphans))
                await self._look_at_awaited()
            await asyncio.sleep(1)

    def _instances(self, wanted: Callable[[str], bool] | None) -> list[str]:
        hosts = self._home.hosts
        others = [
            name
            for name in os.listdir(hosts)
            if (self._read_only or name != self._home.instance) and os.path.exists(f"{hosts}/{name}/store.db")
        ]
        return list(filter(wanted, others))

    def _is_lately_used(self, instance: str) -> bool:
        changed_at = os.path.getmtime(f"{self._home.hosts}/{instance}")
        return (
            "+" not in instance
            or time.time() - changed_at < _LATELY_SECONDS
            or presence.has_batch_jobs(self._home, instance)
        )

    def _may_have_orphans(self, instance: str) -> bool:
        return presence.has_batch_jobs(self._home, instance) and presence.is_gone(self._home, instance)

    def _neighbour(self, instance: str) -> Neighbour:
        self._known[instance] = neighbour = self._known.pop(instance, None) or Neighbour(self._home, instance)
        if len(self._known) > _MAX_COPIES:
            del self._known[next(iter(self._known))]
        return neighbour

    async def _readers(self, instances: Iterable[str]) -> list[JobReader]:
        readers = []
        for neighbour in map(self._neighbour, instances):
            try:
                if (reader := await neighbour.reader()) and await self._rescue(neighbour, reader):
                    reader = await neighbour.reader()
                readers += [reader] if reader else []
            except (GpuceError, OSError) as error:
                log.warning("cannot read the jobs of %s: %s", neighbour.instance, error)
        return readers

    async def _rescue(self, neighbour: Neighbour, reader: JobReader) -> bool:
        """Takes over its unfinished batch jobs if it has gone. Returns whether that was tried."""
        name, store = neighbour.instance, reader.store
        if (
            self._read_only
            or not neighbour.gone
            or time.monotonic() - self._tried_at.get(name, -inf) < _RETRY_SECONDS
        ):
            return False

        async def rescue(orphans: list[Submission]) -> None:
            try:
                if len(await self._take_over(neighbour, reader, orphans, to_purge=False)) < len(orphans):
                    self._tried_at[name] = time.monotonic()
            except (GpuceError, OSError) as error:
                log.warning("cannot take over the jobs of %s: %s", name, error)
                self._tried_at[name] = time.monotonic()
            finally:
                del self._rescues[name]

        if name not in self._rescues:
            unfinished = map(store.submissions.get, neighbour.unfinished)
            if not (orphans := [one for one in unfinished if "local" not in one.targets]):
                return False
            self._rescues[name] = asyncio.create_task(rescue(orphans))
        await asyncio.wait([self._rescues[name]], timeout=_TAKEOVER_SECONDS)
        return True

    async def _take_over(
        self, neighbour: Neighbour, reader: JobReader, wanted: Iterable[Submission], to_purge: bool
    ) -> list[Submission]:
        """An allocation takes nothing, since it will end too."""
        if self._home.in_allocation or not await asyncio.to_thread(
            presence.knows_of_keepers, self._home, reader.host
        ):
            return []
        await self._settings.refresh()  # Their target may be newer than this daemon.
        reachable: dict[tuple[str, str], bool] = {}
        possible = []
        for submission in wanted:
            if to_purge and submission.id not in neighbour.unfinished:
                possible.append(submission)
                continue
            for name in submission.targets:
                there = submission.revised(submission.places.get(name, ""))
                if (place := (name, there.pool)) not in reachable:
                    reachable[place] = False
                    with suppress(GpuceError):
                        reachable[place] = await self._queue.targets.get(name).reaches(there)
                if not reachable[place]:
                    break
            else:
                possible.append(submission)
        async with self._taking:
            taken = await take_over(self._queue, neighbour, possible)
        if taken:
            await asyncio.to_thread(presence.note_batch_jobs, self._home)
            await self._note_awaited(taken)
            self._queue.targets.local.shepherding.pool.guard()
        return taken

    async def _ask_shepherds_to_stop(self, selection: Selection) -> None:
        """A batch shepherd looks for the file, so it needs no daemon to hear of a cancel."""

        def ask(paths: list[str]) -> None:
            for path in paths:
                files.ask_to_cancel(path)

        jobs = [job for job in selection.with_open_attempts() if job.spec.target != "local"]
        await asyncio.to_thread(ask, [files_of(job, self._home) for job in jobs])

    async def _note_awaited(self, submissions: Iterable[Submission]) -> None:
        table = self._queue.store.dependencies
        async for _, upon, _ in in_slices(each for one in submissions for each in table.within(one.id)):
            job = self._queue.job(upon)
            if job is None or job.state in FINAL:
                self._awaited.add(upon)

    async def _look_at_awaited(self) -> None:
        """A job and what waits for it are parted if they were submitted on two hosts, or only one was taken over."""
        if not self._awaited:
            return
        stores = [self._queue.store]
        readers = await self.holding([range(min(self._awaited), max(self._awaited) + 1)])
        stores += [reader.store for reader in readers]
        async for upon in in_slices(sorted(self._awaited)):
            job = next(filter(None, (store.jobs.get(upon) for store in stores)), None)
            if job is None and (
                any(_has_purged(store, upon) for store in stores)
                or not await asyncio.to_thread(names.has_folder, self._home, upon)
            ):
                state = State.LOST  # It was purged before we saw how it had ended.
            elif job is None or job.state not in FINAL:
                continue
            else:
                state = job.state
            self._queue.prerequisites.ended(upon, state)
            self._awaited.discard(upon)


def _has_purged(store: Store, absent: int) -> bool:
    """Whether the store has the rest of that job's submission."""
    submission = store.submissions.containing(absent)
    return submission is not None and submission.id not in {one.id for one in store.submissions.in_part()}
