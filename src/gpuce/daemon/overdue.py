"""The system daemon's own hold on time limits and cancels, since a job's owner can stop its shepherd."""

from __future__ import annotations

import logging
import signal
import time
from math import inf

from gpuce.daemon.limits import longest_job
from gpuce.model.job import Job
from gpuce.system import tree
from gpuce.targets.local.target import LocalTarget

log = logging.getLogger(__name__)


class Overdue:
    """Times count from when this daemon first saw them, so that no jump of the clock ends a job early."""

    def __init__(self, local: LocalTarget) -> None:
        self._local = local
        # By an attempt's token.
        self._running_since: dict[str, float] = {}
        self._cancelling_since: dict[str, float] = {}

    def enforce(self) -> None:
        """Cancels what outstays the site's limit, suspended or not, and kills a shepherd that ignores a cancel."""
        now, settings = time.monotonic(), self._local.site.settings
        jobs = list(self._local.attempts.running.values())
        self._running_since = _since(self._running_since, jobs, now)
        self._cancelling_since = _since(self._cancelling_since, [job for job in jobs if job.cancelling], now)
        for job in jobs:
            slack = job.spec.grace + settings.system.max_overrun
            limit = longest_job(job.submission.owner, settings.limits) or inf
            if job.cancelling:
                if now - self._cancelling_since[job.token] > slack:
                    _kill_shepherd(job)
            # A limit that was set or lowered later does not cut a job short.
            elif now - self._running_since[job.token] > max(limit, job.spec.time or inf) + slack:
                log.warning("job %d has outstayed the site's time limit, and is cancelled", job.id)
                self._local.ledger.cancel(job, "it held its cards for longer than the site's time limit")
                self._local.attempts.instruct(job)


def _since(known: dict[str, float], jobs: list[Job], now: float) -> dict[str, float]:
    return {job.token: known.get(job.token, now) for job in jobs}


def _kill_shepherd(job: Job) -> None:
    """What is left of the job is then ended as after any shepherd's death."""
    pid, birth = job.handle["pid"], job.handle["birth"]
    if birth is not None and job.handle["boot"] == tree.boot_id() and tree.birth(pid) == birth:
        log.warning("job %d: its shepherd has not ended it, and is killed", job.id)
        tree.send([pid], signal.SIGKILL)
