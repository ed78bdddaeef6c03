"""When a scheduler expects to start a job. It is asked only for a person who wants to know why the job waits."""

from __future__ import annotations

import time

from gpuce.model.errors import GpuceError
from gpuce.model.job import StoredJob
from gpuce.targets.batch.cluster import Cluster

_POLL_INTERVALS = 6


class Forecasts:
    """About any one job, the scheduler is asked only now and then, since a waiting `gpuce run` keeps asking why."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # When it was asked, and what it said.
        self._answers: dict[int, tuple[float, float | None]] = {}

    async def of(self, job: StoredJob, native_id: str) -> float | None:
        def ask() -> float | None:
            scheduler, shell = self._cluster.session_of(job.submission)
            return scheduler.expected_start(shell, native_id)

        now, interval = time.monotonic(), _POLL_INTERVALS * self._cluster.settings.poll_interval
        self._answers = {one: answer for one, answer in self._answers.items() if now < answer[0] + interval}
        if job.id in self._answers:
            return self._answers[job.id][1]
        self._answers[job.id] = now, None
        try:
            start = await self._cluster.ask_for(job, ask)
        except GpuceError:
            return None  # The job's reason is still worth having.
        self._answers[job.id] = now, start
        return start
