"""Another machine's gpuce as a target. It schedules and retries its jobs by itself, and this queue mirrors them."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from gpuce.api import agent, calls
from gpuce.api.calls import Verb, job_filter
from gpuce.api.handover import MOST_IN_A_BATCH
from gpuce.api.options import Options
from gpuce.api.types import Changed, Preview
from gpuce.connections.answers import plain
from gpuce.model.context import Context
from gpuce.model.errors import GpuceError, Refused, Unreachable
from gpuce.model.ids import IdRanges, to_ranges
from gpuce.model.job import JobSpec, StoredJob, Submission, Wait
from gpuce.model.life import Ended, Held, Queued, Report, Running, Suspended, Timing
from gpuce.model.states import UNSTARTED, State
from gpuce.model.units import counted
from gpuce.system.patience import within
from gpuce.system.slices import in_slices
from gpuce.targets.described import request_comments
from gpuce.targets.host import batches, files
from gpuce.targets.host.attempts import (
    HandedAttempt,
    HostHandle,
    among,
    by_id_there,
    in_our_ids,
    is_elsewhere,
    other_node,
    stored,
)
from gpuce.targets.host.follower import HostFollower
from gpuce.targets.host.handover import HostSubmitter
from gpuce.targets.host.link import HostLink
from gpuce.targets.host.options import changes_for_host
from gpuce.targets.host.settings import HostSettings
from gpuce.targets.target import Approval, DeviceStatus, Finding, FoundAttempt, Site, Target, UpdatedThere
from gpuce.workspace.layout import some_of
from gpuce.workspace.returning import Returned

# A job that the host answers without for this long is lost.
_MISSING_SECONDS = 600
_CANCEL_AGAIN_SECONDS = 30
# After this long, `why` goes on without the host, and a submission goes on unchecked until its hand-over.
_PATIENCE_SECONDS = 8


class HostTarget(Target[HostHandle]):
    Settings = HostSettings
    settings: HostSettings
    # The host is the one to refuse.
    expresses = frozenset(JobSpec.__struct_fields__)
    is_a_queue = True

    def __init__(self, name: str, site: Site, settings: HostSettings) -> None:
        super().__init__(name, site, settings)
        self._link = HostLink(name, settings, site.environ)
        self._submitter = HostSubmitter(self, self._link, lambda: self._follower.wake())
        self._follower: HostFollower = HostFollower(self, self._link, self._submitter.chooser)
        self._to_cancel: set[HandedAttempt] = set()
        self._has_cancels = asyncio.Event()
        # The checks that the host has been too slow to answer, until it has.
        self._overdue: set[asyncio.Future[Preview]] = set()
        site.spawn(self._follower.run())
        site.spawn(self._send_cancels())

    def configure(self, settings: HostSettings) -> None:
        self.settings = settings
        self._link.configure(settings)

    @property
    def is_out_of_reach(self) -> bool:
        return bool(self._link.fault or self._overdue)

    # Taking a submission.

    async def check(self, spec: JobSpec, context: Context, dry_run: bool) -> Approval:
        self.refuse_pretend(dry_run)
        self._log_in_with(self.site.environ if context.get("remote") else context["environ"])
        asked = asyncio.ensure_future(
            self._link.ask(agent.PREVIEW_THERE, batches.sample(spec, context, self.settings))
        )
        text, warnings = "", []
        try:
            preview = await (asked if dry_run else within(_PATIENCE_SECONDS, asked))
            text = plain(preview["text"], len(preview["text"]))
            warnings = [f"on {self.name}: {plain(one)}" for one in preview["warnings"]]
        except TimeoutError:
            self._overdue.add(asked)
            asked.add_done_callback(self._overdue.discard)
        except Unreachable as error:
            warnings = [f"it could not be checked, since {error}"]
        except GpuceError as error:
            raise type(error)(f"{self.name} refused the job: {error}") from None
        # A dry run's terms are the host's own dry run.
        terms, said = (text, tuple(warnings)) if dry_run else (None, ())
        return Approval(terms=terms, warnings=said, node_adds_variables=True)

    def preview(self, jobs: Sequence[StoredJob], context: Context) -> str:
        project = jobs[0].submission.project
        lines = [f"# {counted(len(jobs), 'job')} for {self.name}, at {self.settings.server}"]
        lines += [f"# in a copy of {project}"] if project else []
        lines += request_comments(jobs[0], self.site.home)
        if previewed := jobs[0].submission.terms:
            lines += [
                f"# what {self.name} makes of such a job, without its files and parameters:",
                str(previewed),
            ]
        return "\n".join(lines)

    async def accept(self, first: StoredJob) -> None:
        await self._submitter.accept(first.submission)

    async def remarks(self, submission: Submission) -> list[str]:
        """Of the jobs that would not run if this machine were shut now."""
        left, why = IdRanges(), None
        async for job in in_slices(self.queue.unfinished(submission)):
            if job.spec.target == self.name and job.native_id is None:
                left.update([job.id])
                why = why or job.reason or (self.queue.explain(job) or self.explain(job)).reason
        if why is None:
            return []
        which = f"job{'s' * (len(left) > 1)} {some_of(left.words())}"
        why = re.sub(rf"^{re.escape(self.name)} ", "it ", why)
        return [f"{self.name} does not have {which} yet, so this machine must stay up ({why})"]

    # Starting.

    async def dispatch(self) -> None:
        await self._submitter.dispatch()

    def obstacle(self, job: StoredJob) -> Wait | None:
        return self._submitter.obstacle(job.submission)

    def throttles(self, job: StoredJob) -> bool:
        return not job.submission.places

    def explain(self, job: StoredJob) -> Wait:
        if self._link.fault:
            return Wait("unreachable", self._link.fault)
        if not self._submitter.chooser.room(job.submission):
            has, most = counted(len(self.attempts), "job"), self.settings.max_queued
            return Wait("throttled", f"{self.name} has {has}, and the setting max_queued is {most:,}")
        return Wait("starting", f"about to be handed to {self.name}")

    async def details(self, job: StoredJob) -> list[str]:
        if (attempt := self.attempts.get(job.id)) is None or job.native_id is None:
            return []
        try:
            if not await within(_PATIENCE_SECONDS, self._follower.confirmed([attempt])):
                return [self._follower.why_unlisted(attempt)]
            why = await self._link.ask(calls.WHY, {"job": job.native_id})
        except TimeoutError:
            return [f"{self.name} is slow to answer, so this is what it said last"]
        except GpuceError as error:
            return [str(error)]
        if why["state"] == job.state == State.WAITING and not job.stale:
            self._follower.report_wait(attempt, why["reason"], why["reason_code"])
        ours = by_id_there(self.attempts.values())
        return [in_our_ids(line, self.name, ours) for line in why["details"][:200]]

    # Following.

    def timing(self, job: StoredJob) -> Timing:
        """The host keeps to the time limit and the grace."""
        return Timing(
            force_after=_CANCEL_AGAIN_SECONDS, force_every=_CANCEL_AGAIN_SECONDS, patience=_MISSING_SECONDS
        )

    def stop(self, attempt: HandedAttempt, force: bool) -> None:
        self._to_cancel.add(attempt)
        self._has_cancels.set()

    async def _send_cancels(self) -> None:
        while True:
            await self._has_cancels.wait()
            self._has_cancels.clear()
            await self.queue.durable()
            # One that the host has yet to store is stopped again once it has.
            attempts, self._to_cancel = stored(self._to_cancel), set()
            try:
                await self._control("cancel", attempts, {})
            except GpuceError:
                self._to_cancel.update(attempts)
                self._has_cancels.set()
                await asyncio.sleep(1)
                await self._link.until_worth_trying()

    def give_up(self, attempt: HandedAttempt) -> None:
        self._lose(attempt, f"{self.name} no longer has it; it may have been purged there")

    async def abandon(self) -> None:
        async for attempt in in_slices(list(self.attempts.values())):
            self._lose(attempt, f"{self.name} was removed, and may still run it")

    def _lose(self, attempt: HandedAttempt, message: str) -> None:
        attempt.report(
            Ended({**self.queue.receipt(attempt.job), "cause": "lost", "message": message}, again=False)
        )

    async def control(self, verb: str, attempts: Sequence[HandedAttempt]) -> None:
        reports: dict[str, Report] = {
            "hold": Held("held on request"),
            "release": Queued(f"queued on {self.name}"),
            "suspend": Suspended(),
            "resume": Running(),
        }
        changed, problems = await self._control(cast(Verb, verb), self._all_stored(verb, attempts), {})
        async for attempt in in_slices(changed):
            self._follower.changed(attempt)
            attempt.report(reports[verb])
        if problems:
            raise Refused(problems[0])

    async def update(self, attempts: Sequence[HandedAttempt], changes: Options) -> UpdatedThere:
        if not (options := changes_for_host(changes)):
            return UpdatedThere({one.job.id for one in attempts}, [])
        changed, problems = await self._control("update", self._all_stored("update", attempts), options)
        return UpdatedThere({one.job.id for one in changed}, problems)

    async def take_back(self, attempts: Sequence[HandedAttempt]) -> list[HandedAttempt]:
        if not (
            there := await self._follower.confirmed([one for one in attempts if one.job.state in UNSTARTED])
        ):
            return []
        return among(await self._link.call(calls.GIVE_BACK, {"ids": to_ranges(there)}), there)

    def _all_stored(self, verb: str, attempts: Sequence[HandedAttempt]) -> list[HandedAttempt]:
        if any(one.life and one.job.native_id is None for one in attempts):
            raise GpuceError(f"cannot {verb} a job while it is being handed to {self.name}; try again")
        return list(attempts)

    async def _control(
        self, verb: Verb, attempts: list[HandedAttempt], options: dict[str, Any]
    ) -> tuple[list[HandedAttempt], list[str]]:
        """Those on which it has had its effect, and the problems."""
        there = await self._follower.confirmed(attempts)
        problems = [
            f"job {one.job.id}: {self._follower.why_unlisted(one)}"
            for one in {*attempts} - {*there.values()}
            if one.life
        ]
        if not there:
            return [], problems
        # One by one, since only a job that is named is a problem if it cannot be acted on.
        result = await self._ask_to(verb, list(map(str, there)), options)
        problems += [in_our_ids(problem, self.name, there) for problem in result["problems"][:10]]
        return among(result["changed"], there), problems

    async def _ask_to(self, verb: Verb, ids: list[str], options: dict[str, Any]) -> Changed:
        params: calls.ControlParams = {
            "verb": verb,
            "asked_at": time.time(),
            "options": options,
            **job_filter(ids),
        }
        return await self._link.call(calls.CONTROL, params)

    # The files that stay there.

    async def bring_back(self, job: StoredJob, folder: str | None, is_last: bool = False) -> Returned:
        if job.spec.sandbox is not None or not await asyncio.to_thread(
            batches.was_sent, job.submission, self.site.home
        ):
            return Returned([], [])
        return await self._link.use(
            partial(files.bring_back, job=job, home=self.site.home, folder=folder, is_last=is_last)
        )

    async def purge(self, job: StoredJob, withdrawn: bool) -> list[str]:
        submission, returned = job.submission, Returned([], [])
        if not await asyncio.to_thread(batches.was_sent, submission, self.site.home):
            return []
        try:
            if not withdrawn and (returned := await self.bring_back(job, None, is_last=True)).problem:
                raise GpuceError(returned.problem)
            await self._purge_there(submission)
            returned.warnings.extend(await self._link.use(partial(files.discard, submission=submission)))
        except GpuceError as error:
            if not withdrawn:
                remedy = f". If {self.name} is gone for good, run `gpuce host remove {self.name}` first"
                raise GpuceError(
                    f"its files on {self.name} must come home first, and {error}"
                    + remedy * isinstance(error, Unreachable)
                ) from None
        brought = [f"brought back from {self.name}: {some_of(returned.paths)}"] if returned.paths else []
        return brought + returned.warnings

    async def _purge_there(self, submission: Submission) -> None:
        notes = await asyncio.to_thread(batches.notes, submission, self.site.home)
        for start in range(0, len(notes), MOST_IN_A_BATCH):
            some = notes[start : start + MOST_IN_A_BATCH]
            news = await self._follower.look_up([note.key for note in some])
            for note in (note for note in some if is_elsewhere(note.queue, news["queue"])):
                raise GpuceError(other_node(self.name, note.queue))
            if ids := [f"sweep:{batch['id']}" for batch in news["batches"].values()]:
                with suppress(Refused):  # Somebody has purged them there.
                    await self._ask_to("purge", ids, {})
                # One that was given up for lost, or was retried there, may still be using the copy.
                if (await self._follower.look_up(list(news["batches"])))["batches"]:
                    listing = f"gpuce --server {self.settings.server} ls"
                    raise GpuceError(f"{self.name} has not ended all its jobs; see `{listing}`")

    # After a restart.

    async def find_lost(self, submission: Submission, marked: Mapping[StoredJob, int]) -> list[FoundAttempt]:
        found = []
        for note in await asyncio.to_thread(batches.notes, submission, self.site.home):
            async for place, (job_id, serial) in in_slices(enumerate(note.attempts)):
                if (job := self.queue.job(job_id)) and serial > job.serial:
                    handle = HostHandle(queue=note.queue, key=note.key, place=place, earlier=0)
                    found.append(FoundAttempt(job, serial, handle))
        return sorted(found, key=lambda one: -one.serial)

    def recover(self, attempt: HandedAttempt) -> None:
        self._follower.wake()

    async def reaches(self, submission: Submission) -> bool:
        await self._follower.look_up([])
        return True

    # The devices.

    async def devices(self, environ: Mapping[str, str]) -> list[DeviceStatus]:
        self._log_in_with(environ)
        views = await self._link.ask(
            calls.GPUS, {"target": self.settings.on, "environ": {}, "required": True}
        )
        ours = by_id_there(self.attempts.values())
        return [
            replace(
                card,
                target=self.name,
                jobs=[ours[there].job.id for there in card.jobs if there in ours],
                reason=card.reason and in_our_ids(card.reason, self.name, ours),
            )
            for card in msgspec.convert(views, list[DeviceStatus])
        ]

    async def diagnose(self, environ: Mapping[str, str]) -> list[Finding]:
        self._log_in_with(environ)
        try:
            findings = await self._link.call(calls.DOCTOR, {"target": self.settings.on, "environ": {}})
        except GpuceError as error:
            return [Finding(self.name, "fault", str(error))]
        theirs = [Finding(f"{self.name}: {one['check']}", one["status"], one["detail"]) for one in findings]
        return [Finding(self.name, "ok", f"{self.settings.server} answers"), *theirs]

    def _log_in_with(self, environ: Mapping[str, str]) -> None:
        if self.site.home.system:
            raise Refused(
                f"a site's queue has no login to {self.name}; use `gpuce --server {self.settings.server}`, "
                "or a queue of your own by setting GPUCE_HOME"
            )
        # A caller over REST brings no variables, and must not displace those of the owner's latest command.
        if environ is not self.site.environ:
            self._link.log_in_with({**environ, "GPUCE_HOME": self.site.home.base})
