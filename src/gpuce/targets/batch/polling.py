"""Asking a scheduler how jobs stand: at most once an interval, and less often while nothing changes.

Only a person's own command brings a poll forward.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from math import inf

from msgspec.structs import replace

from gpuce.model.errors import GpuceError
from gpuce.model.life import OutOfTouch
from gpuce.system.slices import in_slices
from gpuce.targets.batch import taskfiles
from gpuce.targets.batch.cluster import Cluster, Session
from gpuce.targets.batch.scheduler import Origin, Status
from gpuce.targets.batch.watch import Answer, Question, Watch, is_vouched_for

log = logging.getLogger(__name__)

_HURRIED_GAP = 1.0
_MAX_INTERVALS = 12
# A scheduler learns of a job's end a moment after its shepherd's note.
_NEWS_SECONDS = 0.5


class Poller:
    """For the jobs that one status call covers."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._asking = self._failing = False
        self._polled_at = self._due_at = -inf
        self._gap = self._interval
        # How many polls in a row have been brought forward, and whether the next one has.
        self._hurries, self._hurried = 0, False

    @property
    def _interval(self) -> float:
        return float(self._cluster.settings.poll_interval)

    @property
    def due(self) -> bool:
        return not self._asking and time.monotonic() >= self._due_at

    @property
    def outdated(self) -> bool:
        return time.monotonic() - self._polled_at > self._interval

    def expect_news(self) -> None:
        """Ends the back-off."""
        self._gap = self._gap if self._failing else self._interval
        self._advance(self._interval, time.monotonic() + min(_NEWS_SECONDS, self._interval))

    def hurry(self) -> None:
        """Brings one poll forward, for a person who waits. The more often that is done, the less it gains."""
        self.expect_news()
        self._hurried = True
        self._advance(min(_HURRIED_GAP * (1 + self._hurries), self._interval), -inf)

    def _advance(self, gap: float, earliest: float) -> None:
        if not self._failing:
            self._due_at = min(self._due_at, max(self._polled_at + gap, earliest))

    async def poll(self, watches: Sequence[Watch]) -> list[Answer]:
        """If the scheduler does not answer, the jobs are marked stale."""
        self._asking, self._gap = True, min(1.5 * self._gap, _MAX_INTERVALS * self._interval)
        self._hurries, self._hurried = (self._hurries + 1) * self._hurried, False
        try:
            answers = await ask(self._cluster, watches, with_history=True)
            self._failing = False
        except GpuceError as error:
            log.warning("no status from %s: %s", self._cluster.name, error)
            answers, self._failing = [], True
            async for watch in in_slices(watches):
                watch.attempt.report(OutOfTouch())
        self._asking, self._polled_at = False, time.monotonic()
        self._due_at = self._polled_at + self._gap
        if self._hurried:
            self.hurry()  # This poll may have been too early for whoever asked.
        return answers


async def ask(cluster: Cluster, watches: Sequence[Watch], with_history: bool = False) -> list[Answer]:
    """A job that the scheduler lists under an attempt's id counts only if it is that attempt's own."""
    return await put(cluster, [watch.question() async for watch in in_slices(watches)], with_history)


async def put(cluster: Cluster, questions: list[Question], with_history: bool = False) -> list[Answer]:
    return await cluster.ask_about(questions[-1].attempt.job, _answers, cluster, questions, with_history)


def _answers(cluster: Cluster, questions: list[Question], with_history: bool) -> list[Answer]:
    with cluster.witness([one.attempt.job.submission for one in questions]) as (scheduler, shell):
        ids = [question.native_id for question in questions if question.native_id]
        statuses = scheduler.status(shell, ids) if ids else {}
        unlisted = [
            one for one in questions if with_history and one.native_id and one.native_id not in statuses
        ]
        if not scheduler.history_overrules_exits:
            unlisted = [
                one
                for one in unlisted
                if is_vouched_for(one.attempt, cluster) or not taskfiles.exited_by_itself(one.attempt)
            ]
        if unlisted:
            # Many sites keep no accounting that users may read.
            with suppress(GpuceError):
                statuses = {**scheduler.history(shell, [one.native_id for one in unlisted]), **statuses}
        if with_history and cluster.site.home.system:
            _add_models(cluster, Session(scheduler, shell), statuses, ids)
        return _recognised(Session(scheduler, shell), questions, statuses)


def _add_models(cluster: Cluster, session: Session, statuses: dict[str, Status], ids: list[str]) -> None:
    """The owner's files must not be what says which model was used."""
    if unnamed := [
        job for job in ids if (status := statuses.get(job)) and status.node and not status.gpu_model
    ]:
        models = cluster.gpu_models(session)
        for job in unnamed:
            node = (statuses[job].node or "").partition(".")[0]
            statuses[job] = replace(statuses[job], gpu_model=models.get(node))


def _recognised(session: Session, questions: list[Question], statuses: dict[str, Status]) -> list[Answer]:
    """A job whose label lacks its tag has been renamed, or is another under the same id."""
    answers = [Answer(question, statuses.get(question.native_id)) for question in questions]
    doubtful = {
        position: status
        for position, (question, status, _) in enumerate(answers)
        if status is not None and not question.watch.owns(status)
    }
    asked = {questions[position].native_id: status for position, status in doubtful.items()}
    origins, unknown = {}, None
    try:
        origins = session.scheduler.origins(session.shell, asked) if asked else {}
    except GpuceError as error:
        log.warning("cannot tell whose the job %s is: %s", min(asked), error)
        unknown = Status("unknown", unanswered=str(error))
    for position, status in doubtful.items():
        question = questions[position]
        if unknown and status.state != "ended":
            answers[position] = Answer(question, unknown, taken_over=True)
        elif not question.watch.comes_from(origins.get(question.native_id, Origin())):
            answers[position] = Answer(question, None, taken_over=True)
    return answers
