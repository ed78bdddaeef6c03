"""The service layer: all that any front end can ask of the daemon. Each public coroutine is one call."""

from __future__ import annotations

import asyncio
import os
import time
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from gpuce import __version__
from gpuce.daemon import controls, doctor
from gpuce.daemon.access import Caller
from gpuce.daemon.intake import Intake
from gpuce.daemon.selection import Selection
from gpuce.daemon.site import Targets
from gpuce.daemon.views import job_view, timestamp
from gpuce.model.attempt import Context
from gpuce.model.errors import Refused
from gpuce.model.ids import to_ranges
from gpuce.model.job import Job
from gpuce.model.states import FINAL, UNFINISHED, VERBS, State
from gpuce.shepherd import files
from gpuce.store.ledger import IS_UNFINISHED
from gpuce.store.receipts import checked
from gpuce.system import owners
from gpuce.targets.orders import files_of
from gpuce.targets.quota import Quota
from gpuce.targets.target import NoDevices, Target

_LISTED = 200
_PAGE = 2000
_RECENT_SECONDS = 24 * 3600


class Service:
    def __init__(self, targets: Targets, own_context: Context) -> None:
        self._targets = targets
        self._site = targets.site
        self._ledger = targets.site.ledger
        self._intake = Intake(targets, own_context)
        self._started_at = time.time()

    async def submit(self, caller: Caller, sent: dict[str, Any]) -> dict[str, Any]:
        submission = await self._intake.submit(sent, caller)
        return {
            "first": submission.id,
            "count": submission.count,
            "sweep": submission.sweep,
            "target": submission.spec.target,
            "warnings": submission.warnings,
        }

    async def preview(self, caller: Caller, sent: dict[str, Any]) -> dict[str, Any]:
        return await self._intake.preview(sent, caller)

    async def recent(self, caller: Caller) -> dict[str, Any]:
        """The jobs most worth a look, and how many others there are in each state."""
        visible = self._select(caller, looking=True)
        shown = visible.first("state IN ('running', 'suspended') LIMIT ?", _LISTED)
        lately = "state = ? AND ended_at > ? ORDER BY ended_at DESC LIMIT ?"
        since = time.time() - _RECENT_SECONDS
        ended = [job for state in FINAL for job in visible.first(lately, state, since, _LISTED)]
        ended.sort(key=lambda job: job.ended_at or 0, reverse=True)
        for state in State.WAITING, State.HELD:
            room = max(_LISTED - len(shown) - min(len(ended), 20), 0)
            shown += visible.first("state = ? AND ended_at IS NULL ORDER BY id LIMIT ?", state, room)
        shown += ended[: _LISTED - len(shown)]
        others = visible.counts() - Counter(job.state for job in shown)
        return {"jobs": self._views(caller, sorted(shown, key=lambda job: job.id)), "others": others}

    async def jobs(
        self, caller: Caller, after: int = 0, limit: int = _PAGE, **selection: Any
    ) -> list[dict[str, Any]]:
        """One page. The next starts after the last id of this one, and the last is empty."""
        return self._views(
            caller,
            list(islice(self._select(caller, looking=True, **selection).jobs(after), min(limit, _PAGE))),
        )

    async def show(self, caller: Caller, job: str) -> dict[str, Any]:
        found = self._one(caller, job)
        path = files_of(found, self._site.home)
        progress = None
        with owners.on_behalf_of(found.submission.owner.uid), suppress(OSError):
            progress = (
                checked(await asyncio.to_thread(files.read_progress, path, found.token))
                if found.open
                else None
            )
        receipts = self._ledger.receipts(found)
        if progress and found.open and receipts and path == files_of(found, self._site.home):
            receipts[-1] = {**receipts[-1], **progress}
        view = {**job_view(found, self._site.home, receipts), **self._wait_reason(found)}
        events = [(found.submission.submitted_at, "submitted"), *self._ledger.events(found)]
        view["events"] = [{"at": timestamp(at), "event": event} for at, event in events]
        return caller.redacted(found, view)

    async def why(self, caller: Caller, job: str) -> dict[str, Any]:
        found = self._one(caller, job)
        details = (
            await self._targets.get(found.spec.target).details(found) if found.state is State.WAITING else []
        )
        return {**await self.show(caller, job), "details": details}

    async def select(self, caller: Caller, unfinished: bool, **selection: Any) -> list[str]:
        return to_ranges(self._select(caller, **selection).ids(IS_UNFINISHED if unfinished else "1"))

    async def wait(
        self, caller: Caller, ids: list[str], timeout: float, strict: bool = True
    ) -> dict[str, Any]:
        """Returns when the jobs have all ended, or after the timeout, with how many are in each state."""
        selection = self._select(caller, looking=True, ids=ids, strict=strict)
        pending = set(selection.ids(IS_UNFINISHED))
        all_ended = asyncio.Event()

        def note(job: Job) -> None:
            if job.state in FINAL:
                pending.discard(job.id)
                if not pending:
                    all_ended.set()

        if pending:
            self._ledger.listeners.append(note)
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(all_ended.wait(), timeout)
            finally:
                self._ledger.listeners.remove(note)
        counts: Counter[str] = Counter()
        for state, count in selection.rows("state, count(*)", "GROUP BY state"):
            counts[state] += count
        done = not any(counts[state] for state in UNFINISHED)
        failures = self._select(caller, looking=True, ids=ids, states=sorted(VERBS["retry"]), strict=False)
        return {
            "done": done,
            "counts": counts,
            "failures": self._views(caller, list(islice(failures.jobs(), 10 * done))),
        }

    async def control(self, caller: Caller, verb: str, asked_at: float, **selection: Any) -> dict[str, Any]:
        # What an unanswered purge has removed is no longer there to be found.
        chosen = self._select(caller, strict=not caller.repeats, **selection)
        result = await controls.control(self._targets, verb, chosen, asked_at)
        self._targets.local.dispatcher.guard()
        return result

    async def gpus(
        self, caller: Caller, target: str | None, environ: dict[str, str], required: bool = True
    ) -> Any:
        """With `required`, a machine that has no devices is an error that says what to do."""
        environ = environ if caller.scopes is None else self._site.environ
        try:
            return msgspec.to_builtins(await self._target(caller, target).devices(environ))
        except NoDevices:
            if required:
                raise
            return []

    async def targets(self, caller: Caller, names: list[str]) -> list[dict[str, Any]]:
        """These targets, or else all that the settings name, with counts of everyone's unfinished jobs."""
        self._targets.follow(caller.settings)
        settings = self._site.settings
        names = names or ["local", *settings.targets, settings.defaults_for(None).get("target", "local")]
        jobs = {self._targets.get(name).name: Counter[tuple[str | None, str | None, str]]() for name in names}
        query = f"SELECT submission, state, count(*) FROM jobs WHERE {IS_UNFINISHED} GROUP BY 1, 2"
        for first, state, count in self._ledger.database.rows(query):
            submission = self._ledger.jobs.submission(first)
            if submission.spec.target in jobs:
                jobs[submission.spec.target][submission.spec.queue, submission.owner.vo, state] += count
        return [
            {
                "name": name,
                "kind": settings.targets.get(name, {}).get("kind", name),
                "drained": self._site.drains.get(name),
                "jobs": [
                    {"queue": queue, "vo": vo, "state": state, "count": count}
                    for (queue, vo, state), count in counts.items()
                ],
            }
            for name, counts in jobs.items()
        ]

    async def drain(self, caller: Caller, what: str, reason: str | None) -> list[str]:
        """Without a reason, puts it back into service. Returns the names of what it was."""
        caller.must_be_admin("drain the machine's queue")
        self._targets.follow(caller.settings)
        found = {device.uuid: device.label for device in await self._targets.local.resolve(what)}
        if not found and what not in self._site.drains:
            try:
                self._targets.get(what)
            except Refused:
                raise Refused(
                    f"{what} is neither a device nor a target; `gpuce gpus` lists the devices"
                ) from None
        for name in found or [what]:
            if reason is None:
                self._site.drains.pop(name, None)
            else:
                self._site.drains[name] = reason
        self._ledger.database.remember("drains", self._site.drains)
        self._targets.wake()
        return list(found.values()) or [what]

    async def doctor(self, caller: Caller, target: str | None, environ: dict[str, str]) -> Any:
        return msgspec.to_builtins(await doctor.examine(self._targets, caller.settings, target, environ))

    async def usage(self, caller: Caller, period: list[float], unit: Any, zone: str | None) -> Any:
        """For those who cannot read the store themselves. Only an administrator gets other users'."""
        from gpuce.accounting.periods import Period, parse_zone
        from gpuce.accounting.report import gather

        user = None if caller.admin else caller.principal.user
        await self._ledger.database.durable()
        asked = Period(*period), unit, parse_zone(zone), user
        # The stores are the daemon's own files, and no path comes from the caller.
        with owners.on_behalf_of(os.geteuid()):
            return await asyncio.to_thread(gather, self._site.home, *asked)

    async def status(self, caller: Caller) -> dict[str, Any]:
        return {
            "pid": os.getpid(),
            "version": __version__,
            "started_at": timestamp(self._started_at),
            "jobs": self._select(caller, looking=True).counts(),
        }

    def _select(self, caller: Caller, **selection: Any) -> Selection:
        return Selection(self._ledger, caller, **selection)

    def _one(self, caller: Caller, word: str) -> Job:
        jobs = list(islice(self._select(caller, looking=True, ids=[word]).jobs(), 2))
        if len(jobs) > 1:
            raise Refused(f"{word} is several jobs; name one, or list them with `gpuce ls {word}`")
        return jobs[0]

    def _target(self, caller: Caller, name: str | None) -> Target:
        self._targets.follow(caller.settings)
        return self._targets.get(name or self._site.settings.defaults_for(None).get("target", "local"))

    def _views(self, caller: Caller, jobs: list[Job]) -> list[dict[str, Any]]:
        views = []
        # The ready jobs of a submission all wait for the same reason.
        reasons: dict[int, dict[str, Any]] = {}
        for job in jobs:
            view = job_view(job, self._site.home, self._ledger.receipts(job) if job.attempts else [])
            if job.state is State.WAITING and not job.open:
                if job.submission.id not in reasons:
                    reasons[job.submission.id] = self._wait_reason(job)
                view |= reasons[job.submission.id]
            views.append(caller.redacted(job, view))
        return views

    def _wait_reason(self, job: Job) -> dict[str, Any]:
        """Worked out on demand, since storing it would cost a write for every waiting job at every change."""
        if job.state is not State.WAITING or job.open:
            return {}
        if job.blocked:
            awaited = to_ranges(self._ledger.awaited(job))
            code, reason = (
                "dependency",
                f"waits for job {', '.join(awaited[:5])}{' and more' * (len(awaited) > 5)}",
            )
        elif not Quota(self._site).room(job):
            code, reason = "limit", "it would take its owner or VO past the site's limit on GPUs at once"
        else:
            try:
                code, reason = self._targets.get(job.spec.target).explain(job)
            except Refused as error:
                code, reason = "settings", str(error)
        return {"reason": reason, "reason_code": code}
