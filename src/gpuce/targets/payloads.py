"""Where a job's payload and its reply are in the state folder."""

from __future__ import annotations

from gpuce.home import Home
from gpuce.model.job import StoredJob, Submission
from gpuce.model.payloads import PAYLOAD, REPLY
from gpuce.shepherd.sandbox import INPUTS
from gpuce.targets.jobfiles import files_of
from gpuce.workspace.layout import SNAPSHOT


def payload_file(submission: Submission, home: Home) -> str:
    """It is with whatever else was copied at submission."""
    return f"{home.submission_folder(submission.id)}/{SNAPSHOT if submission.project else INPUTS}/{PAYLOAD}"


def reply_file(job: StoredJob, home: Home) -> str:
    """That of its latest attempt."""
    return files_of(job, home) + REPLY
