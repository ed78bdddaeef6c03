"""Keeping this queue's jobs, receipts and logs as the host has them.

Each answer has the state of every job, which is short. Of those whose state has changed, and of those that run,
the next call asks for the receipt and for what their logs have gained.
"""

from __future__ import annotations

import asyncio
import heapq
import re
import time
from base64 import b64decode
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from math import inf

from gpuce.api import calls
from gpuce.api.calls import Stream
from gpuce.api.handover import (
    GIVEN_BACK,
    MOST_ASKED_ABOUT,
    AttemptNews,
    BatchStates,
    FollowParams,
    JobNews,
    JobPosition,
    LogPiece,
    QueueName,
    QueueNews,
)
from gpuce.model.attempt import Order, Receipt
from gpuce.model.errors import GpuceError, Unreachable
from gpuce.model.job import StoredJob
from gpuce.model.life import (
    Acknowledged,
    Ended,
    Held,
    InTouch,
    Missing,
    NeverStarted,
    OutOfTouch,
    Queued,
    Running,
    Started,
    Suspended,
)
from gpuce.model.receipts import checked, within_holdings
from gpuce.model.states import FINAL, ON_REQUEST, UNSTARTED, State
from gpuce.shepherd.snapshot import note_undelivered
from gpuce.system.slices import in_slices
from gpuce.targets.direct import STREAMS, CopiedLogs
from gpuce.targets.host import files
from gpuce.targets.host.attempts import (
    HandedAttempt,
    HostHandle,
    by_id_there,
    id_there,
    in_our_ids,
    is_elsewhere,
    other_node,
    stored,
)
from gpuce.targets.host.choosing import BatchChooser
from gpuce.targets.host.link import HostLink
from gpuce.targets.orders import order_for
from gpuce.targets.target import Target

# How long a call waits for a change. Logs grow without one, and are asked for sooner while they do.
_WAIT_SECONDS, _WAIT_FOR_LOGS, _WAIT_FOR_BUSY_LOGS = 10, 2, 0.2
# How often a waiting job's reason is asked for, and a running job's use so far is stored.
_REASON_SECONDS, _PROGRESS_SECONDS = 15, 30
# With more jobs than this, each one's reason is asked for more seldom.
_REASONS_AT_ONCE = 100
# After an error, and between two calls that bring no output, however soon a host answers.
_PAUSE_SECONDS, _SHORTEST_ROUND = 5, 0.05


@dataclass
class _Mirror:
    """What this daemon knows of one attempt."""

    logs: CopiedLogs | None = None
    offsets: dict[Stream, int | None] = field(default_factory=dict)
    warning: str | None = None
    # The job's state there in the last list of states, which may lack it, and in the last whole news of it.
    listed: str | None = State.WAITING
    heard: str | None = None
    is_stale_there: bool = False
    ask_at: float = 0
    # That of the progress which was stored last. It is known only a moment after the start.
    port: int | None = None
    progress_at: float = -inf

    @property
    def is_behind(self) -> bool:
        return self.listed not in (None, self.heard)

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """Changes come first, then logs, and the reasons for waiting last."""
        return not self.is_behind, self.listed in UNSTARTED, self.ask_at


class HostFollower:
    def __init__(self, target: Target[HostHandle], link: HostLink, chooser: BatchChooser) -> None:
        self._target, self._queue, self._link, self._chooser = target, target.queue, link, chooser
        # Of the attempts that the call under way is about.
        self._mirrors: dict[HandedAttempt, _Mirror] = {}
        self._by_id_there: dict[int, HandedAttempt] = {}
        # Those of them of which it may bring news that is out of date.
        self._overtaken: set[HandedAttempt] = set()
        self._cursor: str | None = None
        # The queue that answered last.
        self._answering: QueueName | None = None
        self._output_at = -inf
        self._woken = asyncio.Event()

    def wake(self) -> None:
        """The host has jobs that the call under way does not ask about."""
        self._woken.set()

    def changed(self, attempt: HandedAttempt) -> None:
        """By a command of ours."""
        self._overtaken.add(attempt)

    async def look_up(self, keys: list[str], in_part: bool = False) -> QueueNews:
        """With `in_part`, batches that are out of sight are left out, unless all are."""
        news = await self._link.ask(calls.FOLLOW, {"keys": keys, "jobs": [], "cursor": None, "timeout": 0})
        if news["out_of_sight"] and not (in_part and news["batches"]):
            raise GpuceError(
                f"the queue of another login node of {self._target.name} cannot be read at present"
            )
        self._answering = news["queue"]
        return news

    async def confirmed(self, attempts: list[HandedAttempt]) -> dict[int, HandedAttempt]:
        """Those that the host still has, by their ids there. The same ids in another queue are other jobs'."""
        if not (known := stored(attempts)):
            return {}
        states = _States((await self.look_up(_keys(known), in_part=True))["batches"])
        return by_id_there(filter(states.of, known))

    def why_unlisted(self, attempt: HandedAttempt) -> str:
        if self._is_elsewhere(attempt):
            return other_node(self._target.name, attempt.handle["queue"])
        return f"{self._target.name} no longer lists it"

    def report_wait(self, attempt: HandedAttempt, reason: str | None, code: str | None) -> None:
        if code == "dependency":
            code, reason = self._queue.why_blocked(attempt.job)
        elif f"{self._target.name}'s job" not in (reason := self._in_our_ids(reason or "queued")):
            reason = f"on {self._target.name}: {reason}"
        attempt.report(Queued(reason, code if code and re.fullmatch("[a-z_]{1,30}", code) else "queued"))

    async def run(self) -> None:
        while True:
            self._woken.clear()
            began, attempts = time.monotonic(), stored(self._target.attempts.values())
            if attempts != list(self._mirrors):
                self._mirrors = {one: self._mirrors.get(one) or _Mirror() for one in attempts}
                self._by_id_there = by_id_there(attempts)
            try:
                await (self._catch_up() if attempts else self._woken.wait())
            except GpuceError as error:
                async for attempt in in_slices(attempts):
                    attempt.report(OutOfTouch())
                self._cursor = None
                is_the_link = isinstance(error, Unreachable) and self._link.fault
                await (self._link.until_worth_trying() if is_the_link else asyncio.sleep(_PAUSE_SECONDS))
            if attempts and self._output_at < began and not self._woken.is_set():
                await asyncio.sleep(began + _SHORTEST_ROUND - time.monotonic())

    async def _catch_up(self) -> None:
        self._overtaken.clear()
        asked, timeout = self._next_questions()
        if (news := await self._unless_woken(asked, timeout)) is None:
            return
        self._cursor, self._answering, states = news["cursor"], news["queue"], _States(news["batches"])
        out_of_sight = set(news["out_of_sight"])
        async for attempt, mirror in in_slices(self._mirrors.items()):
            mirror.listed = states.of(attempt)
            if mirror.listed is None:
                may_be_there = attempt.handle["key"] in out_of_sight or self._is_elsewhere(attempt)
                attempt.report(OutOfTouch() if may_be_there else Missing())
            elif attempt.job.stale and not (mirror.is_behind or mirror.is_stale_there):
                attempt.report(InTouch())
        told = {one["id"]: one for one in news["jobs"]}
        ask_at = time.monotonic() + _REASON_SECONDS * max(len(self._mirrors) / _REASONS_AT_ONCE, 1)
        async for there, attempt in in_slices(sorted(asked.items())):
            mirror = self._mirrors[attempt]
            mirror.heard, mirror.ask_at = mirror.listed, ask_at
            if mirror.listed and there in told and attempt.life:
                await self._take(attempt, mirror, told[there])

    def _is_elsewhere(self, attempt: HandedAttempt) -> bool:
        return self._answering is not None and is_elsewhere(attempt.handle["queue"], self._answering)

    def _next_questions(self) -> tuple[dict[int, HandedAttempt], float]:
        """The jobs to ask about, by their ids there, and how long the host may wait for a change."""
        now, mirrors = time.monotonic(), self._mirrors
        due = [one for one, its in mirrors.items() if its.listed and (its.ask_at <= now or its.is_behind)]
        if not (chosen := heapq.nsmallest(MOST_ASKED_ABOUT, due, key=lambda one: mirrors[one].rank)):
            return {}, _WAIT_SECONDS
        asked = {id_there(one): one for one in chosen}
        if mirrors[chosen[0]].is_behind:
            return asked, 0
        return asked, min(max((now - self._output_at) / 4, _WAIT_FOR_BUSY_LOGS), _WAIT_FOR_LOGS)

    async def _unless_woken(self, asked: dict[int, HandedAttempt], timeout: float) -> QueueNews | None:
        params: FollowParams = {
            "keys": _keys(self._mirrors),
            "jobs": list(map(self._position, asked.values())),
            "cursor": self._cursor,
            "timeout": timeout,
        }
        answer = asyncio.ensure_future(self._link.call(calls.FOLLOW, params))
        if timeout > _WAIT_FOR_BUSY_LOGS and self._link.fault is None:
            woken = asyncio.ensure_future(self._woken.wait())
            await asyncio.wait([answer, woken], return_when=asyncio.FIRST_COMPLETED)
            woken.cancel()
            if answer.cancel():
                return None
        return await answer

    def _position(self, attempt: HandedAttempt) -> JobPosition:
        offsets = self._mirrors[attempt].offsets
        return {
            "id": id_there(attempt),
            "attempts": attempt.handle["earlier"],
            "stdout": offsets.get("stdout"),
            "stderr": offsets.get("stderr"),
        }

    async def _take(self, attempt: HandedAttempt, mirror: _Mirror, news: JobNews) -> None:
        state, told = State(news["state"]), news["attempt"]
        mirror.heard, mirror.is_stale_there = state, news["stale"]
        if state not in UNSTARTED or news["reason_code"] == "starting":
            mirror.ask_at = time.monotonic()
        if told is not None:
            if not await self._copy_logs(attempt, mirror, told) or told["more"]:
                mirror.heard = None
            if told["over"] and mirror.heard:
                await self._close(attempt, mirror, told)
                return
            self._note_start(attempt, mirror, told)
        elif state in FINAL and not news["stale"]:
            self._close_unstarted(attempt, news)
            return
        if attempt in self._overtaken:
            mirror.heard = None
        elif state is State.WAITING:
            self.report_wait(attempt, news["reason"], news["reason_code"])
        elif state is State.HELD:
            attempt.report(Held(self._in_our_ids(news["reason"] or "held")))
        elif state not in FINAL:
            attempt.report(Suspended() if state is State.SUSPENDED else Running())
        if news["stale"]:
            attempt.report(OutOfTouch())

    def _note_start(self, attempt: HandedAttempt, mirror: _Mirror, told: AttemptNews) -> None:
        progress = _receipt(told)
        is_due = time.monotonic() > mirror.progress_at + _PROGRESS_SECONDS
        if progress.get("started_at") and (is_due or progress.get("port") != mirror.port):
            if mirror.progress_at == -inf:
                self._output_at = time.monotonic()
            mirror.progress_at, mirror.port = time.monotonic(), progress.get("port")
            attempt.report(Started({**progress, "ended_at": None, "exit_code": None, "signal": None}))

    async def _close(self, attempt: HandedAttempt, mirror: _Mirror, told: AttemptNews) -> None:
        job, receipt, native_id = attempt.job, _receipt(told), attempt.job.native_id
        if mirror.warning:
            receipt["warnings"] = [*receipt.get("warnings", ()), mirror.warning]
        if message := receipt.get("message"):
            receipt["message"] = self._in_our_ids(message)
        if (job.spec.sandbox is not None or job.spec.payload) and not told["again"]:
            try:
                gather = partial(files.gather_outputs, job=job, home=self._target.site.home)
                if warnings := await self._link.use(gather):
                    receipt["warnings"] = [*receipt.get("warnings", ()), *warnings]
            except Unreachable:
                mirror.heard = None
                raise
            except GpuceError as error:
                note_undelivered(receipt, str(error))
        if attempt.life is None or native_id is None:
            return
        if receipt.get("cause") == "cancelled" and not job.cancelling:
            receipt["message"] = self._cancelled_there(job, receipt.get("message"))
        if told["again"]:
            handle: HostHandle = {**attempt.handle, "earlier": attempt.handle["earlier"] + 1}
            following = self._queue.go_on(attempt, receipt, handle)
            following.report(Acknowledged(native_id, f"queued on {self._target.name}"))
        else:
            attempt.report(Ended(receipt, again=False))

    def _close_unstarted(self, attempt: HandedAttempt, news: JobNews) -> None:
        """This queue decides anew about a job that was given back, or that waited in vain for another."""
        job = attempt.job
        attempt.report(NeverStarted())
        if news["reason_code"] == "dependency":
            if job.state not in FINAL:
                self._chooser.keep_waiting(job.submission)
        elif news["reason_code"] != GIVEN_BACK:
            self._queue.cancel(job, self._cancelled_there(job, news["reason"]))

    def _cancelled_there(self, job: StoredJob, reason: str | None) -> str:
        if job.spec.foreground:  # `run` goes to the host by itself.
            return self._in_our_ids(reason or ON_REQUEST)
        said = f": {self._in_our_ids(reason)}" if reason and reason != ON_REQUEST else ""
        return f"cancelled on {self._target.name}, outside this queue{said}"

    def _in_our_ids(self, text: str) -> str:
        return in_our_ids(text, self._target.name, self._by_id_there)

    async def _copy_logs(self, attempt: HandedAttempt, mirror: _Mirror, told: AttemptNews) -> bool:
        """False if an earlier daemon has copied some, so that the host must be asked again from there."""
        pieces = {stream: told[stream] for stream in STREAMS}
        has_output = any(piece["data"] for piece in pieces.values())
        if has_output:
            self._output_at = time.monotonic()
        if mirror.warning is None and (has_output or mirror.logs is None) and attempt.life is not None:
            site = self._target.site
            try:
                order = order_for(attempt.job, site.home, site.settings)
                return await asyncio.to_thread(_write, order, mirror, pieces)
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", error)
                mirror.warning = (
                    f"its logs are whole only on {self._target.name}, since writing them failed: {cause}"
                )
        mirror.offsets = {stream: piece["end"] for stream, piece in pieces.items()}
        return True


class _States:
    """A host's list of them."""

    def __init__(self, batches: dict[str, BatchStates]) -> None:
        self._first_ids = {key: batch["id"] for key, batch in batches.items()}
        self._ranges = sorted(
            (start, stop, state)
            for batch in batches.values()
            for state, ranges in batch["states"].items()
            for start, stop in ranges
        )

    def of(self, attempt: HandedAttempt) -> str | None:
        there = id_there(attempt)
        place = bisect_right(self._ranges, there, key=lambda ids: ids[0])
        is_ours = self._first_ids.get(attempt.handle["key"]) == there - attempt.handle["place"]
        return (
            self._ranges[place - 1][2] if is_ours and place and there < self._ranges[place - 1][1] else None
        )


def _keys(attempts: Iterable[HandedAttempt]) -> list[str]:
    return list({one.handle["key"] for one in attempts})


def _receipt(told: AttemptNews) -> Receipt:
    sound = checked(told["receipt"])
    return within_holdings(sound) if sound else {"cause": "lost", "message": "its receipt is damaged"}


def _write(order: Order, mirror: _Mirror, pieces: dict[Stream, LogPiece]) -> bool:
    """It blocks."""
    logs = mirror.logs or CopiedLogs(order)
    follows_on = mirror.logs is not None or not logs.begun
    mirror.logs = logs
    for stream, piece in pieces.items():
        if follows_on:
            logs.add(stream, b64decode(piece["data"]), piece["end"])
        mirror.offsets[stream] = logs.position(stream, None)
    return follows_on
