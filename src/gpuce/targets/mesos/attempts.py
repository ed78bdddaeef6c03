"""Open attempts: what their updates mean, and copying their logs from the agents' sandboxes."""

from __future__ import annotations

import asyncio
import base64
import time
from contextlib import suppress
from math import inf
from typing import NotRequired, TypedDict, cast

from gpuce.model.attempt import Order, Receipt
from gpuce.model.errors import GpuceError
from gpuce.model.job import Submission
from gpuce.model.life import Ended, InTouch, Missing, NeverStarted, OutOfTouch, Started
from gpuce.model.results import UnusableResult
from gpuce.shepherd import files
from gpuce.system.owners import OwnerPool, on_behalf_of
from gpuce.targets.direct import STREAMS, CopiedLogs, Stream, answer_in
from gpuce.targets.mesos import tasks
from gpuce.targets.mesos.api import MesosClient, Message, Rejected
from gpuce.targets.orders import order_for
from gpuce.targets.target import OpenAttempt, Target

# An agent gives 64 KiB a request. After this many, other jobs' logs get their turn.
_READS_AT_ONCE = 64


class MesosTerms(TypedDict):
    # The attributes that an agent must have.
    wishes: dict[str, list[str]]


class MesosHandle(TypedDict):
    """All that is known of an attempt, so that a new daemon carries on from here."""

    # Where it was launched. An attempt that the store had lost has an empty `url`.
    framework: str
    agent: str
    url: str
    node: str
    launched_at: float
    # An update has shown that it was.
    heard: NotRequired[bool]
    started_at: NotRequired[float]
    timed_out_at: NotRequired[float]
    # Its receipt, which waits for the rest of the logs.
    ending: NotRequired[Receipt]
    over_since: NotRequired[float]
    # The master does not know it, so its launch may never have arrived.
    unlaunched: NotRequired[bool]


MesosAttempt = OpenAttempt[MesosHandle]


def terms_of(submission: Submission) -> MesosTerms:
    return cast(MesosTerms, submission.terms)


class MesosAttempts:
    def __init__(self, target: Target[MesosHandle], threads: OwnerPool) -> None:
        self._target = target
        self._threads = threads
        self._hurry: dict[MesosAttempt, asyncio.Event] = {}

    def follow(self, attempt: MesosAttempt) -> None:
        self._hurry[attempt] = asyncio.Event()
        self._target.site.spawn(self._follow(attempt))

    def update(self, attempt: MesosAttempt, status: Message) -> None:
        """Updates may be repeated, and the master's answers may overtake an agent's."""
        state, reason = status["state"], status.get("reason")
        reconciled = reason == "REASON_RECONCILIATION"
        if "ending" in attempt.handle:
            return
        if state in tasks.OUT_OF_REACH:
            attempt.report(Missing())
        elif reason == "REASON_INVALID_OFFERS":
            attempt.report(NeverStarted())
        elif state in tasks.LIVE or (reconciled and state in tasks.EXITED):
            # The master's answer lacks the exit status. The agent's own update is repeated until it is heard.
            attempt.keep({**attempt.handle, "heard": True})
            attempt.report(InTouch())
            if state == "TASK_RUNNING":
                at = min(status.get("timestamp") or time.time(), attempt.handle.get("started_at", inf))
                attempt.keep({**attempt.handle, "started_at": at})
                attempt.report(Started(_progress(attempt), ago=time.time() - at))
        elif state in tasks.FINAL:
            unlaunched = reconciled and state == "TASK_GONE" and not attempt.handle.get("heard")
            attempt.keep({**attempt.handle, "unlaunched": unlaunched})
            self.end(attempt, tasks.ending(status))

    def end(self, attempt: MesosAttempt, receipt: Receipt) -> None:
        if "ending" in attempt.handle:
            return
        # Word of an ending in good time may arrive late.
        if (receipt.get("ended_at") or 0) > attempt.handle.get("timed_out_at", inf):
            receipt = {**receipt, "cause": "timeout", "message": "it reached its time limit"}
        attempt.keep({**attempt.handle, "ending": receipt, "over_since": time.time()})
        if attempt in self._hurry:
            self._hurry[attempt].set()

    async def _follow(self, attempt: MesosAttempt) -> None:
        site, hurry = self._target.site, self._hurry[attempt]
        order = order_for(attempt.job, site.home, site.settings)
        while attempt.life is not None:
            hurry.clear()
            begun = "ending" in attempt.handle or "started_at" in attempt.handle
            if not (begun and await self._copy_and_settle(attempt, order)) and attempt.life is not None:
                with suppress(TimeoutError):
                    await asyncio.wait_for(hurry.wait(), self._target.settings.poll_interval)
        del self._hurry[attempt]

    async def _copy_and_settle(self, attempt: MesosAttempt, order: Order) -> bool:
        """Returns whether there is more to copy."""
        # This is from before the copying, so an ending in it means that the logs are whole.
        handle = attempt.handle
        copier = _Copier(MesosClient(self._target.settings), order, handle, tasks.task_id(attempt.job))
        with on_behalf_of(attempt.job.submission.owner.uid):
            await asyncio.get_running_loop().run_in_executor(self._threads, copier.copy)
        if copier.more or "ending" not in handle:
            return copier.more
        if copier.no_sandbox and handle.get("unlaunched"):
            attempt.report(NeverStarted())
            return False
        receipt: Receipt = {**_progress(attempt), **handle["ending"], **copier.answer}
        if copier.failure:
            # An agent that Mesos has given up is not waited for again.
            hopeless = copier.final or receipt.get("cause") in ("lost", "node_failure")
            if not hopeless and time.time() - handle["over_since"] < self._target.settings.patience:
                attempt.report(OutOfTouch())
                return False
            if "started_at" in handle:
                receipt["warnings"] = [f"the end of its logs could not be copied: {copier.failure}"]
        if started_at := receipt.get("started_at"):
            receipt["seconds"] = max((receipt.get("ended_at") or time.time()) - started_at, 0)
        attempt.report(Ended(receipt))
        return False


class _Copier:
    """One round of copying, in a thread."""

    def __init__(self, client: MesosClient, order: Order, handle: MesosHandle, task_id: str) -> None:
        self.more = False
        self.failure: str | None = None
        # The agent's answer will not change.
        self.final = self.no_sandbox = False
        self.answer: Receipt = {}
        self._client, self._order, self._ended = client, order, "ending" in handle
        self._url = f"{handle['url']}/api/v1"
        self._sandbox = f"/frameworks/{handle['framework']}/executors/{task_id}/runs/latest"

    def copy(self) -> None:
        try:
            logs = CopiedLogs(self._order)
            for stream in STREAMS:
                for _ in range(_READS_AT_ONCE):
                    if not self._read(logs, stream):
                        break
                else:
                    self.more = True
            if self._ended and not self.more:
                self._read_result()
        except (GpuceError, OSError, KeyError, ValueError) as error:
            status = error.status if isinstance(error, Rejected) else None
            self.failure, self.more = str(error), False
            self.final, self.no_sandbox = status in (401, 403, 404), status == 404 and not logs.begun

    def _read(self, logs: CopiedLogs, stream: Stream) -> bool:
        """Returns whether the file has more."""
        offset = logs.position(stream, 0)
        data, size = self._piece(stream, offset)
        logs.add(stream, data, offset + len(data))
        return offset + len(data) < size

    def _read_result(self) -> None:
        try:
            self.answer = answer_in(self._piece(tasks.ANSWERS + files.RESULT, 0)[0])
        except Rejected as error:
            if error.status != 404:
                self.answer = {"warnings": [str(UnusableResult(f"cannot be read ({error})"))]}

    def _piece(self, name: str, offset: int) -> tuple[bytes, int]:
        """Of a file in the sandbox, with the file's size."""
        call = {"type": "READ_FILE", "read_file": {"path": f"{self._sandbox}/{name}", "offset": offset}}
        reply = self._client.post(self._url, call)["read_file"]
        return base64.b64decode(reply["data"]), int(reply["size"])


def _progress(attempt: MesosAttempt) -> Receipt:
    handle = attempt.handle
    if "started_at" not in handle:
        return {}
    return {
        "node": handle["node"],
        "started_at": handle["started_at"],
        "devices": [{}] * attempt.job.spec.gpus,
    }
