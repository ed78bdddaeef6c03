"""Following the jobs that a scheduler has, in a task for each user, which never waits for another's files.

A poll's answers are dealt out to the jobs' owners. Each owner's task adds what the files say, and sends the controls.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

from gpuce.model.allocation import ALLOCATION
from gpuce.model.attempt import Receipt
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import StoredJob, Submission
from gpuce.model.life import OutOfTouch, Running, Started
from gpuce.shepherd import files
from gpuce.system.ownertasks import OwnerTasks
from gpuce.system.slices import in_slices
from gpuce.targets.batch import polling, taskfiles
from gpuce.targets.batch.attempts import (
    BatchHandle,
    ScheduledAttempt,
    by_cluster,
    by_owner,
    is_packed,
    scheduled,
    terms_of,
)
from gpuce.targets.batch.cluster import Cluster
from gpuce.targets.batch.endings import Evidence
from gpuce.targets.batch.packs import Packs
from gpuce.targets.batch.polling import Poller
from gpuce.targets.batch.scheduler import Scheduler
from gpuce.targets.batch.shell import Shell
from gpuce.targets.batch.watch import Answer, Watch
from gpuce.targets.target import Target

log = logging.getLogger(__name__)

T = TypeVar("T")
# A command to a scheduler, about the jobs with these ids.
_Action = Callable[[Scheduler, Shell, Sequence[str]], None]

_GLANCE_SECONDS = 0.2
_REFRESH_SECONDS = 3.0
_IDS_AT_ONCE = 500
_MAX_CLEARING_INTERVALS = 60


class Followers:
    def __init__(self, target: Target[BatchHandle], cluster: Cluster) -> None:
        self._target, self._cluster = target, cluster
        self._followers: dict[int, Follower] = {}
        self._pollers: dict[str, Poller] = defaultdict(lambda: Poller(cluster))
        self._rounds = OwnerTasks(target.site.spawn)
        self.packs = Packs(target, cluster, lambda job, *work: self.of(job.submission).with_files(job, *work))

    def of(self, submission: Submission) -> Follower:
        if (uid := submission.owner.uid) not in self._followers:
            self._followers[uid] = Follower(self._target, self._cluster, uid, self.poller, self.packs)
        return self._followers[uid]

    def poller(self, submission: Submission) -> Poller:
        return self._pollers["" if self._cluster.polls_for_all else submission.pool]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_GLANCE_SECONDS)
            due = {poller for poller in self._pollers.values() if poller.due}
            polls: dict[Poller, list[ScheduledAttempt]] = defaultdict(list)
            for group in by_cluster(scheduled(self._target)):
                if (poller := self.poller(group[0].job.submission)) in due:
                    polls[poller] += [attempt for attempt in group if attempt.job.native_id is not None]
            for poller, attempts in polls.items():
                if attempts:
                    self._target.site.spawn(self._poll(poller, attempts))
            every = [*self._target.allocations.values(), *self._target.attempts.values()]
            for uid, attempts in by_owner(every).items():
                self._rounds.start(uid, self.of(attempts[0].job.submission).look_after, attempts)
            # A sweep whose last attempts have been taken back has still to be forgotten.
            for uid in self.packs.owners:
                self._rounds.start(uid, self.packs.follow, uid)

    async def _poll(self, poller: Poller, attempts: list[ScheduledAttempt]) -> None:
        answers = await poller.poll([self.of(one.job.submission).watch(one) for one in attempts])
        dealt: dict[str, list[Answer]] = defaultdict(list)
        for answer in answers:
            dealt[answer.question.attempt.job.submission.pool].append(answer)
        for pool, own in dealt.items():
            submission = own[0].question.attempt.job.submission
            follower = self.of(submission)
            follower.answers[pool] = own
            self._rounds.start(submission.owner.uid, follower.take_answers)


class Follower:
    def __init__(
        self,
        target: Target[BatchHandle],
        cluster: Cluster,
        uid: int,
        poller: Callable[[Submission], Poller],
        packs: Packs,
    ) -> None:
        # From each of the user's clusters, the latest that have yet to be looked at.
        self.answers: dict[str, list[Answer]] = {}
        self._target, self._cluster, self._uid, self._poller = target, cluster, uid, poller
        self._packs, self._shared = packs, cluster.site.home.system
        # The latest work on the user's files, and when it counts as hung.
        self._file_work: asyncio.Future[Any] | None = None
        self._hung_at = 0.0
        self._watches: dict[ScheduledAttempt, Watch] = {}
        # The attempts to stop, and whether by force.
        self._to_stop: dict[ScheduledAttempt, bool] = {}
        self._answered = asyncio.Event()

    def watch(self, attempt: ScheduledAttempt) -> Watch:
        if attempt not in self._watches:
            self._watches[attempt] = Watch(attempt, self._cluster)
        return self._watches[attempt]

    def stop(self, attempt: ScheduledAttempt, force: bool) -> None:
        if attempt.job.native_id is not None:
            self._to_stop[attempt] = force

    async def await_news(self, job: StoredJob) -> None:
        """For a person who asks why: waits a little for a status that is not old."""
        if (
            job.life is not None
            and job.native_id is not None
            and (poller := self._poller(job.submission)).outdated
        ):
            poller.hurry()
            self._answered.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._answered.wait(), _REFRESH_SECONDS)

    async def refresh(self, attempts: Sequence[ScheduledAttempt]) -> None:
        """Starts and endings are left to the polls, which read the files too."""
        for answer in await polling.ask(self._cluster, list(map(self.watch, attempts))):
            if answer.status is not None:
                answer.question.watch.note_hold(answer.status)

    async def control(self, verb: str, attempts: Sequence[ScheduledAttempt]) -> list[ScheduledAttempt]:
        """Acts on those that the scheduler lists at this moment as gpuce's own, and returns them."""
        return await self._act(attempts, lambda scheduler, shell, ids: scheduler.control(shell, verb, ids))

    async def note_late_holds(self, attempts: Sequence[ScheduledAttempt]) -> None:
        """A scheduler may take a hold for a job that has started since the last poll, and let it run."""
        for attempt in await self._listed_as(("running", "suspended", "ended"), attempts):
            attempt.report(Running())

    async def change_time_limit(self, attempts: Sequence[ScheduledAttempt], seconds: float) -> None:
        await self._act(attempts, lambda scheduler, shell, ids: scheduler.set_time_limit(shell, ids, seconds))
        with suppress(GpuceError):  # A shepherd asks for itself before it acts on its limit.
            await self.with_files(attempts[0].job, taskfiles.tell_limit, attempts, seconds)
        for attempt in attempts:
            attempt.keep({**attempt.handle, "limit": seconds})

    async def take_back(self, attempts: Sequence[ScheduledAttempt]) -> list[ScheduledAttempt]:
        """Before one is cancelled, its mark or a hold makes sure that it does not start at the last moment."""
        job, scheduler = attempts[0].job, self._cluster.scheduler
        if not (waiting := await self._listed_as(("waiting", "held"), attempts)):
            return []
        if terms_of(job.submission)["shepherd_in_sight"]:
            barred = await self.with_files(job, taskfiles.void, self._cluster, waiting)
        elif "hold" in scheduler.verbs:
            await self.control("hold", waiting)
            barred = await self._listed_as(("held",), waiting)
        else:
            raise Refused(f"{self._cluster.name} cannot give back a job that it has; cancel it, and retry it")
        if barred:
            await self._act(barred, _remove)
        return barred

    async def _listed_as(
        self, states: Collection[str], attempts: Sequence[ScheduledAttempt]
    ) -> list[ScheduledAttempt]:
        answers = await polling.ask(self._cluster, list(map(self.watch, attempts)))
        return [one.question.attempt for one in answers if one.status and one.status.state in states]

    async def _act(self, attempts: Sequence[ScheduledAttempt], action: _Action) -> list[ScheduledAttempt]:
        answers = await polling.ask(self._cluster, list(map(self.watch, attempts)))
        if listed := [one.question for one in answers if one.status and not one.status.unanswered]:
            await self._send(action, listed[-1].attempt.job, [question.native_id for question in listed])
        for question in listed:
            # A poll that is under way may not know of this.
            question.watch.controlled_at = time.monotonic()
        if errors := [one.status.unanswered for one in answers if one.status and one.status.unanswered]:
            raise GpuceError(errors[0])
        return [question.attempt for question in listed]

    async def _send(self, action: _Action, job: StoredJob, native_ids: list[str]) -> None:
        def send() -> None:
            scheduler, shell = self._cluster.session_of(job.submission)
            for first in range(0, len(native_ids), _IDS_AT_ONCE):
                action(scheduler, shell, native_ids[first : first + _IDS_AT_ONCE])

        await self._cluster.ask_for(job, send)

    async def look_after(self, attempts: list[ScheduledAttempt]) -> None:
        """One round, with all of the user's open attempts and allocations."""
        with suppress(GpuceError):
            await self._read_inbox(attempts[0].job)
        await self._stop_those_due()
        await self.take_answers()
        await self._packs.follow(self._uid)

    async def take_answers(self) -> None:
        while self.answers:
            _, answers = self.answers.popitem()
            if answers := [one for one in answers if one.question.attempt.life is not None]:
                await self._interpret(answers)
                self._answered.set()
                await self._stop_those_due()
                await self._let_start([one.question.watch for one in answers])
            self._watches = {
                attempt: one for attempt, one in self._watches.items() if attempt.life is not None
            }

    async def with_files(self, job: StoredJob, work: Callable[..., T], *arguments: Any) -> T:
        """On a shared site, a user whose files hang must still have their jobs stopped and counted."""
        if not self._shared:
            return await self._cluster.call_for(job, work, *arguments)
        # An `update` comes between the rounds, or during one.
        while self._file_work is not None and not self._file_work.done():
            await self._await_files(self._file_work)
        self._file_work = call = asyncio.ensure_future(self._cluster.call_for(job, work, *arguments))
        self._hung_at = time.monotonic() + self._cluster.settings.command_timeout
        call.add_done_callback(lambda call: call.cancelled() or call.exception())
        await self._await_files(call)
        return call.result()

    async def _await_files(self, call: asyncio.Future[Any]) -> None:
        await asyncio.wait([call], timeout=max(self._hung_at - time.monotonic(), 0))
        if not call.done():
            raise GpuceError("the jobs' files do not answer")

    async def _read_inbox(self, any_job: StoredJob) -> None:
        notes = await self.with_files(any_job, taskfiles.empty_inbox, self._cluster, self._uid)
        async for job_id, event in in_slices(notes):
            attempt = self._target.attempts.get(job_id)
            if job_id == ALLOCATION:
                # Others may be waiting for its place.
                for own in by_owner(self._target.allocations.values()).get(self._uid, ()):
                    self._poller(own.job.submission).hurry()
            elif attempt is None or attempt.job.submission.owner.uid != self._uid:
                continue
            elif is_packed(attempt):
                self._packs.of(attempt.job.submission).noted.add(attempt)
            elif attempt.job.native_id is not None:
                await self._take_note(attempt, event)

    async def _take_note(self, attempt: ScheduledAttempt, event: str) -> None:
        watch = self.watch(attempt)
        watch.has_receipt |= event == "ended"
        if watch.has_receipt or self._shared:
            self._expect_news(attempt.job, imminent=True)
        elif not watch.started and (
            progress := await self.with_files(attempt.job, files.read_progress, attempt.files, attempt.token)
        ):
            attempt.report(Started(progress))

    def _expect_news(self, job: StoredJob, imminent: bool) -> None:
        """A person waits for the end of a job that they have cancelled, or that they `run`."""
        poller = self._poller(job.submission)
        poller.hurry() if imminent and (job.cancelling or job.spec.foreground) else poller.expect_news()

    async def _stop_those_due(self) -> None:
        """A running shepherd is asked first, since it keeps to the job's grace and schedulers do not."""
        due, self._to_stop = self._to_stop, {}
        for group in by_cluster(attempt for attempt in due if attempt.life is not None):
            heard: set[ScheduledAttempt] = set()
            if gently := [attempt for attempt in group if not due[attempt]]:
                with suppress(GpuceError):
                    heard = await self.with_files(group[0].job, taskfiles.ask_to_stop, gently)
            try:
                if unheard := [one for one in group if one not in heard and one.life is not None]:
                    await self.control("cancel", unheard)
            except GpuceError as error:
                log.warning("cannot cancel on %s yet: %s", self._cluster.name, error)
            # A shepherd that has heard leaves a note when it has finished.
            self._expect_news(group[0].job, imminent=bool(set(gently) - heard))

    async def _let_start(self, watches: list[Watch]) -> None:
        """Their GPUs have been counted, and any that were too many have been stopped."""
        waiting = [
            one
            for one in watches
            if self._cluster.counts_first(one.attempt.job.submission) and not one.let_start
        ]
        if not waiting:
            return
        # The tasks of an array are acknowledged a few at a time, and must be counted together.
        polled = {one.attempt for one in watches}
        unsure = {one.handle["batch"] for one in scheduled(self._target) if one not in polled}
        if counted := [one for one in waiting if one.listed and one.attempt.handle["batch"] not in unsure]:
            with suppress(GpuceError):
                folders = {self._cluster.batch_folder(one.attempt) for one in counted}
                await self.with_files(counted[0].attempt.job, taskfiles.let_start, folders)
                for watch in counted:
                    watch.let_start = True

    async def _interpret(self, answers: list[Answer]) -> None:
        first = answers[0].question.attempt.job
        try:
            gathered = await self.with_files(first, taskfiles.gather, self._cluster, answers)
        except GpuceError as error:
            log.warning("cannot read the files of jobs on %s: %s", self._cluster.name, error)
            if not self._shared:
                async for answer in in_slices(answers):
                    answer.question.attempt.report(OutOfTouch())
                return
            gathered = [Evidence(status=answer.status, unread=True) for answer in answers]
        over: list[tuple[Answer, Receipt]] = []
        async for answer, evidence in in_slices(zip(answers, gathered, strict=True)):
            watch, attempt = answer.question.watch, answer.question.attempt
            before = attempt.job.state, attempt.job.reason
            if (receipt := watch.interpret(answer.question, evidence)) is not None:
                over.append((answer._replace(status=evidence.status), receipt))
            elif self._shared and evidence.status is not None and evidence.status.parked:
                self.stop(attempt, force=True)
            if watch.expects_news or (attempt.job.state, attempt.job.reason) != before:
                self._expect_news(attempt.job, imminent=watch.has_receipt)
        if over:
            await self._target.queue.durable()
            with suppress(GpuceError):
                await self._cancel_strays([one.question.attempt for one, _ in over if one.status is None])
            if not await self._clear_away(over):
                self._target.site.spawn(self._keep_clearing(over))

    async def _clear_away(self, over: list[tuple[Answer, Receipt]]) -> bool:
        try:
            await self.with_files(over[0][0].question.attempt.job, taskfiles.clear_away, self._cluster, over)
        except GpuceError as error:
            log.warning("cannot remove ended jobs from %s yet: %s", self._cluster.name, error)
            return False
        return True

    async def _keep_clearing(self, over: list[tuple[Answer, Receipt]]) -> None:
        """What is left may hold GPUs, as a pod with a sidecar does. Whose it is by then is checked anew."""
        questions, receipts = [answer.question for answer, _ in over], [receipt for _, receipt in over]
        for tries in count(1):
            await asyncio.sleep(min(tries, _MAX_CLEARING_INTERVALS) * self._cluster.settings.poll_interval)
            with suppress(GpuceError):
                answers = await polling.put(self._cluster, questions)
                if await self._clear_away(list(zip(answers, receipts, strict=True))):
                    return

    async def _cancel_strays(self, unlisted: list[ScheduledAttempt]) -> None:
        """Native words can make a job go by other ids, as an array does. On a shared site it must not run unseen."""
        batches: dict[str, list[ScheduledAttempt]] = defaultdict(list)
        for attempt in unlisted:
            if self._shared and attempt.job.spec.native:
                batches[attempt.handle["name"]].append(attempt)
        for attempts in batches.values():
            job = attempts[0].job
            tagged = await self._cluster.ask_about(job, self._cluster.find, attempts[0])
            await self._send(
                _cancel, job, sorted({one.job.native_id or "" for one in attempts} & {*(tagged or ())})
            )


def _cancel(scheduler: Scheduler, shell: Shell, ids: Sequence[str]) -> None:
    scheduler.control(shell, "cancel", ids)


def _remove(scheduler: Scheduler, shell: Shell, ids: Sequence[str]) -> None:
    _cancel(scheduler, shell, ids)
    scheduler.forget(shell, ids)
