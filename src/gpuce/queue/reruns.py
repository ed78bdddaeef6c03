"""Whether a job whose attempt has failed gets another, and how soon. Pure."""

from __future__ import annotations

from typing import NamedTuple

from gpuce.model.attempt import Receipt
from gpuce.model.job import StoredJob

LONGEST_PAUSE = 300.0


class Rerun(NamedTuple):
    # It counts against `max_resumes`, and not against `retries`.
    is_resume: bool
    pause: float = 0


def rerun_after(job: StoredJob, receipt: Receipt) -> Rerun | None:
    if receipt.get("cause") in job.spec.resume_on and job.resumes < job.spec.max_resumes:
        return Rerun(is_resume=True)
    if not job.retries_left:
        return None
    # The first retry comes at once. Later ones start ever further apart, which a long attempt never notices.
    used = job.spec.retries - job.retries_left
    apart = min(2.0**used, LONGEST_PAUSE) if used > 0 else 0
    return Rerun(is_resume=False, pause=max(apart - (receipt.get("seconds") or 0), 0))
