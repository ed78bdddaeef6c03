"""Any `Scheduler` as a target."""

from __future__ import annotations

import shlex
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import filterfalse
from math import inf
from typing import ClassVar

from msgspec.structs import replace

from gpuce.api.types import Entrance
from gpuce.model.allocation import Allocation
from gpuce.model.context import Context
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import JobSpec, StoredJob, Submission, Wait
from gpuce.model.life import Held, NeverStarted, Queued, Report, Running, Suspended, Timing
from gpuce.model.states import State
from gpuce.model.traits import Traits
from gpuce.model.units import counted, format_duration
from gpuce.system.slices import in_slices
from gpuce.targets.batch.attempts import (
    BatchHandle,
    ScheduledAttempt,
    allowed_time,
    by_cluster,
    by_owner,
    is_packed,
    terms_of,
)
from gpuce.targets.batch.batches import array_limit, make_batch
from gpuce.targets.batch.checking import check, expressed_by
from gpuce.targets.batch.cluster import Cluster
from gpuce.targets.batch.diagnosis import diagnose
from gpuce.targets.batch.entering import entrance_of
from gpuce.targets.batch.follower import Followers
from gpuce.targets.batch.forecasts import Forecasts
from gpuce.targets.batch.handover import Submitter
from gpuce.targets.batch.inventory import HeldCard, cards_by_node, device_rows
from gpuce.targets.batch.packing import most_at_once
from gpuce.targets.batch.packs import Packs
from gpuce.targets.batch.scheduler import BatchSettings, Scheduler
from gpuce.targets.batch.shell import NotInstalled
from gpuce.targets.described import request_comments
from gpuce.targets.target import (
    Approval,
    DeviceStatus,
    Finding,
    FoundAttempt,
    Site,
    Target,
)

# How long after its grace a shepherd has to finish a cancel before the scheduler is told to.
_CANCEL_MARGIN = 5.0
# A cancel is sent again after this many poll intervals, in case it was lost.
_CANCEL_INTERVALS = 6


class BatchTarget(Target[BatchHandle]):
    """`for_scheduler` makes the subclass for one batch system."""

    kind: ClassVar[type[Scheduler]]

    @classmethod
    def for_scheduler(cls, kind: type[Scheduler]) -> type[BatchTarget]:
        return type(f"{kind.__name__}Target", (cls,), {"kind": kind, "Settings": kind.Settings})

    def __init__(self, name: str, site: Site, settings: BatchSettings) -> None:
        super().__init__(name, site, settings)
        self._cluster = Cluster(name, site, self.kind(settings))
        self._followers = Followers(self, self._cluster)
        self._forecasts = Forecasts(self._cluster)
        self._packs = self._followers.packs
        self._submitter = Submitter(self, self._cluster, self._packs, self._expect_news)
        site.spawn(self._followers.run())
        self.expresses = expressed_by(self._cluster.scheduler)
        self.changes_time_limits = self.kind.sets_time_limits
        self.can_be_entered = self.kind.enters_jobs
        self._last_checked = self._cluster.scheduler

    def configure(self, settings: BatchSettings) -> None:
        self.settings = settings
        self._cluster.use(self.kind(settings))
        self.expresses = expressed_by(self._cluster.scheduler)

    async def check(self, spec: JobSpec, context: Context, dry_run: bool) -> Approval:
        self.refuse_pretend(dry_run)
        try:
            approval, self._last_checked = await self._cluster.call(
                check, self._cluster, spec, context["environ"], dry_run
            )
            return approval
        except NotInstalled as error:
            raise Refused(f"cannot use {self.name}: {error}") from None
        except Refused:
            raise
        except GpuceError as error:
            raise GpuceError(f"cannot reach {self.name}, so nothing was submitted: {error}") from None

    def preview(self, jobs: Sequence[StoredJob], context: Context) -> str:
        handed, submission = jobs, jobs[0].submission
        if submission.spec.pack:
            handed = [Packs.allocation(submission, 0)] * min(most_at_once(submission.spec), len(jobs))
        first = [replace(job, attempts=1, serial=1) for job in handed[: array_limit(handed[0])]]
        hidden: Context = {"named": dict.fromkeys(context.get("named", {}), "(hidden)")}
        handover = self._last_checked.render(make_batch(self._cluster, self._last_checked, first, hidden))
        command = shlex.join(handover.command) + " < script" * handover.piped
        rest = f"# and {counted(len(handed) - len(first), 'more job')} like this\n" * (
            len(first) < len(handed)
        )
        if submission.spec.pack:
            rest += "# the sweep's jobs run in allocations like this\n"
        request = "\n".join(request_comments(jobs[0], self.site.home))
        # A manifest in JSON has no comments, and stays usable as it is.
        is_json = handover.text.lstrip().startswith("{")
        return (
            handover.text if is_json else f"{handover.text}\n# submitted with: {command}\n{request}\n{rest}"
        )

    async def accept(self, first: StoredJob) -> None:
        if refusal := await self._submitter.first_answer(first):
            raise Refused(refusal)

    async def dispatch(self) -> None:
        self._submitter.dispatch()

    def obstacle(self, job: StoredJob) -> Wait | None:
        return self._submitter.obstacle(job)

    def throttles(self, job: StoredJob) -> bool:
        return terms_of(job.submission)["throttles"]

    def packs(self, job: StoredJob) -> bool:
        return job.spec.pack is not None

    def explain(self, job: StoredJob) -> Wait:
        if job.spec.pack:
            return self._packs.explain(job)
        if self._submitter.room(job.submission.owner.uid) <= 0:
            return Wait(
                "throttled",
                f"{self.name} has {self.settings.max_queued:,} jobs, which is the setting max_queued",
            )
        return self._submitter.pacing.why(job.submission) or Wait(
            "starting", f"about to be handed to {self.name}"
        )

    def timing(self, job: StoredJob) -> Timing:
        """The shepherd and the scheduler keep to the time limit, unless the owner has got round both."""
        slack = job.spec.grace + self.settings.device_wait + self.site.settings.system.max_overrun
        return Timing(
            max_run=(allowed_time(job) or inf) + slack if self.site.home.system else inf,
            force_after=job.spec.grace + _CANCEL_MARGIN,
            force_every=_CANCEL_INTERVALS * self.settings.poll_interval,
            patience=self.settings.patience,
        )

    def stop(self, attempt: ScheduledAttempt, force: bool) -> None:
        job = attempt.job
        if is_packed(attempt):
            self._packs.of(job.submission).to_stop[attempt] = force
        elif not (isinstance(job, Allocation) and self._packs.of(job.submission).is_needed_after_all(job)):
            self._followers.of(job.submission).stop(attempt, force)

    def recover(self, attempt: ScheduledAttempt) -> None:
        if is_packed(attempt) or isinstance(attempt.job, Allocation):
            self._packs.recover(attempt)

    def give_up(self, attempt: ScheduledAttempt) -> None:
        if is_packed(attempt):
            self._packs.of(attempt.job.submission).noted.add(attempt)
        else:
            self._expect_news(attempt.job.submission)  # The scheduler gets a last chance.

    def _expect_news(self, submission: Submission) -> None:
        self._followers.poller(submission).expect_news()

    async def control(self, verb: str, attempts: Sequence[ScheduledAttempt]) -> None:
        if packed := list(filter(is_packed, attempts)):
            await self._control_packed(verb, packed)
        if not (attempts := list(filterfalse(is_packed, attempts))):
            return
        if verb not in self._cluster.scheduler.verbs:
            raise Refused(f"{self.name} cannot {verb} a job")
        if any(attempt.job.native_id is None for attempt in attempts):
            raise GpuceError(f"cannot {verb} a job while it is being handed to {self.name}; try again")
        reports: dict[str, Report] = {
            "hold": Held("held on request"),
            "release": Queued(f"queued on {self.name}"),
            "suspend": Suspended(),
            "resume": Running(),
        }
        for group in by_cluster(attempts):
            submission = group[0].job.submission
            try:
                listed = await self._followers.of(submission).control(verb, group)
                if verb == "hold" and listed:
                    await self._followers.of(submission).note_late_holds(listed)
            except GpuceError as error:
                raise GpuceError(f"{self.name} would not {verb} it: {error}") from None
            finally:
                self._followers.poller(submission).hurry()
            async for attempt in in_slices(listed):
                # A job may have started just before it was held, and then runs on.
                if not (verb in ("hold", "release") and attempt.job.state is State.RUNNING):
                    attempt.report(reports[verb])
            if gone := {one.job.id for one in group} - {one.job.id for one in listed}:
                raise GpuceError(f"cannot {verb} job {min(gone)}, since {self.name} no longer lists it")

    async def _control_packed(self, verb: str, attempts: list[ScheduledAttempt]) -> None:
        """A job that is to be held goes back to the queue, which then holds it."""
        if verb != "hold":
            raise Refused(f"cannot {verb} job {attempts[0].job.id}, since it is packed into an allocation")
        async for attempt in in_slices(await self.take_back(attempts)):
            attempt.report(NeverStarted())

    async def take_back(self, attempts: Sequence[ScheduledAttempt]) -> list[ScheduledAttempt]:
        attempts = await self._acknowledged(attempts)
        taken = await self._packs.take_back(list(filter(is_packed, attempts)))
        for group in by_cluster(filterfalse(is_packed, attempts)):
            taken += await self._followers.of(group[0].job.submission).take_back(group)
        return taken

    async def change_time_limit(self, attempts: Sequence[ScheduledAttempt], seconds: float) -> None:
        attempts = await self._acknowledged(attempts)
        await self._packs.change_time_limit(list(filter(is_packed, attempts)), seconds)
        for group in by_cluster(filterfalse(is_packed, attempts)):
            await self._followers.of(group[0].job.submission).change_time_limit(group, seconds)

    async def _acknowledged(self, attempts: Sequence[ScheduledAttempt]) -> list[ScheduledAttempt]:
        """Those that are still open, once the scheduler has them all."""
        await self._submitter.offers_made(by_owner(attempts))
        still_open = [attempt for attempt in attempts if attempt.life is not None]
        if any(attempt.job.native_id is None for attempt in filterfalse(is_packed, still_open)):
            raise GpuceError(f"{self.name} has not said yet whether it has the job; try again")
        return still_open

    async def refresh(self, attempts: Sequence[ScheduledAttempt]) -> None:
        for group in by_cluster(
            one for one in attempts if one.job.native_id is not None and not is_packed(one)
        ):
            await self._followers.of(group[0].job.submission).refresh(group)

    async def entrance(self, job: StoredJob, name: str) -> Entrance | None:
        return await entrance_of(self._cluster, job, name)

    async def find_lost(self, submission: Submission, marked: Mapping[StoredJob, int]) -> list[FoundAttempt]:
        return await self._submitter.find_lost(submission)

    async def reaches(self, submission: Submission) -> bool:
        """Looking for a batch is a question that every user may ask, and that always goes to the scheduler."""

        def ask() -> None:
            scheduler, shell = self._cluster.session_of(submission)
            scheduler.find(shell, "gpuce.g" + "0" * 13, 1)

        try:
            await self._cluster.call(ask)
        except GpuceError:
            return False
        return True

    async def details(self, job: StoredJob) -> list[str]:
        if job.spec.pack and job.state is State.WAITING:
            job = next(iter(self._packs.of(job.submission).allocations), job)
        await self._followers.of(job.submission).await_news(job)
        if job.state is not State.WAITING or job.native_id is None or job.stale:
            return []
        if (start := await self._forecasts.of(job, job.native_id)) is None:
            return []
        when = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(start))
        left = format_duration(start - time.time()) if start > time.time() + 60 else None
        return [f"{self.name} expects to start it " + (f"in {left}, at {when}" if left else "at any moment")]

    async def devices(self, environ: Mapping[str, str]) -> list[DeviceStatus]:
        nodes = await self._cluster.nodes(environ)
        if nodes is None:
            raise GpuceError(f"{self.name} does not let you list its nodes")
        ours: dict[str, list[HeldCard]] = defaultdict(list)
        async for attempt in in_slices(list(self.attempts.values())):
            if attempt.life is not None and attempt.job.state in (State.RUNNING, State.SUSPENDED):
                for node, card in self._cards_of(attempt):
                    ours[node].append(card)
        return device_rows(nodes, self.name, self.site.drains.get(self.name), ours)

    def _cards_of(self, attempt: ScheduledAttempt) -> Iterator[tuple[str, HeldCard]]:
        """With each one's node, whose name in the scheduler need not be its host's."""
        job, receipt = attempt.job, self.queue.receipt(attempt.job)
        if is_packed(attempt) and (allocation := self._packs.of(job.submission).allocation_of(attempt)):
            attempt = self.allocations[allocation.token]
        listed, model = self._followers.of(job.submission).watch(attempt).listed_on
        # On a shared site, everyone may read this, and a job's name is private.
        label = f"job {job.id} " + (
            f"of {job.submission.owner.user}" if self.site.home.system else f"({job.name})"
        )
        for node, kind, number in cards_by_node(receipt, listed, job.spec.each_node):
            yield node, HeldCard(job.id, label, kind, model, number, job.spec.share)

    async def traits(self, environ: Mapping[str, str]) -> Traits:
        scheduler, shell = await self._cluster.call(self._cluster.session, environ)
        return await self._cluster.call(scheduler.traits, shell)

    async def diagnose(self, environ: Mapping[str, str]) -> list[Finding]:
        return await diagnose(self._cluster, environ)
