"""The handler that tells a job's owner how to get into it. The owner's own client does the rest."""

from __future__ import annotations

from gpuce.api import calls
from gpuce.api.calls import DoorParams
from gpuce.api.types import Entrance
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.jobs import JobHandlers
from gpuce.daemon.settings import SettingsFollower
from gpuce.model.errors import Forbidden, Refused
from gpuce.model.states import State
from gpuce.queue.queue import Queue
from gpuce.system import door


class EnteringHandlers:
    def __init__(self, queue: Queue, settings: SettingsFollower, jobs: JobHandlers) -> None:
        self._queue, self._settings, self._jobs = queue, settings, jobs

    def bindings(self) -> list[Binding]:
        return [bind(calls.ENTRANCE, self.entrance)]

    async def entrance(self, caller: Caller, params: DoorParams) -> Entrance | None:
        await self._settings.follow(caller.settings)
        reader, job = await self._jobs.one(caller, params["job"])
        if not caller.owns(job):
            raise Forbidden(f"job {job.id} is {job.submission.owner.user}'s, and only its owner can enter it")
        target = self._queue.targets.get(job.spec.target)
        if not target.can_be_entered:
            raise Refused(f"job {job.id} is on {target.name}, whose jobs cannot be entered")
        if job.submission.edition == 1:
            raise Refused(f"job {job.id} is from gpuce 0.1.1, whose jobs cannot be entered")
        if reader is not self._jobs.own and job.spec.target == "local":
            raise Refused(f"job {job.id} is in the queue of {reader.host}; enter it from there")
        if job.life is None or job.state not in (State.RUNNING, State.SUSPENDED):
            return None
        return await target.entrance(job, door.name_of(job.token, params["door"]))
