"""The handler that says who holds and waits for what."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import suppress

from gpuce.api import calls
from gpuce.api.calls import UsersParams
from gpuce.api.types import UserView
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.model.errors import Forbidden
from gpuce.model.job import Principal
from gpuce.model.states import State
from gpuce.queue.load import held_by
from gpuce.queue.queue import Queue
from gpuce.system.slices import in_slices

_ON_CARDS, _IN_LINE = (State.RUNNING, State.SUSPENDED), (State.WAITING, State.HELD)


class UserHandlers:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def bindings(self) -> list[Binding]:
        return [bind(calls.USERS, self.users)]

    async def users(self, caller: Caller, params: UsersParams) -> list[UserView]:
        if caller.principal.subject is not None:
            raise Forbidden("a WLCG token shows only its own subject's jobs")
        queue, store = self._queue, self._queue.store
        disk = None
        with suppress(OSError):
            disk = await queue.disk.use() if params["disk"] else None
        sums: dict[int, Counter[str]] = defaultdict(Counter)
        async for first, revision, state, count in in_slices(store.tallies.by_submission(_IN_LINE)):
            if store.submissions.exists(first):
                submission = store.submissions.outline(first, revision)
                sums[submission.owner.uid][state] += count
                if state is State.WAITING:
                    sums[submission.owner.uid]["gpus_wanted"] += (
                        count * submission.spec.gpus * submission.spec.nodes
                    )
        async for job in in_slices(list(queue.ledger.open.values())):
            if job.state in _ON_CARDS:
                sums[job.submission.owner.uid].update(dict[str, int](held_by(job).items(), running=1))
        recent = queue.fair_share.recent_use()
        uids = {*sums, *recent, *+queue.site.held_outside, *(disk or ())}
        views = []
        for uid in sorted(uids, key=lambda uid: (-sums[uid]["gpus"], -recent.get(uid, 0), uid)):
            own, limit = sums[uid], queue.site.settings.limits.of_user(Principal(uid))
            may_know = disk is not None and (caller.admin or uid == caller.principal.uid)
            views.append(
                UserView(
                    user=Principal(uid).user,
                    running=own["running"],
                    waiting=own[State.WAITING],
                    held=own[State.HELD],
                    gpus=own["gpus"],
                    gpus_outside=queue.site.held_outside[uid],
                    gpus_wanted=own["gpus_wanted"],
                    gpu_limit=limit.gpus,
                    cpus=own["cpus"],
                    mem=own["mem"],
                    recent_gpu_hours=round(recent.get(uid, 0) / 3600, 6),
                    share=round(recent.get(uid, 0) / (sum(recent.values()) or 1), 4),
                    weight=limit.weight or 1,
                    disk_bytes=disk[uid] if disk is not None and may_know else None,
                    held_up=queue.disk.held.get(uid),
                )
            )
        return views
