"""What an attempt's ending counts as, whether its job gets another, and how soon. Pure."""

from __future__ import annotations

from typing import NamedTuple

from gpuce.model.attempt import Receipt
from gpuce.model.job import StoredJob

LONGEST_PAUSE = 300.0
_INTERRUPTIONS = "timeout", "preempted", "node_failure"


class Rerun(NamedTuple):
    # It counts against `max_resumes`, and not against `retries`.
    is_resume: bool
    pause: float = 0


def judged(job: StoredJob, receipt: Receipt) -> Receipt:
    """With `resume_on`, a program that has finished must be told from one that has only saved its work."""
    if not job.spec.resume_on:
        return receipt
    cause = receipt.get("cause")
    if receipt.get("done"):
        finished = cause in _INTERRUPTIONS and receipt.get("exit_code") == 0
        return {**receipt, "cause": None, "message": None} if finished else receipt
    if receipt.get("warned") and cause in (None, "terminated"):
        message = "it ended after its warning signal, without making $GPUCE_DONE"
        receipt = {**receipt, "cause": "timeout", "message": message}
    if _wants_resume(job, receipt) and job.resumes >= job.spec.max_resumes:
        spent = f"it has had all of its --max-resumes ({job.spec.max_resumes})"
        receipt = {**receipt, "message": "; ".join(filter(None, [receipt.get("message"), spent]))}
    return receipt


def rerun_after(job: StoredJob, receipt: Receipt) -> Rerun | None:
    if _wants_resume(job, receipt) and job.resumes < job.spec.max_resumes:
        return Rerun(is_resume=True)
    # Such a job has done its work, and only its files could not be brought back.
    is_undelivered = job.spec.snapshot and receipt.get("cause") == "transfer"
    if is_undelivered or not job.retries_left:
        return None
    # The first retry comes at once. Later ones start ever further apart, which a long attempt never notices.
    used = job.spec.retries - job.retries_left
    apart = min(2.0**used, LONGEST_PAUSE) if used > 0 else 0
    return Rerun(is_resume=False, pause=max(apart - (receipt.get("seconds") or 0), 0))


def rerun_as_told(job: StoredJob, receipt: Receipt) -> Rerun:
    """One that its target has decided on, by these same rules."""
    return Rerun(is_resume=_wants_resume(job, receipt) and job.resumes < job.spec.max_resumes)


def _wants_resume(job: StoredJob, receipt: Receipt) -> bool:
    return receipt.get("cause") in job.spec.resume_on and not receipt.get("done")
