"""What the system daemon adds to an attempt's life: it confines the job, can always end it, and vouches for its use."""

from __future__ import annotations

import asyncio
import logging
import signal
import time
from dataclasses import dataclass, field

from gpuce.devices.machine import Machine
from gpuce.model.attempt import Order
from gpuce.model.life import Ended, NeverStarted, OutOfMemory
from gpuce.model.states import out_of_memory
from gpuce.system import tree
from gpuce.targets.local import confinement, orphans
from gpuce.targets.local.confinement import Allowance
from gpuce.targets.local.orphans import LocalAttempt, LocalHandle
from gpuce.targets.local.shepherds import ShepherdProcess
from gpuce.targets.local.witness import Witness
from gpuce.targets.target import Site

log = logging.getLogger(__name__)


@dataclass
class _Force:
    since: float = field(default_factory=time.monotonic)
    # A kill must be over before the shepherd gets its next job.
    killing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Warden:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._witness = Witness(site.queue)
        # By the attempt's token.
        self._forced: dict[str, _Force] = {}

    def note_start(self, handle: LocalHandle, shepherd: ShepherdProcess, allowance: Allowance) -> None:
        shepherd.enclose()
        handle["began"] = time.monotonic()
        if cgroup := shepherd.cgroup:
            handle["cgroup"], handle["counters"] = cgroup.folders, cgroup.counters()
            handle["memory"] = allowance.memory

    async def confine(
        self,
        attempt: LocalAttempt,
        shepherd: ShepherdProcess,
        order: Order,
        allowance: Allowance,
        machine: Machine,
    ) -> None:
        """Before the order is sent. Raises OSError if the job must not start."""
        if refusal := shepherd.enclosed and await shepherd.enclosed:
            log.warning("job %d runs without a cgroup: %s", attempt.job.id, refusal)
            attempt.keep({**attempt.handle, "cgroup": {}, "memory": None})
        if shepherd.cgroup is None or refusal:
            order["isolate"] = True
        else:
            await asyncio.to_thread(confinement.confine, shepherd.cgroup, order, allowance, machine)

    def watch(self, attempts: list[LocalAttempt]) -> None:
        """For about once a second."""
        if attempts:
            self._witness.note_the_time()
        for attempt in attempts:
            if (limit := attempt.handle.get("memory")) and confinement.used_by(attempt).oom_kills:
                attempt.report(OutOfMemory(out_of_memory(limit)))

    async def recover(self, attempt: LocalAttempt) -> None:
        self._witness.unwatched.add(attempt.job.id)
        if await asyncio.to_thread(confinement.has_processes, attempt):
            self._witness.unwatched.discard(attempt.job.id)

    def welcome_back(
        self, attempt: LocalAttempt, shepherd: ShepherdProcess, attempts: list[LocalAttempt]
    ) -> None:
        """A store that lost the end of the shepherd's earlier jobs must not take this one's processes for theirs."""
        self._witness.unwatched.discard(attempt.job.id)
        shepherd.cgroup = confinement.cgroup_of(attempt)
        for other in attempts:
            handle = other.handle
            if other is not attempt and handle["pid"] == shepherd.pid and orphans.is_alive(handle):
                self._witness.unwatched.add(other.job.id)
                other.keep({**handle, "pid": -1, "birth": None, "cgroup": {}, "memory": None})

    async def force(self, attempt: LocalAttempt) -> bool:
        """Returns whether it is time to give the attempt up.

        Its shepherd is spared for as long as it may be clearing up, since only it knows the exit status.
        """
        spec, pid, overrun = attempt.job.spec, attempt.handle["pid"], self._site.settings.system.max_overrun
        again = attempt.token in self._forced
        force = self._forced.setdefault(attempt.token, _Force())
        late = time.monotonic() - force.since
        stopped = orphans.is_alive(attempt.handle) and tree.is_stopped(pid)
        hopeless = late > overrun or (stopped and again)
        clears_up = spec.sandbox is not None or spec.snapshot or spec.image or spec.gpu_mode
        if (hopeless or stopped or not clears_up) and not force.killing.locked():
            async with force.killing:
                await asyncio.to_thread(confinement.kill, attempt, hopeless)
                if stopped and not hopeless:
                    tree.send([pid], signal.SIGCONT)
        return late > overrun + orphans.UNDO_SECONDS

    async def finish(
        self, attempt: LocalAttempt, ending: Ended | NeverStarted, certain: bool
    ) -> Ended | NeverStarted:
        """The true ending, once its processes have gone. It must not be forced any more.

        An ending that is `certain` does not rest on anything that the job's owner could do.
        """
        if force := self._forced.pop(attempt.token, None):
            await force.killing.acquire()
        killed = await confinement.clear(attempt)
        vouched = self._witness.vouch(attempt, ending, confinement.used_by(attempt), killed)
        return ending if certain else vouched
