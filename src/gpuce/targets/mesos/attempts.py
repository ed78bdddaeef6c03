"""Open attempts: what their updates mean for the ledger, and copying their logs from the agents' sandboxes.

All that is known of an attempt is in its job's `handle`, so a new daemon carries on from there:

  framework, agent, url, node   where it was launched
  launched_at
  heard                         an update has shown that it was
  started_at, timed_out_at
  missing_since                 since when its agent has been out of reach
  ending, over_since            its receipt, which waits for the rest of the logs
  unlaunched                    the master does not know it, so its launch may never have arrived
"""

from __future__ import annotations

import asyncio
import base64
import time
from collections.abc import Callable
from typing import Any

from gpuce.model.attempt import Order, Receipt
from gpuce.model.errors import GpuceError
from gpuce.model.job import Job
from gpuce.model.states import State
from gpuce.system.owners import OwnerPool, on_behalf_of
from gpuce.targets.direct import STREAMS, CopiedLogs, Stream
from gpuce.targets.mesos import tasks
from gpuce.targets.mesos.api import Client, Message, Rejected
from gpuce.targets.orders import order_for
from gpuce.targets.target import Target

# An agent gives 64 KiB a request. After this many, other jobs' logs get their turn.
_READS_AT_ONCE = 64


class Attempts:
    def __init__(self, target: Target, threads: OwnerPool) -> None:
        self._target = target
        self._ledger = target.ledger
        self._threads = threads
        self._followed: set[str] = set()
        self._hurry: dict[int, asyncio.Event] = {}

    def follow(self, job: Job, spawn: Callable[[Any], object]) -> None:
        if job.token not in self._followed:
            self._followed.add(job.token)
            self._hurry[job.id] = asyncio.Event()
            spawn(self._follow(job, job.token))

    def remember(self, job: Job, **facts: object) -> None:
        job.handle.update(facts)
        self._ledger.jobs.save(job)

    def update(self, job: Job, status: Message) -> None:
        """Updates may be repeated, and the master's answers may overtake an agent's."""
        state, reason, handle = status["state"], status.get("reason"), job.handle
        reconciled = reason == "REASON_RECONCILIATION"
        if "ending" in handle:
            return
        if state in tasks.OUT_OF_REACH:
            job.stale = True
            self.remember(job, missing_since=handle.get("missing_since") or time.time())
        elif reason == "REASON_INVALID_OFFERS":
            self._ledger.void(job)
        elif state in tasks.LIVE or (reconciled and state in tasks.EXITED):
            # The master's answer lacks the exit status. The agent's own update is repeated until it is heard.
            job.stale = False
            self.remember(job, heard=True, missing_since=None)
            if state == "TASK_RUNNING":
                self._started(job, status.get("timestamp") or time.time())
        elif state in tasks.FINAL:
            self.end(job, tasks.ending(status))
            self.remember(job, unlaunched=reconciled and state == "TASK_GONE" and not handle.get("heard"))

    def end(self, job: Job, receipt: Receipt) -> None:
        stopped_at = job.handle.get("timed_out_at")
        # Word of an ending in good time may arrive late.
        if stopped_at and (
            receipt.get("cause") == "cancelled" or (receipt.get("ended_at") or 0) > stopped_at
        ):
            receipt = {**receipt, "cause": "timeout", "message": "it reached its time limit"}
        self.remember(job, ending=receipt, over_since=time.time())
        if job.id in self._hurry:
            self._hurry[job.id].set()

    def _started(self, job: Job, at: float) -> None:
        self.remember(job, started_at=min(at, job.handle.get("started_at", at)))
        self._ledger.note(job, _progress(job))
        self._ledger.move(job, State.RUNNING)

    async def _follow(self, job: Job, token: str) -> None:
        site, hurry = self._target.site, self._hurry[job.id]
        order = order_for(job, site.home, site.settings)
        while job.open and job.token == token:
            hurry.clear()
            handle, more = dict(job.handle), False
            patience = self._target.settings.patience
            if "ending" in handle or "started_at" in handle:
                more = await self._copy_and_settle(job, order, handle)
            if job.open and "ending" not in job.handle and _since(job.handle.get("missing_since")) > patience:
                self.end(job, {"cause": "lost", "message": f"Mesos has lost its agent, {handle['node']}"})
            elif job.open and not more:
                timer = asyncio.get_running_loop().call_later(self._target.settings.poll_interval, hurry.set)
                await hurry.wait()
                timer.cancel()
        self._followed.remove(token)
        if self._hurry.get(job.id) is hurry:
            del self._hurry[job.id]

    async def _copy_and_settle(self, job: Job, order: Order, handle: dict[str, Any]) -> bool:
        """`handle` is from before the copying, so an ending in it means that the logs are whole."""
        copier = _Copier(Client(self._target.settings), order, handle, tasks.task_id(job))
        with on_behalf_of(job.submission.owner.uid):
            await asyncio.get_running_loop().run_in_executor(self._threads, copier.copy)
        if copier.more or "ending" not in handle:
            return copier.more
        if copier.no_sandbox and handle.get("unlaunched"):
            self._ledger.void(job)
            return False
        receipt: Receipt = {**_progress(job), **handle["ending"]}
        if copier.failure:
            # An agent that Mesos has given up is not waited for again.
            hopeless = copier.final or receipt.get("cause") in ("lost", "node_failure")
            if not hopeless and _since(handle["over_since"]) < self._target.settings.patience:
                job.stale = True
                return False
            if "started_at" in handle:
                receipt["warnings"] = [f"the end of its logs could not be copied: {copier.failure}"]
        if started_at := receipt.get("started_at"):
            receipt["seconds"] = max((receipt.get("ended_at") or time.time()) - started_at, 0)
        self._ledger.finish(job, receipt)
        return False


class _Copier:
    """One round of copying, in a thread."""

    def __init__(self, client: Client, order: Order, handle: dict[str, Any], task_id: str) -> None:
        self.more = False
        self.failure: str | None = None
        # The agent's answer will not change.
        self.final = self.no_sandbox = False
        self._client, self._order = client, order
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
        except (GpuceError, OSError, KeyError, ValueError) as error:
            status = error.status if isinstance(error, Rejected) else None
            self.failure, self.more = str(error), False
            self.final, self.no_sandbox = status in (401, 403, 404), status == 404 and not logs.begun

    def _read(self, logs: CopiedLogs, stream: Stream) -> bool:
        """Returns whether the file has more."""
        offset = logs.position(stream, 0)
        call = {"type": "READ_FILE", "read_file": {"path": f"{self._sandbox}/{stream}", "offset": offset}}
        answer = self._client.post(self._url, call)["read_file"]
        data = base64.b64decode(answer["data"])
        logs.add(stream, data, offset + len(data))
        return offset + len(data) < int(answer["size"])


def _progress(job: Job) -> Receipt:
    if "started_at" not in job.handle:
        return {}
    return {
        "node": job.handle["node"],
        "started_at": job.handle["started_at"],
        "devices": [{}] * job.spec.gpus,
    }


def _since(moment: float | None) -> float:
    return time.time() - moment if moment else 0
