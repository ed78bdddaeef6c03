"""The handlers for jobs: submitting, listing, waiting and controlling.

Controls and `wait` reach another host's jobs only by their ids, so `--all` never does.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby

from gpuce.api import calls
from gpuce.api.calls import (
    ControlJobParams,
    ControlParams,
    ListingParams,
    ListParams,
    NoParams,
    OneJob,
    SelectParams,
    WaitParams,
    job_filter,
)
from gpuce.api.listing import Listing
from gpuce.api.options import OWNERS_ONLY, flag
from gpuce.api.requests import JobRequest
from gpuce.api.types import (
    Accepted,
    Changed,
    JobHistory,
    JobPage,
    JobView,
    LatestJob,
    Preview,
    RecentJobs,
    WaitResult,
)
from gpuce.daemon import bounds, keys
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.hosts.neighbourhood import Neighbourhood
from gpuce.daemon.jobreader import LISTED, JobReader
from gpuce.daemon.listing import PAGE_BYTES, Lister
from gpuce.daemon.revising import Reviser, changes_asked
from gpuce.daemon.selection import IdWord, select, whose_jobs
from gpuce.daemon.settings import SettingsFollower
from gpuce.daemon.shortjobs import packing_hint
from gpuce.daemon.submitting import Submitting
from gpuce.daemon.views import size_of
from gpuce.model.errors import Forbidden, NotFound, Refused
from gpuce.model.ids import IdRanges
from gpuce.model.job import StoredJob, Submission
from gpuce.model.states import UNFINISHED, VERBS, State
from gpuce.queue.controls import Control
from gpuce.queue.queue import Queue
from gpuce.store import names
from gpuce.store.jobs import Whose
from gpuce.store.store import Store
from gpuce.system.slices import in_slices

# However many jobs wait, `ls` shows this many that have ended.
_ENDED_SHOWN = 20
_FAILURES_SHOWN = 10
# Once its page is full, `ls` goes on with the small jobs only, so that large ones hide none.
_SMALL_JOB_BYTES = 16 << 10
_LISTINGS_AT_ONCE = 4
_NEIGHBOUR_POLL_SECONDS = 0.5
# A watcher is answered no sooner, however busy the queue is. Nothing tells of a change on another host.
_SHORTEST_WATCH_SECONDS, _NEIGHBOUR_WATCH_SECONDS = 0.5, 2
_MOST_URGENT = State.RUNNING, State.SUSPENDED, State.WAITING, State.HELD


class JobHandlers:
    def __init__(
        self, queue: Queue, settings: SettingsFollower, submitting: Submitting, neighbourhood: Neighbourhood
    ) -> None:
        self._queue, self._home = queue, queue.site.home
        self._settings, self.submitting, self.neighbourhood = settings, submitting, neighbourhood
        self.own = JobReader(queue.store, self._home, self._home.instance, queue.explain)
        # For each user, which bounds the pages that are in memory for them.
        self._listing: dict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_LISTINGS_AT_ONCE)
        )

    def bindings(self) -> list[Binding]:
        return [
            bind(calls.SUBMIT, self.submit),
            bind(calls.PREVIEW, self.preview),
            bind(calls.RECENT, self.recent),
            bind(calls.JOBS, self.jobs),
            bind(calls.LISTING, self.listing),
            bind(calls.SHOW, self.show),
            bind(calls.LATEST, self.latest),
            bind(calls.SELECT, self.select),
            bind(calls.WAIT, self.wait),
            bind(calls.CONTROL, self.control),
            bind(calls.CONTROL_JOB, self.control_job),
        ]

    async def find(self, caller: Caller, word: str) -> StoredJob:
        return (await self.one(caller, word))[1]

    async def submit(self, caller: Caller, params: JobRequest) -> Accepted:
        """The host that has taken its key decides, since that may be running the jobs already."""
        hosts, key = self.neighbourhood, keys.key_of(caller.principal, params["options"].get("key", ""))
        if "key" not in params["options"] or (host := await hosts.holder_of(key)) is None:
            return await self.submit_own(caller, params)
        reader = await hosts.reader_of(host)
        if self._queue.store.submissions.with_key(key):  # It has been taken over.
            return await self.submit_own(caller, params)
        if not hosts.has_gone(host) and caller.scopes is None:
            return await hosts.pass_on(host, caller, calls.SUBMIT, params)
        if reader and (first := await self.submitting.repeated_in(reader.store, key, params, caller)):
            return _accepted(first, reader.store, [])
        await hosts.inherit_key(host, key)
        return await self.submit_own(caller, params)

    async def submit_own(self, caller: Caller, params: JobRequest) -> Accepted:
        submission, remarks = await self.submitting.submit(params, caller, self._stores_with)
        return _accepted(submission, self._queue.store, remarks)

    async def preview(self, caller: Caller, params: JobRequest) -> Preview:
        return await self.submitting.preview(params, caller, self._stores_with)

    async def recent(self, caller: Caller, params: NoParams) -> RecentJobs:
        others = await self.neighbourhood.listed(lately=True)
        async with self._listing[caller.principal.uid]:
            return await self._recent(caller, others)

    async def _recent(self, caller: Caller, others: Sequence[JobReader]) -> RecentJobs:
        parts = {reader: await reader.recent(caller) for reader in (self.own, *others)}
        unfinished = [job for part in parts.values() for job in part.unfinished]
        unfinished.sort(
            key=lambda job: (_MOST_URGENT.index(job.state) if job.state in UNFINISHED else 0, job.id)
        )
        ended = [job for part in parts.values() for job in part.ended]
        ended.sort(key=lambda job: job.ended_at or 0, reverse=True)
        running = sum(job.state in _MOST_URGENT[:2] for job in unfinished)
        chosen = unfinished[: max(LISTED - min(len(ended), _ENDED_SHOWN), running)]
        shown = set((chosen + ended)[:LISTED])
        views: list[JobView] = []
        room = PAGE_BYTES
        for reader, part in parts.items():
            # A job that changed its state meanwhile may have been found twice.
            its_own = {job.id: job for job in part.unfinished + part.ended if job in shown}
            async for view in reader.views(caller, its_own.values()):
                if (size := size_of(view)) <= _SMALL_JOB_BYTES or room > 0:
                    views.append(view)
                    room -= size
        left = Counter(_added(part.counts for part in parts.values())) - Counter(
            view["state"] for view in views
        )
        return {"jobs": sorted(views, key=lambda view: view["id"]), "others": left}

    async def jobs(self, caller: Caller, params: ListParams) -> JobPage:
        if params["ids"] is None:
            readers = [self.own, *await self.neighbourhood.listed(lately=False)]
        else:
            readers = await self.readers(caller, params["ids"], params["strict"])
        async with self._listing[caller.principal.uid]:
            found = []
            for reader in readers:
                selection = await select(reader.store, caller, params, looking=True)
                found += [(job, reader) for job in await selection.first(params["limit"], params["after"])]
            found = sorted(found, key=lambda pair: pair[0].id)[: params["limit"]]
            page, room = [], PAGE_BYTES
            for reader, pairs in groupby(found, lambda pair: pair[1]):
                async for view in reader.views(caller, (job for job, _ in pairs)):
                    page.append(view)
                    if (room := room - size_of(view)) < 0:
                        return {"jobs": page, "next": view["id"]}
        return {"jobs": page, "next": found[-1][0].id if len(found) == params["limit"] else None}

    async def listing(self, caller: Caller, params: ListingParams) -> Listing:
        readers = await self._listed(caller, params)
        if params["cursor"] is not None and (timeout := params["timeout"]):
            if len(readers) > 1:
                timeout = min(timeout, _NEIGHBOUR_WATCH_SECONDS)
            await asyncio.sleep(pause := min(timeout, _SHORTEST_WATCH_SECONDS))
            await self._queue.changes.after(params["cursor"], timeout - pause)
            readers = await self._listed(caller, params)
        async with self._listing[caller.principal.uid]:
            return await Lister(readers, caller, params).page(self._queue)

    async def _listed(self, caller: Caller, params: ListingParams) -> list[JobReader]:
        if params["ids"] is not None:
            return await self.readers(caller, params["ids"], params["strict"])
        searches = any(params.get(name) for name in job_filter()) or params["flat"] or params["sort"]
        return [self.own, *await self.neighbourhood.listed(lately=not (searches or params["every_host"]))]

    async def show(self, caller: Caller, params: OneJob) -> JobHistory:
        reader, job = await self.one(caller, params["job"])
        return await reader.show(caller, job)

    async def latest(self, caller: Caller, params: NoParams) -> LatestJob:
        readers = self.own, *await self.neighbourhood.listed(lately=True)
        return {"id": max(filter(None, (reader.latest(caller) for reader in readers)), default=None)}

    async def select(self, caller: Caller, params: SelectParams) -> list[str]:
        found = IdRanges()
        for reader in await self.readers(caller, params["ids"] or [], strict=True, looking=False):
            selection = await select(reader.store, caller, params, looking=False)
            await (selection.only(UNFINISHED) if params["unfinished"] else selection).add_ids_to(found)
        return await _words(found)

    async def wait(self, caller: Caller, params: WaitParams) -> WaitResult:
        deadline, strict = time.monotonic() + params["timeout"], params["strict"]
        while True:
            readers, strict = await self.readers(caller, params["ids"], strict), False
            selections = [
                await select(reader.store, caller, job_filter(params["ids"]), True) for reader in readers
            ]
            last = [await selection.last_unfinished() for selection in selections]
            if (done := not any(last)) or (left := deadline - time.monotonic()) <= 0:
                break
            if last[0] is None:
                await asyncio.sleep(min(left, _NEIGHBOUR_POLL_SECONDS))
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._queue.ending_of(last[0]), left)
        counts = _added([await selection.counts() for selection in selections])
        failures: list[JobView] = []
        if done and VERBS["retry"] & counts.keys():
            for reader, selection in zip(readers, selections, strict=True):
                failed = await selection.only(VERBS["retry"]).first(_FAILURES_SHOWN)
                failures += await reader.views_with_tails(caller, failed)
        result: WaitResult = {"done": done, "counts": counts, "failures": failures[:_FAILURES_SHOWN]}
        for job in await selections[0].first(1) if done and sum(counts.values()) > 1 else ():
            if caller.owns(job) and (hint := packing_hint(readers[0].store, job.submission)):
                result["hint"] = hint
        return result

    async def control(self, caller: Caller, params: ControlParams) -> Changed:
        reviser = await self._reviser(
            caller, params
        )  # Another host would take our word for the caller's rights.
        # What an unanswered purge has removed is no longer there to be found.
        _, *others = await self.readers(caller, params["ids"] or [], strict=not caller.repeats, looking=False)
        if (
            others
            and reviser
            and caller.scopes is not None
            and (names := OWNERS_ONLY & reviser.changes.keys())
        ):
            raise Forbidden(
                f"a token cannot change {flag(min(names))} of the jobs in the queue of {others[0].host}"
            )
        # First, since it may take their jobs over.
        parts = [await self.neighbourhood.control(reader, caller, params) for reader in others]
        parts.insert(0, await self.control_own(caller, params))
        return {
            "changed": [ids for part in parts for ids in part["changed"]],
            "count": sum(part["count"] for part in parts),
            "problems": [problem for part in parts for problem in part["problems"]],
            "warnings": [warning for part in parts for warning in part["warnings"]],
        }

    async def control_own(self, caller: Caller, params: ControlParams) -> Changed:
        selection = await select(self._queue.store, caller, params, looking=False)
        reviser = await self._reviser(caller, params)
        command = Control(
            self._queue, params["verb"], selection, params["asked_at"], by=caller.principal, revise=reviser
        )
        await command.carry_out()
        self._queue.targets.local.shepherding.pool.guard()
        changed = command.changed
        count = await asyncio.to_thread(len, changed) if changed.is_scattered else len(changed)
        warnings = bounds.first_warnings(
            [*dict.fromkeys(reviser.warnings if reviser else ()), *command.warnings]
        )
        return {
            "changed": await _words(changed),
            "count": count,
            "problems": command.problems,
            "warnings": list(warnings),
        }

    async def _reviser(self, caller: Caller, params: ControlParams) -> Reviser | None:
        if not params["options"] and params["verb"] != "update":
            return None
        settings = await self._settings.for_submission(caller.settings, local=caller.scopes is None)
        changes = changes_asked(params["options"], params["verb"], caller, settings)
        return Reviser(self._queue, settings, caller, changes)

    async def control_job(self, caller: Caller, params: ControlJobParams) -> Changed:
        result = await self.control(
            caller,
            {
                "verb": params["verb"],
                "asked_at": params["asked_at"],
                "options": params["options"],
                **job_filter([params["job"]]),
            },
        )
        if result["problems"]:
            raise Refused(result["problems"][0])
        return result

    async def one(self, caller: Caller, word: str) -> tuple[JobReader, StoredJob]:
        found = [
            (reader, job)
            for reader in await self.readers(caller, [word], strict=True)
            for job in await (await select(reader.store, caller, job_filter([word]), looking=True)).first(2)
        ]
        if len({job.id for _, job in found}) > 1:
            raise Refused(f"{word} is several jobs; name one, or list them with `gpuce ls {word}`")
        for reader, outline in found:
            if job := reader.as_seen_by(caller, outline):
                return reader, job
        raise NotFound(f"there is no job {word}")

    async def readers(
        self, caller: Caller, texts: Sequence[str], strict: bool, looking: bool = True
    ) -> list[JobReader]:
        """Our own, and those of the other hosts that have some of these jobs. With `strict`, a word needs one."""
        whose = whose_jobs(caller, looking, named=True)
        words = [IdWord.parse(text) async for text in in_slices(texts)]
        # A sweep is in one queue, but a range may be in several.
        in_doubt = [
            word
            async for word in in_slices(words)
            if len(word.ids) > 1 or not word.is_in(self.own.store, whose)
        ]
        others = await self.neighbourhood.holding([word.ids for word in in_doubt]) if in_doubt else []
        readers = {self.own: None}
        async for word in in_slices(in_doubt):
            having = [reader for reader in (self.own, *others) if word.is_in(reader.store, whose)]
            if strict and not having:
                raise await self._absent(caller, word)
            readers |= dict.fromkeys(having)
        return list(readers)

    async def _stores_with(self, caller: Caller, texts: Sequence[str]) -> list[Store]:
        """For jobs that a new one is to wait for. An allocation's queue would not last until another's have ended."""
        if texts:
            self.neighbourhood.expect_changes()
        own, *others = await self.readers(caller, texts, strict=True)
        if others and self._home.in_allocation:
            raise Refused(f"those jobs are in the queue of {others[0].host}; submit this one there")
        return [reader.store for reader in (own, *others)]

    async def _absent(self, caller: Caller, word: IdWord) -> Refused:
        if caller.principal.subject is not None:
            return NotFound(f"there is no job {word.text}")
        if word.is_in(self.own.store, Whose()):
            return Forbidden(f"job {word.text} is another user's")
        ever = await asyncio.to_thread(
            names.was_given_out, self._home, word.ids.start, self._queue.store.next_id.get()
        )
        why = (
            "it has been purged, or its target refused it"
            if ever
            else "`gpuce ls --all` lists those that there are"
        )
        return NotFound(f"there is no {'pretend ' if self._home.pretend else ''}job {word.text}; {why}")


def _accepted(submission: Submission, store: Store, remarks: list[str]) -> Accepted:
    return {
        "id": submission.id,
        "count": submission.count,
        "sweep": submission.sweep,
        "target": (store.jobs.get(submission.id) or submission).spec.target,
        "warnings": list(dict.fromkeys([*submission.warnings, *remarks])),
    }


async def _words(ids: IdRanges) -> list[str]:
    return await asyncio.to_thread(ids.words) if ids.is_scattered else ids.words()


def _added(counts: Iterable[Mapping[State, int]]) -> dict[str, int]:
    total = sum(map(Counter, counts), Counter[State]())
    return {state: total[state] for state in State if total[state]}
